//! Lets a codec move a vector of numbers in one copy.
//!
//! serde hands a format the elements of a sequence one by one, through code that is generic over
//! their type. These functions recognise the few types whose elements lie in memory as they do in
//! a little-endian encoding. They compare constants, so an optimised build keeps only the outcome.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use serde::de::{self, Deserialize, Deserializer, Visitor};

/// A slice of one of the [`Number`](super::Number) types.
#[derive(Clone, Copy, Debug)]
pub struct NumberSlice<'a> {
    /// The type of its elements.
    pub element: TypeId,
    /// How many there are.
    pub len: usize,
    /// The elements, little-endian.
    pub bytes: &'a [u8],
}

/// Makes a `T`, which is a vector of numbers, from their bytes.
#[derive(Debug)]
pub struct NumberVecBuilder<T> {
    recipe: Recipe,
    vector: PhantomData<T>,
}

/// A builder without its type, so that the search for it is compiled only once.
#[derive(Debug)]
struct Recipe {
    width: usize,
    /// Writes the vector to a place of its type.
    write: unsafe fn(&[u8], *mut ()),
}

impl<'a> NumberSlice<'a> {
    /// `list` itself, if it is a `&Vec<N>` or a `&[N]` of numbers.
    #[inline]
    pub fn of<L>(list: &'a L) -> Option<Self> {
        // SAFETY: the pointer is to an `L`, which is borrowed for `'a`.
        let numbers = unsafe { find_slice(typeid::of::<L>(), std::ptr::from_ref(list).cast()) };
        numbers.filter(|_| cfg!(target_endian = "little"))
    }

    #[inline]
    fn new<N: bytemuck::Pod>(numbers: &'a [N]) -> Self {
        Self {
            element: TypeId::of::<N>(),
            len: numbers.len(),
            bytes: bytemuck::cast_slice(numbers),
        }
    }
}

impl<T> NumberVecBuilder<T> {
    /// A builder, if `V` is serde's own visitor for a vector of numbers. Any other visitor that
    /// makes such a vector may read something else, or check what it reads.
    #[inline]
    pub fn in_place_of<'de, V: Visitor<'de, Value = T>>() -> Option<Self> {
        let recipe = find_recipe(typeid::of::<T>(), typeid::of::<V>())?;
        Some(Self { recipe, vector: PhantomData })
    }

    /// The bytes in one number.
    #[inline]
    pub fn width(&self) -> usize {
        self.recipe.width
    }

    /// The vector of the little-endian numbers in `bytes`, which need no alignment.
    #[inline]
    pub fn build(self, bytes: &[u8]) -> T {
        let mut vector = MaybeUninit::<T>::uninit();
        // SAFETY: the recipe was found by `T`'s id. It writes a type without lifetimes, so that is `T`.
        unsafe {
            (self.recipe.write)(bytes, vector.as_mut_ptr().cast());
            vector.assume_init()
        }
    }
}

// A debug build is spared the inlining, which would add to the frame of each level of a nested value.
macro_rules! searches {
    ($($number:ty)*) => {
        /// # Safety
        /// `list` must point to a value that is borrowed for `'a`, and whose type has that `id` once
        /// its lifetimes are made `'static`.
        #[cfg_attr(not(debug_assertions), inline(always))]
        unsafe fn find_slice<'a>(id: TypeId, list: *const ()) -> Option<NumberSlice<'a>> {
            $(
                if id == TypeId::of::<&Vec<$number>>() {
                    // SAFETY: it is such a reference, which outlives the borrow of it.
                    return Some(NumberSlice::new(unsafe { *list.cast::<&'a Vec<$number>>() }));
                } else if id == TypeId::of::<&[$number]>() {
                    // SAFETY: as above.
                    return Some(NumberSlice::new(unsafe { *list.cast::<&'a [$number]>() }));
                }
            )*
            None
        }

        #[cfg_attr(not(debug_assertions), inline(always))]
        fn find_recipe(vector: TypeId, visitor: TypeId) -> Option<Recipe> {
            $(
                if vector == TypeId::of::<Vec<$number>>() {
                    unsafe fn write(bytes: &[u8], place: *mut ()) {
                        let numbers = bytes.as_chunks().0.iter().map(|it| <$number>::from_le_bytes(*it));
                        // SAFETY: the caller passes a place for such a vector.
                        unsafe { place.cast::<Vec<$number>>().write(numbers.collect()) }
                    }
                    let recipe = Recipe { width: size_of::<$number>(), write };
                    return (visitor_of::<Vec<$number>>() == Some(visitor)).then_some(recipe);
                }
            )*
            None
        }
    };
}
searches!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

/// The type of the visitor with which `T` reads itself. serde does not name it, so `T` is asked.
#[inline]
fn visitor_of<T: Deserialize<'static>>() -> Option<TypeId> {
    T::deserialize(Probe).err()?.0
}

/// A deserializer that fails at once, with the type of the visitor that it was given.
struct Probe;

#[derive(Debug)]
struct Probed(Option<TypeId>);

impl<'de> Deserializer<'de> for Probe {
    type Error = Probed;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Probed> {
        Err(Probed(Some(typeid::of::<V>())))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit seq map
        unit_struct newtype_struct tuple tuple_struct struct enum identifier ignored_any
    }
}

impl de::Error for Probed {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }
}

impl fmt::Display for Probed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the type was only probed")
    }
}

impl std::error::Error for Probed {}
