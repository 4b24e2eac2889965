use bincode::Options;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU8;

use proptest::prelude::*;
use serde::Deserialize;

use super::{fingerprint_of as fingerprint, *};
use crate::RemoteBulk;
use crate::wire::stable_hash;

const DEPTH: Depth = Depth(128);
const LIMIT: usize = usize::MAX;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Pair(Box<Tree>, Box<Tree>),
    Named { children: BTreeMap<String, Tree> },
    Leaf(Option<u8>),
}

fn shape<T: DeserializeOwned>() -> String {
    tracer::trace::<T>(tracer::Aliases::Ignore, &|_| {})
        .expect("the type can be traced")
        .canonical()
}

fn complaint<T: DeserializeOwned + std::fmt::Debug>(bytes: &[u8]) -> String {
    decode::<T>(bytes, DEPTH).unwrap_err().to_string()
}

#[test]
fn a_shape_covers_every_variant_of_nested_and_recursive_types() {
    assert_eq!(shape::<(i32, String, NonZeroU8)>(), "tuple(i32,str,u8)");
    assert_eq!(
        shape::<Result<Result<(), u8>, Vec<f64>>>(),
        "enum(Ok:enum(Ok:unit,Err:u8),Err:seq(f64))"
    );
    assert_eq!(
        shape::<Tree>(),
        "enum(Pair:tuple(^0,^0),Named:struct(children:map(str,^0)),Leaf:option(u8))"
    );
    assert_ne!(fingerprint::<(RemoteBulk, SocketAddr, std::time::Duration)>(), 0);
}

#[test]
fn fingerprints_ignore_the_names_of_types_but_not_of_fields() {
    #[derive(Serialize, Deserialize)]
    struct Read {
        offset: u64,
        len: u64,
    }
    #[derive(Serialize, Deserialize)]
    struct Renamed {
        offset: Offset,
        len: usize,
    }
    #[derive(Serialize, Deserialize)]
    struct Offset(u64);
    #[derive(Serialize, Deserialize)]
    struct Swapped {
        len: u64,
        offset: u64,
    }
    assert_eq!(fingerprint::<Read>(), fingerprint::<Renamed>());
    assert_ne!(fingerprint::<Read>(), fingerprint::<Swapped>());
    assert_eq!(fingerprint::<Bytes>(), fingerprint::<Vec<u8>>());
    assert_ne!(fingerprint::<u64>(), fingerprint::<i64>());
}

#[test]
fn a_type_that_validates_its_values_has_no_fingerprint() {
    #[derive(Deserialize)]
    #[serde(try_from = "u8")]
    struct Even;
    impl TryFrom<u8> for Even {
        type Error = &'static str;
        fn try_from(number: u8) -> Result<Self, Self::Error> {
            number.is_multiple_of(2).then_some(Self).ok_or("odd")
        }
    }
    assert_eq!(fingerprint::<Vec<Even>>(), 0);
}

#[test]
fn the_hash_is_fnv_1a() {
    assert_eq!(stable_hash(b"foobar"), 0x8594_4171_f739_67e8);
}

#[test]
fn borrowed_twins_encode_as_their_owners_do() {
    assert_eq!(
        encode::<String>("ab", LIMIT).unwrap().tail().to_vec(),
        encode::<String>(&"ab".to_owned(), LIMIT).unwrap().tail().to_vec()
    );
    assert_eq!(
        encode::<Bytes>(&b"ab"[..], LIMIT).unwrap().tail().to_vec(),
        [2, 0, 0, 0, 0, 0, 0, 0, b'a', b'b']
    );
}

/// Also checks that it has taken no round trip, which would be slow.
#[track_caller]
fn encodes_as_bincode_does<T: Value>(value: T) {
    let mut checker = Checker::new::<T>(LIMIT);
    checker.is_strict = true;
    value.serialize(Encoder::new(&mut checker)).unwrap();
    assert_eq!(checker.output.to_bytes().unwrap(), encoding().serialize(&value).unwrap());
}

