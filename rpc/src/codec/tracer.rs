//! Finds a type's shape by watching what its `Deserialize` asks for.
//!
//! One pass sees one variant of each enum, so passes repeat until all are seen. Where a type
//! contains itself, the tracer stops recording and gives the smallest value that it can.

use std::any::{TypeId, type_name};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::de::value::Error;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer,
    MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::draft::{Container, Draft, one_name_each};
use super::guard::{Budget, Depth};
use super::layout::Layout;
use super::{NEEDS_DESCRIPTION, Names, recorder};
use crate::wire::Shape;

const MAX_PASSES: usize = 10_000;
const MAX_DEPTH: usize = 128;
/// This counts types without a name too. Through `transparent`, those can contain themselves.
const MAX_NESTING: Depth = Depth(1024);
/// The lengths to try for bytes, among them those of a UUID and of the usual hashes.
const BYTE_LENGTHS: [usize; 6] = [0, 16, 32, 20, 64, 8];

/// serde lists aliases among the names of fields and variants, and does not say whose they are.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Aliases {
    /// As release 0.1.0 does, whose fingerprints have to stay. Most types with an alias then fail.
    #[default]
    Ignore,
    Learn,
}

/// Fails if the type refuses the made-up values, or wants an encoding that describes itself.
///
/// Either way, as much of its layout as the passes reach is recorded. `write` gets the values in which
/// a variant may have an alias.
pub(super) fn trace<T: DeserializeOwned>(
    aliases: Aliases,
    write: &dyn Fn(&T),
) -> Result<Shape, String> {
    let (mut draft, mut walk) = (Draft::default(), Walk { aliases, ..Walk::default() });
    for _ in 0..MAX_PASSES {
        (walk.path, walk.culprit, walk.has_learnt) = Default::default();
        let pass = || {
            let (tracer, budget) = (
                Tracer { draft: Some(&mut draft), walk: &mut walk },
                Budget::new(&[], MAX_NESTING),
            );
            let value = budget.guard(recorder::seed::<T>()).deserialize(tracer)?;
            walk.has_variant_aliases.then(|| write(&value));
            Ok(())
        };
        let panicked = |_| Err(Error::custom("it panics"));
        match catch_unwind(AssertUnwindSafe(pass)).unwrap_or_else(panicked) {
            Ok(()) if walk.has_unread_fields => return Err("it reads too few fields".into()),
            Ok(()) if draft.is_explored() => return Ok(draft.finish()),
            Err(why) if !walk.has_learnt => return Err(walk.explain(&why)),
            _ => {}
        }
    }
    Err(format!("it has over {MAX_PASSES} variants in all; split the RPC"))
}

/// Types are told apart by their visitors.
#[derive(Default)]
struct Walk {
    aliases: Aliases,
    /// The enclosing types, and whether each is being recorded.
    path: Vec<(TypeId, bool)>,
    /// For each recursive enum, the first variant that is not known to recur.
    exits: HashMap<TypeId, usize>,
    /// For each struct that has aliases: whose each of its names is, as far as that is known.
    owners: HashMap<TypeId, Vec<&'static str>>,
    /// For each type that has refused bytes, which of [`BYTE_LENGTHS`] to try.
    byte_lengths: HashMap<TypeId, usize>,
    /// The innermost type that this pass has failed in.
    culprit: Option<&'static str>,
    /// This pass has failed, but the next one will get further.
    has_learnt: bool,
    has_unread_fields: bool,
    has_variant_aliases: bool,
}

struct Tracer<'a> {
    /// `None` below a recursion.
    draft: Option<&'a mut Draft>,
    walk: &'a mut Walk,
}

/// The elements of a sequence, a map or a struct.
struct Children<'a> {
    drafts: Option<std::slice::IterMut<'a, Draft>>,
    left: usize,
    walk: &'a mut Walk,
}

impl Walk {
    fn learnt(&mut self) -> Error {
        self.has_learnt = true;
        Error::custom("another pass is needed")
    }

    /// Takes what a struct has said to [`Twice`].
    fn note_owner(&mut self, id: TypeId, names: Names, complaint: Option<Error>) -> Error {
        let Some(why) = complaint else { return Error::custom("it reads too few fields") };
        let owner = names.iter().find(|name| why == Error::duplicate_field(name));
        let Some(owner) = owner else { return why };
        self.owners.entry(id).or_default().push(owner);
        self.learnt()
    }

