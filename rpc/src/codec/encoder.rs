//! Writes the bytes that bincode would, and has each part [checked](super::checker) on the way.
//!
//! The methods that take a name are inlined by force, so that it is compared as a constant. A debug
//! build is spared that, since it would add all their frames to that of the user's `serialize`.

use std::fmt::Display;

use caloris_bulk::__private::NumberSlice;
use caloris_fabric::__private::is_stack_low;
use serde::ser::{self, Serialize, Serializer};

use super::checker::Checker;
use super::failure::Failure;
use super::layout::{Kind, Layout, Slot};
use super::{NEEDS_DESCRIPTION, TOO_DEEP_FOR_STACK};

type Result<T = ()> = std::result::Result<T, Failure>;

/// A serializer for what lies in one slot.
pub(super) struct Encoder<'a> {
    checker: &'a mut Checker,
    slot: &'static Slot,
}

/// The elements of a sequence, or the entries of a map.
pub(super) struct Collection<'a> {
    checker: &'a mut Checker,
    /// Of elements or keys, and of values.
    slots: [&'static Slot; 2],
    claimed: usize,
    written: usize,
}

/// The fields of a struct, a tuple or a variant.
pub(super) struct Fields<'a> {
    checker: &'a mut Checker,
    layout: &'static Layout,
    owner: Owner,
    written: usize,
    /// Where in the layout's names the next field should be. Aliases put it ahead of `written`.
    next_name: usize,
}

/// The name of a type and that of its variant, for failures. A plain tuple has neither.
type Owner = (&'static str, &'static str);

#[cold]
#[inline(never)]
fn blame(failure: Failure, name: &str, variant: &str) -> Failure {
    match (name, variant) {
        ("", _) => failure,
        (_, "") => failure.at(format_args!("`{name}`")),
        _ => failure.at(format_args!("`{name}::{variant}`")),
    }
}

#[cold]
#[inline(never)]
fn blame_field(failure: Failure, name: &str, variant: &str, field: impl Display) -> Failure {
    match (name, variant) {
        ("", _) => failure,
        (_, "") => failure.at(format_args!("field `{field}` of `{name}`")),
        _ => failure.at(format_args!("field `{field}` of `{name}::{variant}`")),
    }
}

#[inline(always)]
fn check_stack() -> Result {
    if is_stack_low() { Err(Failure::mismatch(TOO_DEEP_FOR_STACK)) } else { Ok(()) }
}

impl<'a> Encoder<'a> {
    #[inline(always)]
    pub fn new(checker: &'a mut Checker) -> Self {
        Self { slot: &checker.root.slot, checker }
    }

    #[inline(always)]
    fn leaf<const N: usize>(self, kind: Kind, bytes: [u8; N]) -> Result {
        self.checker.check_leaf(self.slot, kind)?;
        self.checker.output.put(bytes)
    }

    /// Writes a sequence of `len` numbers of one kind, which are encoded already.
    #[inline(always)]
    fn numbers(self, kind: Kind, len: usize, bytes: &[u8]) -> Result {
        let layout = self.checker.check(self.slot, Kind::Seq)?;
        self.checker.output.put((len as u64).to_le_bytes())?;
        if len == 0 {
            return Ok(());
        }
        self.checker.check_leaf(layout.element(0), kind)?;
        self.checker.output.share_or_copy(bytes)
    }