#[test]
fn ordinary_types_have_the_bytes_of_bincode_and_no_differences() {
    use std::ops::Bound;
    use std::time::{Duration, SystemTime};
    #[derive(Serialize, Deserialize)]
    struct Unit;
    #[derive(Serialize, Deserialize)]
    enum Attributes {
        #[serde(alias = "A", alias = "Z")]
        First(#[serde(skip)] (), u8, Unit),
        #[serde(rename_all = "UPPERCASE")]
        Second {
            #[serde(alias = "A", alias = "Z")]
            m: u8,
            #[serde(skip_serializing_if = "Option::is_none")]
            n: Option<u8>,
        },
        #[serde(other)]
        Other,
    }
    encodes_as_bincode_does((true, 'é', 1.5f32, -2.5f64, String::from("text"), (), Unit));
    encodes_as_bincode_does((-1i8, -2i16, -3i32, -4i64, -5i128, 1u8, 2u16, 3u32, 4u64, 5u128));
    encodes_as_bincode_does((vec![Some(1usize), None], [7u8; 32], Bytes::from("b"), Bytes::new()));
    encodes_as_bincode_does((Duration::MAX, SystemTime::now(), 1..2, Bound::Included(1)));
    encodes_as_bincode_does(["1.2.3.4:5", "[::1]:6"].map(|it| it.parse::<SocketAddr>().unwrap()));
    encodes_as_bincode_does((std::path::PathBuf::from("p"), std::ffi::OsString::from("o")));
    encodes_as_bincode_does((c"c".to_owned(), RemoteBulk::default(), Err::<u8, u16>(1)));
    encodes_as_bincode_does(Tree::Named { children: [("a".into(), Tree::Leaf(Some(1)))].into() });
    let second = Attributes::Second { m: 1, n: Some(2) };
    encodes_as_bincode_does([Attributes::First((), 1, Unit), second, Attributes::Other]);
}

#[test]
fn printed_text_is_encoded_as_a_string_and_stops_at_the_limit() {
    struct Printed(usize);
    impl EncodesAs<String> for Printed {}
    impl Serialize for Printed {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let text = std::fmt::from_fn(|f| (0..self.0).try_for_each(|_| f.write_str("ab")));
            serializer.collect_str(&text)
        }
    }
    let encoded = encode::<String>(&Printed(2), 12).unwrap();
    assert_eq!(encoded.tail(), encoding().serialize("abab").unwrap());
    for count in [3, usize::MAX] {
        let error = encode::<String>(&Printed(count), 12).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::TooLarge);
    }
}

#[test]
fn hostile_claims_are_refused_by_name() {
    let huge = (1u64 << 60).to_le_bytes();
    assert!(complaint::<Vec<()>>(&huge).contains("more elements than bytes"));
    assert!(complaint::<BTreeMap<(), ()>>(&huge).contains("more elements than bytes"));
    assert!(complaint::<Bytes>(&huge).contains("end too early"));
    assert!(complaint::<Tree>(&vec![0; 1 << 20]).contains("max_depth"));
    assert!(complaint::<u8>(&[1, 2]).contains("bytes remaining"));
    let nones = [&huge[..], &[0; 100_000]].concat();
    assert!(complaint::<Vec<Option<[[u64; 32]; 32]>>>(&nones).contains("more elements than bytes"));
    assert!(
        complaint::<Vec<Box<Option<[[u64; 32]; 32]>>>>(&nones).contains("more elements than bytes")
    );
}

proptest! {
    #[test]
    fn whatever_decodes_survives_a_round_trip(bytes in prop::collection::vec(prop_oneof![4 => Just(0u8), 1 => 0..3u8], 0..24)) {
        if let Ok(tree) = decode::<Tree>(&bytes, DEPTH) {
            prop_assert_eq!(decode::<Tree>(encode::<Tree>(&tree, LIMIT).unwrap().tail(), DEPTH).unwrap(), tree);
        }
    }
}

#[test]
fn a_long_string_is_neither_copied_out_nor_copied_in() {
    let value =
        (7u8, Bytes::from(vec![1; 100_000]), Bytes::from("short"), Bytes::from(vec![2; 900_000]));
    let pieces = encode::<(u8, Bytes, Bytes, Bytes)>(&value, LIMIT).unwrap().into_pieces();
    assert_eq!([pieces[1].as_ptr(), pieces[3].as_ptr()], [value.1.as_ptr(), value.3.as_ptr()]);
    let message = Bytes::from(pieces.concat());
    assert!(message == encoding().serialize(&value).unwrap());
    let back: (u8, Bytes, Bytes, Bytes) =
        decode_received(&Received::Pulled(message.clone()), None, Role::Other, DEPTH).unwrap();
    assert!(back == value);
    let is_shared = |part: &Bytes| message.as_ptr_range().contains(&part.as_ptr());
    assert!(is_shared(&back.3) && !is_shared(&back.1), "a small share must not keep it all");
}

