//! Walking a value's bytes along the shape that they were written in.
//!
//! The shape is a peer's, so each step pays the [guard](crate::codec::guard) for its time.

use super::Mismatch;
use crate::codec::guard::Allowance;
use crate::wire::{Member, Position, Shape};

type Result<T> = std::result::Result<T, Mismatch>;

/// It stands before one part of a value, and knows that part's shape.
#[derive(Clone, Copy)]
pub(super) struct Reader<'s, 'de> {
    at: Position<'s>,
    pub allowance: Allowance<'de>,
}

/// A part that holds no others. An integer is in the first of these that it fits.
pub(super) enum Leaf<'de> {
    Unit,
    Bool(bool),
    Char(char),
    Str(&'de str),
    U64(u64),
    I64(i64),
    I128(i128),
    U128(u128),
    F32(f32),
    F64(f64),
}

impl Leaf<'_> {
    /// The number of that shape, from as many bytes as it is wide.
    pub fn number(shape: &Shape, bytes: &[u8]) -> Self {
        let is_signed =
            matches!(shape, Shape::I8 | Shape::I16 | Shape::I32 | Shape::I64 | Shape::I128);
        let is_negative = is_signed && bytes.last().is_some_and(|last| *last >= 0x80);
        let mut wide = [if is_negative { 0xff } else { 0 }; 16];
        wide[..bytes.len()].copy_from_slice(bytes);
        let (bits, signed) = (u128::from_le_bytes(wide), i128::from_le_bytes(wide));
        match shape {
            Shape::F32 => Self::F32(f32::from_bits(bits as u32)),
            Shape::F64 => Self::F64(f64::from_bits(bits as u64)),
            _ if is_negative => signed.try_into().map_or(Self::I128(signed), Self::I64),
            _ if signed < 0 => Self::U128(bits),
            _ => bits.try_into().map_or(Self::I128(signed), Self::U64),
        }
    }
}

impl<'s, 'de> Reader<'s, 'de> {
    /// One that has not entered the value yet.
    pub fn outside(allowance: Allowance<'de>) -> Self {
        Self { at: Position::OUTSIDE, allowance }
    }

    pub fn shape(self) -> &'s Shape {
        self.at.shape
    }

    /// Reads the next part, which lies directly in this one. `read` sees its shape with any `Named` or
    /// `Recursion` resolved.
    pub fn enter<T>(self, part: &Shape, read: impl FnOnce(Reader<'_, 'de>) -> T) -> T {
        self.at.enter(part, |at| read(Reader { at, allowance: self.allowance }))
    }

    /// Pays for one more level of nesting, and for the `T` that is built there. It keeps its place.
    #[inline]
    pub fn descend<T>(self) -> Result<Self> {
        Ok(Self { allowance: self.allowance.descend::<T, Mismatch>()?, ..self })
    }

    pub fn take(self, len: usize) -> Result<&'de [u8]> {
        self.allowance.take(len)
    }

    #[inline]
    fn array<const N: usize>(self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("it has that length"))
    }

    /// The number of elements in a sequence or a map.
    pub fn count(self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into().unwrap_or(usize::MAX))
    }

    /// The elements of a sequence whose elements are so wide.
    pub fn packed(self, width: usize) -> Result<&'de [u8]> {
        self.take(self.count()?.saturating_mul(width))
    }

    /// A `bool`, or whether an `Option` has a value.
    pub fn flag(self) -> Result<bool> {
        match self.array()? {
            [flag @ (0 | 1)] => Ok(flag == 1),
            [other] => Err(Mismatch::new(format_args!("{other} is neither 0 nor 1"))),
        }
    }

    pub fn variant(self, variants: &'s [Member]) -> Result<&'s Member> {
        let number = u32::from_le_bytes(self.array()?);
        let unknown = || Mismatch::new(format_args!("its shape has no variant {number}"));
        variants.get(number as usize).ok_or_else(unknown)
    }

    /// Fails if the part holds others.
    #[inline]
    pub fn leaf(self) -> Result<Leaf<'de>> {
        Ok(match self.shape() {
            Shape::U8 => Leaf::U64(u8::from_le_bytes(self.array()?).into()),
            Shape::U32 => Leaf::U64(u32::from_le_bytes(self.array()?).into()),
            Shape::U64 => Leaf::U64(u64::from_le_bytes(self.array()?)),
            _ => return self.rarer_leaf(),
        })
    }

    #[inline(never)]
    fn rarer_leaf(self) -> Result<Leaf<'de>> {
        let text = |bytes| str::from_utf8(bytes).map_err(Mismatch::new);
        Ok(match self.shape() {
            Shape::Unit => Leaf::Unit,
            Shape::Bool => Leaf::Bool(self.flag()?),
            Shape::Str => Leaf::Str(text(self.packed(1)?)?),
            Shape::Char => {
                let [first] = self.array()?;
                let rest = self.take((first.leading_ones() as usize).saturating_sub(1))?;
                let bytes = [&[first], rest].concat();
                Leaf::Char(
                    str::from_utf8(&bytes)
                        .map_err(Mismatch::new)?
                        .parse()
                        .map_err(Mismatch::new)?,
                )
            }
            Shape::Named(..) | Shape::Recursion(_) => Err(Mismatch::new("its shape is malformed"))?,
            shape => {
                let width = shape.width().ok_or_else(|| Mismatch::new("the types do not fit"))?;
                Leaf::number(shape, self.take(width)?)
            }
        })
    }

    /// Passes over the next part, which lies directly in this one.
    pub fn skip_part(self, part: &Shape) -> Result<()> {
        self.enter(part, |part| part.skip())
    }

    pub fn skip(self) -> Result<()> {
        self.allowance.skip::<Mismatch>()?;
        let inside = || self.descend::<()>();
        match self.shape() {
            Shape::Option(inner) if self.flag()? => inside()?.skip_part(inner),
            Shape::Option(_) => Ok(()),
            Shape::Seq(element) if let Some(width) = element.width() => {
                self.packed(width).map(drop)
            }
            Shape::Seq(element) => {
                (0..self.count()?).try_for_each(|_| inside()?.skip_part(element))
            }
            Shape::Map(key, value) => (0..self.count()?).try_for_each(|_| {
                inside()?.skip_part(key).and_then(|()| inside()?.skip_part(value))
            }),
            Shape::Tuple(parts) => parts.iter().try_for_each(|part| inside()?.skip_part(part)),
            Shape::Struct(fields) => {
                fields.iter().try_for_each(|it| inside()?.skip_part(&it.shape))
            }
            Shape::Enum(variants) => inside()?.skip_part(&self.variant(variants)?.shape),
            _ => self.leaf().map(drop),
        }
    }
}