    /// Enters something that holds other values, and so may hold its own type.
    #[inline(always)]
    fn open(&mut self, kind: Kind) -> Result<&'static Layout> {
        check_stack()?;
        self.checker.check(self.slot, kind)
    }

    #[inline(always)]
    fn collection(mut self, kind: Kind, claimed: usize) -> Result<Collection<'a>> {
        let layout = self.open(kind)?;
        self.checker.has_collection = true;
        self.checker.output.put((claimed as u64).to_le_bytes())?;
        let slots = [layout.element(0), layout.element(1)];
        Ok(Collection { checker: self.checker, slots, claimed, written: 0 })
    }

    #[inline(always)]
    fn fields(mut self, owner: Owner) -> Result<Fields<'a>> {
        let layout =
            self.open(Kind::Fields).map_err(move |failure| blame(failure, owner.0, owner.1))?;
        Ok(Fields { checker: self.checker, layout, owner, written: 0, next_name: 0 })
    }

    /// Only a tuple's length shows that a field is left out, so it is checked before the fields.
    #[inline(always)]
    fn unnamed_fields(self, owner: Owner, len: usize) -> Result<Fields<'a>> {
        let mut fields = self.fields(owner)?;
        if len != fields.layout.len && fields.layout.names.is_empty() {
            fields.check_count(len)?;
        }
        Ok(fields)
    }

    /// Writes a variant's number, and returns the encoder for its contents.
    #[inline(always)]
    fn variant(self, name: &'static str, index: u32, variant: &'static str) -> Result<Self> {
        let blame = move |failure| blame(failure, name, variant);
        let layout = self.checker.check(self.slot, Kind::Enum).map_err(blame)?;
        let number = match layout.numbering.confirms(index, variant) {
            true => index,
            false => self.checker.number_variant(layout, name, index, variant).map_err(blame)?,
        };
        self.checker.output.put(number.to_le_bytes())?;
        Ok(Self { slot: layout.variant(number), ..self })
    }
}

macro_rules! numbers {
    ($($method:ident $type:ident $kind:ident)*) => {$(
        #[inline]
        fn $method(self, number: $type) -> Result {
            self.leaf(Kind::$kind, number.to_le_bytes())
        }
    )*};
}

impl<'a> Serializer for Encoder<'a> {
    type Ok = ();
    type Error = Failure;
    type SerializeSeq = Collection<'a>;
    type SerializeMap = Collection<'a>;
    type SerializeTuple = Fields<'a>;
    type SerializeTupleStruct = Fields<'a>;
    type SerializeTupleVariant = Fields<'a>;
    type SerializeStruct = Fields<'a>;
    type SerializeStructVariant = Fields<'a>;