#[test]
fn a_type_with_an_alias_has_no_fingerprint_rather_than_another() {
    #[derive(Deserialize)]
    struct Renamed(#[expect(dead_code)] Inner);
    #[derive(Deserialize)]
    struct Inner {
        #[serde(alias = "old")]
        _new: u8,
    }
    assert_eq!(fingerprint::<Renamed>(), 0);
}

/// They are part of the wire format.
#[test]
fn the_fingerprints_of_sample_types_stay_as_recorded() {
    use std::time::Duration;
    assert_eq!(
        shape::<RemoteBulk>(),
        concat!(
            "struct(owner:u64,key:tuple(u8,u8,u8,u8,u8,u8,u8,u8,u8,u8,u8,u8),offset:u64,len:u64,",
            "writable:bool,address:seq(u8),snapshot:seq(u8),extra:seq(u8))"
        )
    );
    let found = [
        fingerprint::<()>(),
        fingerprint::<u64>(),
        fingerprint::<(i32, String, Option<f64>)>(),
        fingerprint::<Result<Bytes, Duration>>(),
        fingerprint::<Tree>(),
        fingerprint::<crate::RemoteStream>(),
    ];
    assert_eq!(
        found,
        [0xe1c3_6c43, 0x73b8_b5eb, 0x2583_f127, 0xc67b_03ba, 0x2102_3042, 0xff24_4bde]
    );
}

#[test]
fn vectors_of_numbers_have_the_bytes_of_bincode_wherever_they_lie() {
    macro_rules! check {
        ($($number:ty)*) => {$(
            let numbers = vec![<$number>::MIN, 1 as $number, <$number>::MAX];
            // The first byte puts them out of alignment.
            let value = (1u8, numbers.clone(), Some(Box::<[_]>::from(&numbers[1..])), vec![numbers, vec![]]);
            let bytes = encoding().serialize(&value).unwrap();
            encodes_as_bincode_does(value.clone());
            assert_eq!(value, decode(&bytes, DEPTH).unwrap());
            let slice = encode::<Vec<$number>>(&value.1[..], LIMIT).unwrap();
            assert_eq!(slice.tail(), encoding().serialize(&value.1).unwrap());
        )*};
    }
    check!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
}

/// It fails if a release of serde takes another way, on which each element is visited.
#[test]
fn vectors_of_numbers_are_recognised() {
    use caloris_bulk::__private::NumberSlice;
    let numbers = vec![1.5f64; 3];
    assert_eq!(NumberSlice::of(&&numbers).unwrap().bytes.as_ptr(), numbers.as_ptr().cast());
    assert_eq!(NumberSlice::of(&&numbers[1..]).unwrap().len, 2);
    assert!(NumberSlice::of(&numbers.iter()).is_none() && NumberSlice::of(&&vec![true]).is_none());

    // Only a whole copy measures the whole vector against the limit, or leaves its bytes unread.
    let error = encode::<Vec<f64>>(&vec![0.0; 100_000], 10).err().unwrap();
    assert!(error.to_string().contains("at 800008 bytes"), "{error}");
    let budget = guard::Budget::new(&[3, 0, 0, 0, 0, 0, 0, 0, 1, 2], DEPTH);
    let mut bytes = bincode::Deserializer::with_bincode_read(&budget.input, encoding());
    assert!(Vec::<u8>::deserialize(budget.guard(&mut bytes)).is_err());
    assert_eq!(budget.input.next(2), Some(&[1, 2][..]));
}

#[test]
fn the_limits_hold_for_vectors_of_numbers() {
    for claimed in [3, 1 << 60, 1 << 61, u64::MAX] {
        let bytes = [&claimed.to_le_bytes()[..], &[0; 16]].concat();
        assert!(complaint::<Vec<f64>>(&bytes).contains("end too early"));
    }
    let nested = encoding().serialize(&vec![vec![1u8]]).unwrap();
    assert!(decode::<Vec<Vec<u8>>>(&nested, Depth(2)).is_ok());
    assert!(
        decode::<Vec<Vec<u8>>>(&nested, Depth(1)).unwrap_err().to_string().contains("max_depth")
    );
}

#[test]
fn a_vector_that_is_read_or_written_in_a_way_of_its_own_is_not_taken_for_numbers() {
    struct Doubler;
    impl<'de> serde::de::Visitor<'de> for Doubler {
        type Value = Vec<u32>;
        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("bytes")
        }
        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut it: A) -> Result<Vec<u32>, A::Error> {
            let bytes = std::iter::from_fn(|| it.next_element::<u8>().transpose());
            bytes.map(|byte| Ok(2 * u32::from(byte?))).collect()
        }
    }
    fn doubled<'de, D: serde::Deserializer<'de>>(bytes: D) -> Result<Vec<u32>, D::Error> {
        bytes.deserialize_seq(Doubler)
    }
    #[derive(Serialize, Deserialize)]
    struct Doubled(#[serde(deserialize_with = "doubled")] Vec<u32>);

    let bytes = encoding().serialize(&vec![1u8, 2]).unwrap();
    assert_eq!(decode::<Doubled>(&bytes, DEPTH).unwrap().0, [2, 4]);
    let error = encode::<Doubled>(&Doubled(vec![1]), LIMIT).err().unwrap();
    assert!(error.to_string().contains("writes U32 where `Deserialize` reads U8"), "{error}");
}

#[test]
fn a_type_is_traced_once() {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;
    static READS: AtomicUsize = AtomicUsize::new(0);
    #[derive(Serialize)]
    struct Counted(u64);
    impl<'de> Deserialize<'de> for Counted {
        fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            READS.fetch_add(1, Relaxed);
            u64::deserialize(deserializer).map(Self)
        }
    }
    encode::<Counted>(&Counted(1), LIMIT).unwrap();
    assert_eq!([fingerprint::<Counted>(), fingerprint::<Counted>()], [fingerprint::<u64>(); 2]);
    assert_eq!(READS.load(Relaxed), 1);
}