    fn explain(&self, why: &Error) -> String {
        let culprit = self.culprit.map_or("it".into(), |name| format!("`{name}`"));
        match why.to_string() {
            why if why == NEEDS_DESCRIPTION => {
                format!("{culprit} {why}; use a plain struct or enum, or send JSON in a `String`")
            }
            why => format!(
                "{culprit} refuses the values that are made up to trace it ({why}); send a plain \
                 type such as `String` in its place, and check that in the handler"
            ),
        }
    }
}

impl<'a> Tracer<'a> {
    fn leaf(self, shape: Shape) -> &'a mut Walk {
        if let Some(draft) = self.draft {
            *draft = Draft::Done(shape);
        }
        self.walk
    }

    fn node(self, container: impl FnOnce() -> Container, len: usize) -> Children<'a> {
        let drafts = self.draft.map(|draft| {
            if !matches!(draft, Draft::Node(_, children) if children.len() == len) {
                *draft = Draft::Node(container(), (0..len).map(|_| Draft::Unexplored).collect());
            }
            let Draft::Node(_, children) = draft else { unreachable!("it was just made a node") };
            children.iter_mut()
        });
        Children { drafts, left: len, walk: self.walk }
    }

    /// Like `node`, for something that may be empty, and is when nothing is recorded.
    fn collection(self, container: Container, len: usize) -> Children<'a> {
        let len = if self.draft.is_some() { len } else { 0 };
        self.node(|| container, len)
    }

    /// Enters a type that has a name of its own, and so may contain itself.
    fn named<V, T>(
        mut self,
        name: &'static str,
        visit: impl FnOnce(Tracer<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let id = typeid::of::<V>();
        let outer = self.walk.path.iter().rev().position(|(outer, _)| *outer == id);
        if let Some((levels, draft)) = outer.and_then(|levels| Some((levels, self.draft.take()?))) {
            *draft = Draft::Done(Shape::Recursion(levels as u32));
        }
        if self.walk.path.len() >= MAX_DEPTH {
            return Err(Error::custom("the type has no small value"));
        }
        self.walk.path.push((id, self.draft.is_some()));
        let mut inside = self.node(|| Container::Named(name), 1);
        let outcome = visit(inside.next().expect("it has one child"));
        if outcome.is_ok() {
            inside.walk.path.pop();
        }
        outcome
    }

    /// The variant to visit, and a tracer for its contents.
    fn choose(self, id: TypeId, name: &'static str, names: Names) -> Result<Choice<'a>, Error> {
        let learns = self.walk.aliases == Aliases::Learn;
        let learnt = learns.then(|| Layout::of_enum_with_aliases(name, names)).flatten();
        self.walk.has_variant_aliases |= learnt.is_some();
        let count = learnt.map_or(names.len(), |layout| layout.numbering.variants(names).len());
        let container = || Container::Enum(names, learnt);
        let Children { drafts, walk, .. } = self.node(container, count);
        let exit = walk.exits.entry(id).or_default();
        let Some(mut drafts) = drafts else {
            if walk.path.iter().filter(|outer| **outer == (id, false)).count() > 1 {
                *exit += 1;
                walk.has_learnt = *exit < count;
                return Err(Error::custom("that variant recurs"));
            }
            return Ok(Choice { index: *exit, contents: Tracer { draft: None, walk } });
        };
        let index = drafts.as_slice().iter().position(|draft| !draft.is_explored()).unwrap_or(0);
        Ok(Choice { index, contents: Tracer { draft: drafts.nth(index), walk } })
    }

    /// Visits a struct. One that lists more names than it reads fields has aliases.
    fn fields<'de, V: Visitor<'de>>(self, names: Names, visitor: V) -> Result<V::Value, Error> {
        let id = typeid::of::<V>();
        let fields = match self.walk.owners.get(&id).filter(|_| self.draft.is_some()) {
            None => one_name_each(names),
            Some(owners) if owners.len() == names.len() => group_by_owner(names, owners),
            Some(owners) => {
                let twice = Twice { name: names[owners.len()], left: 2, walk: self.walk };
                let why = visitor.visit_map(twice).err();
                return Err(self.walk.note_owner(id, names, why));
            }
        };
        let (len, is_recorded) = (fields.len(), self.draft.is_some());
        let mut children = self.node(|| Container::Struct(fields), len);
        if children.walk.aliases == Aliases::Ignore {
            return children.visit(visitor);
        }
        let value = visitor.visit_seq(&mut children)?;
        match children.left > 0 && is_recorded {
            false => Ok(value),
            true if children.walk.owners.insert(id, Vec::new()).is_none() => {
                Err(children.walk.learnt())
            }
            true => Err(Error::custom("it reads too few fields")),
        }
    }

    fn bytes<V, T>(self, visit: impl FnOnce(&[u8]) -> Result<T, Error>) -> Result<T, Error> {
        // They are encoded as a sequence of `u8` is.
        let walk = self.leaf(Shape::Seq(Shape::U8.into()));
        let choice = walk.byte_lengths.entry(typeid::of::<V>()).or_default();
        visit(&[1; 64][..BYTE_LENGTHS[*choice]]).inspect_err(|_| {
            walk.has_learnt = walk.aliases == Aliases::Learn && *choice + 1 < BYTE_LENGTHS.len();
            *choice += usize::from(walk.has_learnt);
        })
    }
}

impl Children<'_> {
    fn next(&mut self) -> Option<Tracer<'_>> {
        self.left = self.left.checked_sub(1)?;
        Some(Tracer { draft: self.drafts.as_mut().and_then(Iterator::next), walk: self.walk })
    }

    fn visit<'de, V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        let outcome = visitor.visit_seq(&mut self);
        self.walk.has_unread_fields |= outcome.is_ok() && self.left > 0;
        outcome
    }
}