    numbers! {
        serialize_i8 i8 I8 serialize_i16 i16 I16 serialize_i32 i32 I32 serialize_i64 i64 I64
        serialize_u8 u8 U8 serialize_u16 u16 U16 serialize_u32 u32 U32 serialize_u64 u64 U64
        serialize_i128 i128 I128 serialize_u128 u128 U128 serialize_f32 f32 F32 serialize_f64 f64 F64
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        self.checker.check_leaf(self.slot, Kind::Unit)
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result {
        self.leaf(Kind::Bool, [value.into()])
    }

    #[inline]
    fn serialize_char(self, value: char) -> Result {
        self.checker.check_leaf(self.slot, Kind::Char)?;
        self.checker.output.copy(value.encode_utf8(&mut [0; 4]).as_bytes())
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result {
        self.checker.check_leaf(self.slot, Kind::Str)?;
        self.checker.output.put((text.len() as u64).to_le_bytes())?;
        self.checker.output.share_or_copy(text.as_bytes())
    }

    /// serde's own would print all of it to a `String` first, whatever the limit.
    fn collect_str<T: Display + ?Sized>(self, text: &T) -> Result {
        self.checker.check_leaf(self.slot, Kind::Str)?;
        self.checker.output.print(format_args!("{text}"))
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Result {
        self.numbers(Kind::U8, bytes.len(), bytes)
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.leaf(Kind::Option, [0])
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Result {
        let slot = self.open(Kind::Option)?.element(0);
        self.checker.output.put([1])?;
        value.serialize(Self { slot, ..self })
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result {
        value.serialize(self)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Collection<'a>> {
        let unknown = || Failure::mismatch("a sequence has to know its length in advance");
        self.collection(Kind::Seq, len.ok_or_else(unknown)?)
    }

    /// Vectors and slices come this way, so those of numbers can be copied as a whole.
    #[inline]
    fn collect_seq<L: IntoIterator<Item: Serialize>>(self, list: L) -> Result {
        if let Some(NumberSlice { element, len, bytes }) = NumberSlice::of(&list)
            && let Some(kind) = Kind::of_number(element)
        {
            return self.numbers(kind, len, bytes);
        }
        let mut elements = list.into_iter();
        let (least, most) = elements.size_hint();
        let mut sequence = self.serialize_seq(most.filter(|most| *most == least))?;
        elements.try_for_each(|it| ser::SerializeSeq::serialize_element(&mut sequence, &it))?;
        ser::SerializeSeq::end(sequence)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Collection<'a>> {
        let unknown =
            || Failure::mismatch(format_args!("a map of unknown length {NEEDS_DESCRIPTION}"));
        self.collection(Kind::Map, len.ok_or_else(unknown)?)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Fields<'a>> {
        self.fields(("", ""))
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &'static str, len: usize) -> Result<Fields<'a>> {
        self.unnamed_fields((name, ""), len)
    }

    #[inline]
    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Fields<'a>> {
        self.fields((name, ""))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serialize_unit_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
    ) -> Result {
        let contents = self.variant(name, index, variant)?;
        contents.serialize_unit().map_err(move |failure| blame(failure, name, variant))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        check_stack()?;
        let contents = self.variant(name, index, variant)?;
        value.serialize(contents).map_err(move |failure| blame(failure, name, variant))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serialize_tuple_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Fields<'a>> {
        self.variant(name, index, variant)?.unnamed_fields((name, variant), len)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Fields<'a>> {
        self.variant(name, index, variant)?.fields((name, variant))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl ser::SerializeSeq for Collection<'_> {
    type Ok = ();
    type Error = Failure;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, element: &T) -> Result {
        self.written += 1;
        element.serialize(Encoder { checker: self.checker, slot: self.slots[0] })
    }

    #[inline]
    fn end(self) -> Result {
        let Self { checker, claimed, written, .. } = self;
        if claimed == written { Ok(()) } else { checker.miscount(claimed, written) }
    }
}

impl ser::SerializeMap for Collection<'_> {
    type Ok = ();
    type Error = Failure;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
        ser::SerializeSeq::serialize_element(self, key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        value.serialize(Encoder { checker: self.checker, slot: self.slots[1] })
    }

    #[inline]
    fn end(self) -> Result {
        ser::SerializeSeq::end(self)
    }
}

impl Fields<'_> {
    #[inline(always)]
    fn write<T: Serialize + ?Sized>(&mut self, field: impl Display, value: &T) -> Result {
        let (slot, (name, variant)) = (self.layout.element(self.written), self.owner);
        self.written += 1;
        let outcome = value.serialize(Encoder { checker: self.checker, slot });
        outcome.map_err(move |failure| blame_field(failure, name, variant, field))
    }

    #[inline(always)]
    fn check_name(&mut self, field: &'static str) -> Result {
        let (next, (name, variant)) = (self.next_name, self.owner);
        let blame = move |failure| blame_field(failure, name, variant, field);
        self.next_name = match self.layout.names.get(next) == Some(&field) {
            true => next + 1,
            false => self.checker.find_field(self.layout, next, field).map_err(blame)?,
        };
        Ok(())
    }

    #[inline(always)]
    fn check_count(&mut self, written: usize) -> Result {
        if self.layout.fields_read.get() == Some(&written) {
            return Ok(());
        }
        let outcome = self.checker.count_fields(self.layout, written);
        outcome.map_err(|failure| blame(failure, self.owner.0, self.owner.1))
    }
}

macro_rules! unnamed_fields {
    ($($trait:ident $method:ident)*) => {$(
        impl ser::$trait for Fields<'_> {
            type Ok = ();
            type Error = Failure;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
                self.write(self.written, value)
            }

            #[inline]
            fn end(mut self) -> Result {
                self.check_count(self.written)
            }
        }
    )*};
}

macro_rules! named_fields {
    ($($trait:ident)*) => {$(
        impl ser::$trait for Fields<'_> {
            type Ok = ();
            type Error = Failure;

            #[cfg_attr(not(debug_assertions), inline(always))]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result {
                self.check_name(name)?;
                self.write(name, value)
            }

            #[inline]
            fn skip_field(&mut self, name: &'static str) -> Result {
                let outcome = self.checker.skip_field(self.layout, name);
                outcome.map_err(|failure| blame_field(failure, self.owner.0, self.owner.1, name))
            }

            #[inline]
            fn end(mut self) -> Result {
                self.check_count(self.written)
            }
        }
    )*};
}

unnamed_fields! {
    SerializeTuple serialize_element
    SerializeTupleStruct serialize_field
    SerializeTupleVariant serialize_field
}

named_fields!(SerializeStruct SerializeStructVariant);
