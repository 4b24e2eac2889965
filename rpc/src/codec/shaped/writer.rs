//! Encoding a [`Dynamic`] as a type of some shape would be.

use caloris_bulk::__private::sharing;
use caloris_fabric::__private::is_stack_low;

use super::mismatch::brief;
use super::{Dynamic, Mismatch};
use crate::RemoteBulk;
use crate::codec::failure::Failure;
use crate::codec::output::Output;
use crate::codec::{TOO_DEEP_FOR_STACK, encode};
use crate::wire::{Member, Payload, Position, Shape};

type Result<T = ()> = std::result::Result<T, Mismatch>;
type Convert<'a> = &'a mut dyn FnMut(&Shape, Dynamic) -> crate::Result<Dynamic>;

struct Writer<'a> {
    output: Output,
    convert: Convert<'a>,
    depth: u32,
}

/// A shape may nest where its value does not, as `struct List(Option<Box<List>>)` does, for ever.
const MAX_DEPTH: u32 = 1024;

pub(crate) fn encode_dynamic(
    shape: &Shape,
    value: Dynamic,
    limit: usize,
    convert: Convert<'_>,
) -> crate::Result<Payload> {
    let mut writer = Writer { output: Output::new(limit), convert, depth: 0 };
    let written = writer.part(Position::OUTSIDE, shape, value);
    let payload = written.and_then(|()| Ok(writer.output.finish()?));
    payload.map_err(|why| why.into_error("cannot encode the value"))
}

impl From<Failure> for Mismatch {
    fn from(failure: Failure) -> Self {
        crate::Error::new(failure.kind(), &failure).into()
    }
}

fn unfit(shape: &Shape, value: &Dynamic) -> Mismatch {
    let found = match value {
        Dynamic::Null => "nothing".into(),
        Dynamic::Some(_) => "an option".into(),
        Dynamic::Bool(value) => format!("the boolean {value}"),
        Dynamic::Int(value) => format!("the integer {value}"),
        Dynamic::U128(value) => format!("the integer {value}"),
        Dynamic::F32(value) => format!("the float {value:?}"),
        Dynamic::F64(value) => format!("the float {value:?}"),
        Dynamic::Str(text) => format!("the string \"{text:.40}\""),
        Dynamic::Numbers(Shape::U8, bytes) => format!("{} bytes", bytes.len()),
        Dynamic::Numbers(shape, _) => format!("an array of `{shape}`"),
        Dynamic::Seq(all) | Dynamic::Tuple(all) => format!("a list of {}", all.len()),
        Dynamic::Map(_) | Dynamic::Struct(_) => "a map".into(),
        Dynamic::Variant(name, _) => format!("the variant `{name}`"),
        Dynamic::RemoteBulk(_) => "a descriptor".into(),
    };
    Mismatch::new(format_args!("expected `{}`, but got {found}", brief(shape)))
}

/// The position of the member that has that name.
fn find(members: &[Member], name: &str, kind: &str) -> Result<usize> {
    members.iter().position(|member| member.names().any(|own| own == name)).ok_or_else(|| {
        let names: Vec<_> = members.iter().map(|member| format!("`{}`", member.name)).collect();
        Mismatch::new(format_args!("there is no {kind} `{name}`, only {}", names.join(", ")))
    })
}

/// The little-endian bytes of a number, unless it does not fit.
fn number(shape: &Shape, value: &Dynamic) -> Option<[u8; 16]> {
    let float = || match *value {
        Dynamic::Int(value) => Some(value as f64),
        Dynamic::F32(value) => Some(value.into()),
        Dynamic::F64(value) => Some(value),
        _ => None,
    };
    let bits = 8 * shape.width()? as u32;
    let wide = match (shape, value) {
        (Shape::F64, _) => float()?.to_bits().into(),
        (Shape::F32, _) => {
            let wide = float().filter(|it| it.is_infinite() || !(*it as f32).is_infinite())?;
            (wide as f32).to_bits().into()
        }
        (Shape::U128, Dynamic::U128(value)) => *value,
        (Shape::U8 | Shape::U16 | Shape::U32 | Shape::U64 | Shape::U128, Dynamic::Int(value)) => {
            u128::try_from(*value).ok().filter(|it| it.unbounded_shr(bits) == 0)?
        }
        (_, Dynamic::Int(value)) if matches!(value >> (bits - 1), 0 | -1) => *value as u128,
        _ => return None,
    };
    Some(wide.to_le_bytes())
}

fn count_numbers(shape: &Shape, bytes: &[u8]) -> Result<usize> {
    let width = shape.width().filter(|width| bytes.len().is_multiple_of(*width));
    Ok(bytes.len()
        / width.ok_or_else(|| Mismatch::new("the bytes are not those of whole numbers"))?)
}

/// Brings the other forms that a shape takes to the one that decoding would give.
fn normalised(shape: &Shape, value: Dynamic) -> Dynamic {
    match (shape, value) {
        (Shape::Map(..), Dynamic::Struct(fields)) => {
            Dynamic::Map(fields.into_iter().map(|(name, it)| (Dynamic::Str(name), it)).collect())
        }
        (Shape::Struct(_) | Shape::Enum(_), Dynamic::Map(entries))
            if entries.iter().all(|(key, _)| matches!(key, Dynamic::Str(_))) =>
        {
            let field = |(key, value)| match key {
                Dynamic::Str(name) => (name, value),
                _ => unreachable!("all keys are strings"),
            };
            normalised(shape, Dynamic::Struct(entries.into_iter().map(field).collect()))
        }
        (Shape::Enum(_), Dynamic::Struct(mut fields)) if fields.len() == 1 => {
            let (name, contents) = fields.remove(0);
            Dynamic::Variant(name, Some(contents.into()))
        }
        (Shape::Enum(_), Dynamic::Str(name)) => Dynamic::Variant(name, None),
        (_, value) => value,
    }
}