/// Gives a struct the same key twice. Its complaint names the field that the key belongs to.
struct Twice<'a> {
    name: &'static str,
    left: usize,
    walk: &'a mut Walk,
}

impl<'de> MapAccess<'de> for Twice<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(self.name.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(Tracer { draft: None, walk: self.walk })
    }
}

/// The names of each field, its own first.
fn group_by_owner(names: Names, owners: &[&'static str]) -> Vec<Vec<&'static str>> {
    let pairs: Vec<_> = names.iter().zip(owners).collect();
    let group = |pairs: &[(&&'static str, &&'static str)]| {
        let aliases = pairs.iter().filter(|(name, owner)| name != owner).map(|(name, _)| **name);
        [*pairs[0].1].into_iter().chain(aliases).collect()
    };
    pairs.chunk_by(|one, next| one.1 == next.1).map(group).collect()
}

macro_rules! leaves {
    ($($method:ident $shape:ident $visit:ident($($sample:expr)?))*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.leaf(Shape::$shape);
            visitor.$visit($($sample)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    // Numbers are 1, for the sake of `NonZero`.
    leaves! {
        deserialize_bool Bool visit_bool(false)
        deserialize_char Char visit_char('a')
        deserialize_f32 F32 visit_f32(1.0)
        deserialize_f64 F64 visit_f64(1.0)
        deserialize_i8 I8 visit_i8(1)
        deserialize_i16 I16 visit_i16(1)
        deserialize_i32 I32 visit_i32(1)
        deserialize_i64 I64 visit_i64(1)
        deserialize_i128 I128 visit_i128(1)
        deserialize_u8 U8 visit_u8(1)
        deserialize_u16 U16 visit_u16(1)
        deserialize_u32 U32 visit_u32(1)
        deserialize_u64 U64 visit_u64(1)
        deserialize_u128 U128 visit_u128(1)
        deserialize_str Str visit_str("")
        deserialize_string Str visit_str("")
        deserialize_unit Unit visit_unit()
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom(NEEDS_DESCRIPTION))
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.bytes::<V, _>(|bytes| visitor.visit_bytes(bytes))
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.bytes::<V, _>(|bytes| visitor.visit_byte_buf(bytes.to_vec()))
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.collection(Container::Option, 1).next() {
            Some(value) => visitor.visit_some(value),
            None => visitor.visit_none(),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.collection(Container::Seq, 1).visit(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.collection(Container::Map, 2))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.node(|| Container::Tuple, len).visit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(name, |tracer| visitor.visit_newtype_struct(tracer))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(name, |tracer| tracer.deserialize_tuple(len, visitor))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(name, |tracer| tracer.fields(fields, visitor))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(name, |tracer| {
            visitor.visit_enum(tracer.choose(typeid::of::<V>(), name, variants)?)
        })
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de> SeqAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let outcome = self.next().map(|tracer| seed.deserialize(tracer)).transpose();
        outcome.inspect_err(|_| _ = self.walk.culprit.get_or_insert(type_name::<S::Value>()))
    }
}

impl<'de> MapAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_element_seed(seed)?.ok_or_else(|| Error::custom("a value without a key"))
    }
}

struct Choice<'a> {
    index: usize,
    contents: Tracer<'a>,
}

impl<'a, 'de> EnumAccess<'de> for Choice<'a> {
    type Error = Error;
    type Variant = Tracer<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Tracer<'a>), Error> {
        Ok((seed.deserialize((self.index as u32).into_deserializer())?, self.contents))
    }
}

impl<'de> VariantAccess<'de> for Tracer<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.leaf(Shape::Unit);
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Error> {
        self.fields(fields, visitor)
    }
}
