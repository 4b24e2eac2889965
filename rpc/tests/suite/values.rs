//! A value arrives as it would through serde_json, or encoding it fails and says where.

// Most fields are read only by `Debug`.
#![allow(dead_code)]

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Debug};
use std::marker::PhantomData;

use caloris::{Bytes, Config, EncodesAs, ErrorKind, Provider, Result, Rpc, Value};
use serde::de::{EnumAccess, Error as _, SeqAccess, VariantAccess, Visitor};
use serde::ser::{SerializeSeq, SerializeTuple};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::support::{ECHO, Sim, fails};

macro_rules! types {
    ($($item:item)*) => {$(#[derive(Debug, Serialize, Deserialize)] $item)*};
}

/// What a handler is given, as `Debug` prints it. Unchecked RPCs have to give the same.
fn send<A: Value + Debug>(value: &impl EncodesAs<A>) -> Result<String> {
    let (sim, rpc) = (Sim::new(), Rpc::<A, String>::new("show"));
    sim.server.handle(rpc, |value| format!("{value:?}")).unwrap();
    let [first, second] = [rpc.unchecked(), rpc].map(|rpc| sim.finish(sim.peer.call(rpc, value)));
    assert_eq!(format!("{first:?}"), format!("{second:?}"));
    first
}

#[track_caller]
fn arrives<A: Value + Debug>(value: A) {
    let through_json: A = serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap();
    assert_eq!(send::<A>(&value).unwrap(), format!("{through_json:?}"));
}

/// For what plain bincode delivers whole, whether or not serde_json does.
#[track_caller]
fn arrives_whole<A: Value + Debug>(value: A) {
    assert_eq!(send::<A>(&value).unwrap(), format!("{value:?}"));
}

#[track_caller]
fn is_refused<A: Value + Debug>(value: A, names: &[&str]) {
    let says = [&["cannot encode"], names].concat();
    assert!(!fails(send::<A>(&value), ErrorKind::TypeMismatch, &says).may_have_run());
}

types! {
    enum Op { #[serde(skip)] Local, Read(String), Delete(String) }
    struct Sparse { #[serde(skip_serializing_if = "Option::is_none")] a: Option<u8>, b: Option<u16> }
    /// It refuses the values that the tracer makes up.
    #[serde(try_from = "u8")]
    struct Even(u8);
}

impl TryFrom<u8> for Even {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<Self, Self::Error> {
        number.is_multiple_of(2).then_some(Self(number)).ok_or("odd")
    }
}

fn read() -> Op {
    Op::Read("x".into())
}

fn seven() -> u8 {
    7
}

fn as_text<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}

fn from_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

#[test]
fn variants_after_a_skipped_one_arrive_as_themselves() {
    types! {
        enum Unread { #[serde(skip_deserializing)] Old(u8), New(u8), Pair(u8, u8), Named { n: u8 }, Unit }
        enum Unwritten { #[serde(skip_serializing)] Old, New }
    }
    arrives(read());
    arrives(Op::Delete("x".into()));
    is_refused(Op::Local, &["Op::Local"]);
    arrives(vec![Unread::New(1), Unread::Pair(2, 3), Unread::Named { n: 4 }, Unread::Unit]);
    is_refused(vec![Unread::Old(1)], &["`Unread::Old`"]);
    arrives(Unwritten::New);
    is_refused(Unwritten::Old, &["Unwritten::Old"]);
}

#[test]
fn aliases_and_other_do_not_disturb_the_numbering_of_variants() {
    types! {
        enum Aliased { #[serde(alias = "0", alias = "Z")] A, B, C }
        // `B` is third both in the enum and among the names that `Deserialize` lists.
        enum Both { #[serde(skip)] Local, #[serde(alias = "Z")] A, B, C }
        enum Open { #[serde(skip)] Local, #[serde(alias = "Z")] A, B, #[serde(other)] Other }
    }
    arrives([Aliased::A, Aliased::B, Aliased::C]);
    arrives([Both::A, Both::B, Both::C]);
    arrives([Open::A, Open::B, Open::Other]);
}

#[test]
fn the_other_attributes_of_variants() {
    types! {
        enum Plain {
            #[serde(rename = "first")] Renamed,
            #[serde(rename_all = "UPPERCASE")] Fields { n: u8 },
            #[serde(serialize_with = "as_text", deserialize_with = "from_text")] Text(u64),
            #[serde(bound = "")] Bound(u8),
            Skipped(#[serde(skip)] u8),
            Sparse { #[serde(skip_serializing_if = "Option::is_none")] a: Option<u8>, b: Option<u16> },
            Short(#[serde(skip_serializing_if = "Option::is_none")] Option<u8>, Option<u16>),
            #[serde(serialize_with = "as_text")] HalfText(u64),
        }
        enum OneSided { #[serde(rename(serialize = "a"))] A(u8), #[serde(rename(deserialize = "b"))] B(u8) }
        #[serde(rename_all(serialize = "lowercase"))]
        enum Shifted { #[serde(skip)] Local, A, B }
        enum Partly { Tagged(u8), #[serde(untagged)] Bare(u8) }
    }
    arrives([Plain::Renamed, Plain::Fields { n: 1 }, Plain::Text(2), Plain::Bound(3)]);
    arrives([
        Plain::Skipped(1),
        Plain::Sparse { a: Some(1), b: None },
        Plain::Short(Some(1), None),
    ]);
    is_refused(Plain::Sparse { a: None, b: Some(7) }, &["`Plain::Sparse`", "`a`"]);
    is_refused(Plain::Short(None, Some(7)), &["`Plain::Short`", "reads 2 fields", "writes 1"]);
    is_refused(Plain::HalfText(1), &["`Plain::HalfText`"]);
    arrives_whole([OneSided::A(1), OneSided::B(2)]);
    is_refused(Shifted::A, &["`Shifted::a`"]);
    is_refused(Partly::Bare(1), &["Partly", "untagged"]);
}

#[test]
fn a_field_that_only_one_side_skips_is_refused() {
    types! {
        struct Unwritten { #[serde(skip_serializing, default)] a: Option<u8>, b: Option<u16> }
        struct Last { a: u8, #[serde(skip_serializing, default)] b: u8 }
        struct Unread { #[serde(skip_deserializing)] a: u8, b: u8 }
        struct Crossed { #[serde(skip_serializing, default)] secret: u8, #[serde(skip_deserializing)] sum: u8 }
        struct Left { #[serde(skip_serializing, default)] a: u8, n: u8, #[serde(skip_deserializing)] b: u8 }
        struct Right { #[serde(skip_deserializing)] a: u8, n: u8, #[serde(skip_serializing, default)] b: u8 }
        struct Aliased { #[serde(alias = "z")] a: u8, #[serde(skip_serializing, default)] b: u8 }
        struct Short(#[serde(skip_serializing_if = "Option::is_none")] Option<u8>, Option<u16>);
        struct Long(#[serde(skip_deserializing)] u8, u8);
    }
    arrives(Sparse { a: Some(1), b: None });
    is_refused(Sparse { a: None, b: Some(7) }, &["`Sparse`", "`a`"]);
    is_refused(Unwritten { a: None, b: Some(7) }, &["`Unwritten`", "`a`"]);
    is_refused(Last { a: 1, b: 2 }, &["`Last`", "`b`"]);
    is_refused(Unread { a: 1, b: 2 }, &["`Unread`", "`a`"]);
    is_refused(Crossed { secret: 1, sum: 2 }, &["`Crossed`", "`sum`"]);
    // What these would arrive as has the same bytes, in another order.
    is_refused(Left { a: 0, n: 0, b: 5 }, &["`Left`", "`a`"]);
    is_refused(Right { a: 5, n: 0, b: 0 }, &["`Right`", "`a`"]);
    is_refused(Aliased { a: 1, b: 2 }, &["`Aliased`", "`b`"]);
    arrives(Short(Some(1), None));
    is_refused(Short(None, Some(7)), &["`Short`", "reads 2 fields", "writes 1"]);
    is_refused(Long(1, 2), &["`Long`", "writes 2"]);
}

#[test]
fn the_other_attributes_of_fields() {
    mod text {
        pub(super) use super::{as_text as serialize, from_text as deserialize};
    }
    types! {
        struct Plain {
            #[serde(rename = "first")] renamed: u8,
            #[serde(alias = "a", alias = "z")] aliased: Op,
            #[serde(default)] default: u8,
            #[serde(skip, default = "seven")] skipped: u8,
            #[serde(with = "text")] with: u64,
            #[serde(bound = "")] bound: Op,
        }
        struct Tuple(#[serde(skip)] u8, u8, Op);
        struct OneSided { #[serde(rename(serialize = "x"))] a: u8, #[serde(rename(deserialize = "y"))] b: Op }
        struct Empty { #[serde(skip_serializing)] a: PhantomData<u8>, n: u8, #[serde(skip_deserializing)] b: () }
        struct HalfWritten { #[serde(serialize_with = "as_text")] n: u64 }
        struct HalfRead { #[serde(deserialize_with = "from_text")] n: u64 }
        struct Flat { #[serde(flatten)] rest: BTreeMap<String, u8> }
        struct Loose { json: Option<serde_json::Value> }
    }
    arrives(Plain { renamed: 1, aliased: read(), default: 2, skipped: 3, with: 4, bound: read() });
    arrives(Tuple(1, 2, read()));
    arrives_whole(OneSided { a: 1, b: read() });
    arrives_whole(Empty { a: PhantomData, n: 1, b: () });
    is_refused(HalfWritten { n: 1 }, &["`HalfWritten`", "`n`"]);
    is_refused(HalfRead { n: 1 }, &["`HalfRead`", "`n`"]);
    is_refused(Flat { rest: BTreeMap::new() }, &["Flat", "flatten"]);
    arrives(Loose { json: None });
    is_refused(Loose { json: Some(1.into()) }, &["`Loose`", "`json`", "serde_json::Value"]);
}

#[test]
fn the_attributes_of_containers() {
    types! {
        #[derive(Default)]
        #[serde(rename = "Other", rename_all = "camelCase", deny_unknown_fields, default)]
        #[serde(crate = "serde", expecting = "it", bound = "")]
        struct Plain { two_words: u8 }
        #[serde(rename_all = "kebab-case", rename_all_fields = "UPPERCASE")]
        enum Cased { #[serde(skip)] Local, TwoWords { n: u8 }, Last { n: u8 } }
        #[serde(rename(serialize = "Out"), rename_all(serialize = "UPPERCASE"))]
        struct OneSided { map: HashMap<u8, u8> }
        #[serde(transparent)]
        struct Transparent { op: Op }
        #[derive(Clone)]
        #[serde(into = "Op", from = "Op")]
        struct Path(String);
        #[derive(Clone)]
        #[serde(into = "Backwards")]
        struct Extent { offset: u8, len: u8 }
        struct Backwards { len: u8, offset: u8 }
        struct Far(#[serde(with = "RangeDef")] std::ops::Range<u8>);
        #[serde(untagged)]
        enum Untagged { Number(u8) }
        #[serde(tag = "type")]
        enum Internal { A { n: u8 } }
        #[serde(tag = "type", content = "value")]
        enum Adjacent { A(u8) }
        #[serde(tag = "type")]
        struct Tagged { text: String }
    }
    #[derive(Serialize, Deserialize)]
    #[serde(remote = "std::ops::Range<u8>")]
    struct RangeDef {
        start: u8,
        end: u8,
    }
    impl From<Path> for Op {
        fn from(path: Path) -> Self {
            Self::Read(path.0)
        }
    }
    impl From<Op> for Path {
        fn from(op: Op) -> Self {
            Self(format!("{op:?}"))
        }
    }
    impl From<Extent> for Backwards {
        fn from(Extent { offset, len }: Extent) -> Self {
            Self { len, offset }
        }
    }
    arrives((Plain { two_words: 1 }, Cased::TwoWords { n: 2 }, Transparent { op: read() }));
    arrives((Path("x".into()), Far(1..2), Even(2)));
    let (sim, sum) = (Sim::new(), Rpc::<OneSided, u8>::new("sum"));
    sim.server.handle(sum, |it| it.map.values().sum()).unwrap();
    let unordered = OneSided { map: (0..20).map(|n| (n, n)).collect() };
    assert_eq!(sim.finish(sim.peer.call(sum, &unordered)).unwrap(), 190);
    is_refused(Extent { offset: 1, len: 2 }, &["Extent", "`offset`"]);
    is_refused(Untagged::Number(1), &["Untagged", "untagged"]);
    is_refused(Internal::A { n: 1 }, &["Internal", "tag"]);
    is_refused(Adjacent::A(1), &["`Adjacent::A`", "tag"]);
    is_refused(Tagged { text: "x".into() }, &["`Tagged`", "`type`"]);
}

#[test]
fn namesakes_and_generic_and_recursive_types_are_told_apart() {
    mod other {
        #[derive(Debug, serde::Serialize, serde::Deserialize)]
        pub enum Op {
            Local,
            Read(String),
        }
    }
    types! {
        enum Tree<T> { #[serde(skip)] Local, Leaf(T), Pair(Box<Self>, Box<Self>), List(Vec<Self>) }
        #[serde(transparent)]
        struct Chain(Option<Box<(Op, Chain)>>);
    }
    let namesake = || other::Op::Read("y".into());
    arrives((read(), namesake(), Tree::Leaf(read()), Tree::Leaf(namesake())));
    let pair = |tree| Tree::Pair(Box::new(tree), Box::new(Tree::List(vec![Tree::Leaf(read())])));
    arrives(pair(pair(Tree::Leaf(read()))));
    arrives(BTreeMap::from([(1, Some(Ok::<_, ()>(read())))]));
    arrives(Chain(Some(Box::new((read(), Chain(Some(Box::new((read(), Chain(None))))))))));
}

#[test]
fn a_type_without_a_fingerprint_is_checked_all_the_same() {
    fails(send::<(Even, Op)>(&(Even(1), read())), ErrorKind::TypeMismatch, &["odd"]);
    arrives((Even(2), read()));
    arrives((Even(2), Bytes::from(vec![1; 100_000]), vec![Some(read()), None]));
    is_refused((Even(2), Sparse { a: None, b: Some(7) }), &["`Sparse`", "`a`"]);
}

#[test]
fn replies_and_the_arguments_of_a_service_are_checked_too() {
    #[caloris::service]
    trait Files {
        fn apply(&self, path: String, op: Op) -> (String, Op);
        async fn sparse(&self) -> Result<Sparse>;
    }
    impl Files for () {
        fn apply(&self, path: String, op: Op) -> (String, Op) {
            (format!("{path} {op:?}"), read())
        }
        async fn sparse(&self) -> Result<Sparse> {
            Ok(Sparse { a: None, b: Some(7) })
        }
    }
    let sim = Sim::new();
    std::sync::Arc::new(()).register(&sim.server, Provider(0)).unwrap();
    let files = FilesClient::new(sim.peer.clone());
    let reply = sim.finish(files.apply("/", &read())).unwrap();
    assert!(matches!(&reply, (given, Op::Read(_)) if given == r#"/ Read("x")"#), "{reply:?}");
    let error = fails(sim.finish(files.sparse()), ErrorKind::TypeMismatch, &["`Sparse`", "`a`"]);
    assert!(error.may_have_run());
}

#[test]
fn a_twin_is_checked_against_the_type_that_it_stands_for() {
    macro_rules! twins {
        ($($owner:ty: $twin:ident $item:item)*) => {$(
            #[derive(Serialize)] $item
            impl EncodesAs<$owner> for $twin {}
        )*};
    }
    types!(
        struct Write {
            op: Op,
            data: Bytes,
        }
    );
    twins! {
        Op: Same #[serde(rename = "Op")] enum Same { Local, Read(&'static str) }
        Op: Fewer enum Fewer { Read(&'static str) }
        Op: Shifted enum Shifted { Local, Read(&'static str) }
        Write: Tuple struct Tuple(Op, &'static [u8]);
        Write: Named struct Named { what: Op, bytes: &'static [u8] }
        Sparse: Swapped struct Swapped { b: Option<u8>, a: Option<u16> }
    }
    let written = format!("{:?}", Write { op: read(), data: "y".into() });
    assert_eq!(send::<Op>(&Same::Read("x")).unwrap(), r#"Read("x")"#);
    assert_eq!(send::<Op>(&Fewer::Read("x")).unwrap(), r#"Read("x")"#);
    assert_eq!(send::<Write>(&Tuple(read(), b"y")).unwrap(), written);
    assert_eq!(send::<Write>(&Named { what: read(), bytes: b"y" }).unwrap(), written);
    let mismatch = ErrorKind::TypeMismatch;
    fails(send::<Op>(&Same::Local), mismatch, &["cannot encode", "`Op::Local`"]);
    fails(send::<Op>(&Shifted::Read("x")), mismatch, &["cannot encode", "`Shifted::Read`"]);
    fails(send::<Sparse>(&Swapped { b: Some(1), a: None }), mismatch, &["`Swapped`", "`a`"]);
}

#[test]
fn handwritten_impls_keep_their_own_numbers_and_choices() {
    /// Its variants are numbered 10 and 20.
    #[derive(Debug)]
    struct Code(bool);
    impl Serialize for Code {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let (index, name) = if self.0 { (20, "On") } else { (10, "Off") };
            serializer.serialize_unit_variant("Code", index, name)
        }
    }
    impl<'de> Deserialize<'de> for Code {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_enum("Code", &["Off", "On"], Code(false))
        }
    }
    impl<'de> Visitor<'de> for Code {
        type Value = Self;
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a code")
        }
        fn visit_enum<A: EnumAccess<'de>>(self, choice: A) -> Result<Self, A::Error> {
            let (index, variant) = choice.variant::<u32>()?;
            variant.unit_variant().map(|()| Self(index == 20))
        }
    }

    /// Its first field decides the type of its second.
    #[derive(Debug)]
    struct Either(Result<Up, Down>);
    types!(
        enum Up {
            A,
            B,
        }
        enum Down {
            B,
            A,
        }
    );
    impl Serialize for Either {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            match &self.0 {
                Ok(up) => (false, up).serialize(serializer),
                Err(down) => (true, down).serialize(serializer),
            }
        }
    }
    impl<'de> Deserialize<'de> for Either {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_tuple(2, Either(Ok(Up::A)))
        }
    }
    impl<'de> Visitor<'de> for Either {
        type Value = Self;
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a pair")
        }
        fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Self, A::Error> {
            Ok(Self(match pair.next_element()? {
                Some(false) => Ok(pair.next_element()?.unwrap()),
                _ => Err(pair.next_element()?.unwrap()),
            }))
        }
    }
    arrives_whole([Code(false), Code(true)]);
    arrives([Either(Ok(Up::A)), Either(Err(Down::A)), Either(Err(Down::B))]);
}

/// Claims so many elements, and writes so many, once.
struct Elements(usize, Cell<usize>);

impl Serialize for Elements {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut elements = serializer.serialize_seq(Some(self.0))?;
        while self.1.get() > 0 {
            elements.serialize_element(&0u64)?;
            self.1.set(self.1.get() - 1);
        }
        elements.end()
    }
}

impl EncodesAs<Vec<u64>> for Elements {}

#[test]
fn a_sequence_that_claims_the_wrong_length_is_refused() {
    let sim = Sim::new();
    let call = sim.peer.call(Rpc::<Vec<u64>, ()>::new("any"), &Elements(2, Cell::new(1)));
    fails(sim.finish(call), ErrorKind::TypeMismatch, &["cannot encode", "claims 2"]);
}

#[test]
fn encoding_stops_at_the_limit() {
    let sim = Sim::with(Config::default().max_value_bytes(1 << 20));
    let elements = Elements(1 << 20, Cell::new(1 << 20));
    let call = sim.peer.call(Rpc::<Vec<u64>, ()>::new("any"), &elements);
    fails(sim.finish(call), ErrorKind::TooLarge, &["sender's `max_value_bytes`"]);
    assert_eq!((1 << 20) - elements.1.get(), (1 << 20) / 8 - 1);
}

/// Runs again in a process of its own, whose address space it limits.
#[test]
fn a_value_that_memory_cannot_hold_fails_its_call() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    const NAME: &str = "values::a_value_that_memory_cannot_hold_fails_its_call";
    const TEXT: Rpc<String, ()> = Rpc::new("text");
    if std::env::var_os("CALORIS_TEST_CHILD").is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", NAME]).env("CALORIS_TEST_CHILD", "").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let (sim, text) = (Sim::new(), String::from_utf8(vec![0; 600 << 20]).unwrap());
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
    let limit = Some(pages * rustix::param::page_size() as u64 + (32 << 20));
    setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
    fails(sim.finish(sim.peer.call(TEXT, &text)), ErrorKind::TooLarge, &["max_value_bytes"]);
    fails(sim.finish(sim.peer.call(TEXT, &text[..200 << 20])), ErrorKind::Exhausted, &["memory"]);
    assert_eq!(sim.finish(sim.peer.call(ECHO, &1)).unwrap(), 1);
}

/// Bytes that read as 400,000 times `Some`.
struct Ones;

impl Serialize for Ones {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut ones = serializer.serialize_tuple(400_000)?;
        (0..400_000).try_for_each(|_| ones.serialize_element(&1u8))?;
        ones.end()
    }
}

impl<'de> Deserialize<'de> for Ones {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(400_000, Self)
    }
}

impl<'de> Visitor<'de> for Ones {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ones")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut ones: A) -> Result<Self, A::Error> {
        while ones.next_element::<u8>()?.is_some() {}
        Ok(self)
    }
}

#[test]
fn a_value_too_deep_for_the_receivers_stack_fails_its_call() {
    #[derive(Serialize, Deserialize)]
    struct Nest(Option<Box<Nest>>);
    const NEST: Rpc<Nest, ()> = Rpc::new("nest");
    let sim = Sim::with(Config::default().max_depth(1_000_000));
    sim.server.handle(NEST, drop).unwrap();
    let nest = (0..500).fold(Nest(None), |inner, _| Nest(Some(Box::new(inner))));
    sim.finish(sim.peer.call(NEST, &nest)).unwrap();
    let ones = Rpc::<Ones, ()>::new("nest").unchecked();
    let call = sim.peer.call(ones, &Ones);
    fails(sim.finish(call), ErrorKind::TypeMismatch, &["cannot decode", "stack"]);
}

#[test]
fn a_value_too_deep_for_the_senders_stack_fails_its_call() {
    #[derive(Serialize, Deserialize)]
    struct List(Vec<List>, u8);
    let sim = Sim::new();
    let mut list = (0..1_000_000).fold(List(vec![], 0), |inner, _| List(vec![inner], 0));
    let call = sim.peer.call(Rpc::<List, ()>::new("list"), &list);
    while let Some(inner) = list.0.pop() {
        list = inner;
    }
    fails(sim.finish(call), ErrorKind::TypeMismatch, &["cannot encode", "stack"]);
}

#[test]
fn a_field_that_is_written_in_another_order_than_it_is_read_fails() {
    fn swapped<S: serde::Serializer>(number: &u32, out: S) -> Result<S::Ok, S::Error> {
        serde::Serialize::serialize(&number.to_be_bytes(), out)
    }
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Port(#[serde(serialize_with = "swapped")] u32);
    let encoded = caloris::raw::Payload::encode::<Port>(&Port(7), 100);
    fails(encoded, caloris::ErrorKind::TypeMismatch, &["another value"]);
}