impl Writer<'_> {
    /// Writes a value that lies directly in `outer`.
    fn part(&mut self, outer: Position<'_>, shape: &Shape, value: Dynamic) -> Result {
        if self.depth == MAX_DEPTH || is_stack_low() {
            return Err(Mismatch::new(TOO_DEEP_FOR_STACK));
        }
        self.depth += 1;
        let written = outer.enter(shape, |at| {
            let value = (self.convert)(at.shape, value)?;
            self.value(at, normalised(at.shape, value))
        });
        self.depth -= 1;
        written
    }

    fn count(&mut self, count: usize) -> Result {
        Ok(self.output.put((count as u64).to_le_bytes())?)
    }

    fn value(&mut self, at: Position<'_>, value: Dynamic) -> Result {
        match (at.shape, value) {
            (Shape::Unit, Dynamic::Null) => {}
            (Shape::Unit, Dynamic::Seq(all) | Dynamic::Tuple(all)) if all.is_empty() => {}
            (Shape::Unit, Dynamic::Struct(fields)) if fields.is_empty() => {}
            (Shape::Bool, Dynamic::Bool(value)) => self.output.put([value.into()])?,
            (Shape::Char, Dynamic::Str(text)) if text.chars().count() == 1 => {
                self.output.copy(text.as_bytes())?
            }
            (Shape::Str, Dynamic::Str(text)) => {
                self.count(text.len())?;
                self.output.copy(text.as_bytes())?
            }
            (Shape::Option(_), Dynamic::Null) => self.output.put([0])?,
            (Shape::Option(inner), value) => {
                self.output.put([1])?;
                self.part(at, inner, if let Dynamic::Some(it) = value { *it } else { value })?
            }
            (Shape::Seq(element), Dynamic::Numbers(own, bytes)) => {
                self.count(count_numbers(&own, &bytes)?)?;
                if *element.unnamed() == own {
                    sharing(bytes.clone(), || self.output.share_or_copy(&bytes))?
                } else {
                    let all = Dynamic::numbers(&own, &bytes);
                    self.elements(at, std::iter::repeat(&**element).zip(all))?
                }
            }
            (Shape::Tuple(parts), Dynamic::Numbers(own, bytes))
                if count_numbers(&own, &bytes)? == parts.len() =>
            {
                self.elements(at, parts.iter().zip(Dynamic::numbers(&own, &bytes)))?
            }
            (Shape::Seq(element), Dynamic::Seq(all) | Dynamic::Tuple(all)) => {
                self.count(all.len())?;
                self.elements(at, std::iter::repeat(&**element).zip(all))?
            }
            (Shape::Tuple(parts), Dynamic::Seq(all) | Dynamic::Tuple(all))
                if all.len() == parts.len() =>
            {
                self.elements(at, parts.iter().zip(all))?
            }
            (Shape::Map(keys, values), Dynamic::Map(entries)) => {
                self.count(entries.len())?;
                for (index, (key, value)) in entries.into_iter().enumerate() {
                    let entry =
                        self.part(at, keys, key).and_then(|()| self.part(at, values, value));
                    entry.map_err(|why| why.in_element(index))?;
                }
            }
            (shape, Dynamic::RemoteBulk(remote)) if shape.is_remote_bulk() => {
                let pieces = encode::<RemoteBulk>(&*remote, usize::MAX)?.into_pieces();
                pieces.iter().try_for_each(|piece| self.output.copy(piece))?
            }
            (Shape::Struct(fields), Dynamic::Struct(given)) => self.fields(at, fields, given)?,
            (Shape::Enum(variants), Dynamic::Variant(name, contents)) => {
                let number = find(variants, &name, "variant")?;
                self.output.put((number as u32).to_le_bytes())?;
                let contents = contents.map_or(Dynamic::Null, |contents| *contents);
                self.part(at, &variants[number].shape, contents)
                    .map_err(|it| it.in_member(&name))?
            }
            (shape, value) => {
                let (bytes, width) =
                    number(shape, &value).zip(shape.width()).ok_or_else(|| unfit(shape, &value))?;
                self.output.copy(&bytes[..width])?
            }
        }
        Ok(())
    }

    fn elements<'s>(
        &mut self,
        at: Position<'_>,
        all: impl Iterator<Item = (&'s Shape, Dynamic)>,
    ) -> Result {
        all.enumerate().try_for_each(|(index, (shape, value))| {
            self.part(at, shape, value).map_err(|why| why.in_element(index))
        })
    }

    fn fields(
        &mut self,
        at: Position<'_>,
        fields: &[Member],
        given: Vec<(String, Dynamic)>,
    ) -> Result {
        let mut values = vec![None; fields.len()];
        for (name, value) in given {
            if values[find(fields, &name, "field")?].replace(value).is_some() {
                return Err(Mismatch::new(format_args!("the field `{name}` is given twice")));
            }
        }
        for (Member { name, shape, .. }, value) in fields.iter().zip(values) {
            if value.is_none() && !matches!(shape.unnamed(), Shape::Option(_) | Shape::Unit) {
                let why = format_args!("the field `{name}` is missing; it is a `{}`", brief(shape));
                return Err(Mismatch::new(why));
            }
            self.part(at, shape, value.unwrap_or(Dynamic::Null))
                .map_err(|it| it.in_member(name))?;
        }
        Ok(())
    }
}
