//! What a type's `Deserialize` reads, place by place.
//!
//! The [recorder](super::recorder) fills this graph in, and the [encoder](super::encoder) follows
//! it. It only grows, is read without a lock, and is bounded by the types in the program.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::iter::successors;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use super::Names;
use super::variants::Numbering;
use crate::wire::Shape;

/// Only an array is longer, and the rest of its elements share the last slot.
const MAX_TUPLE_SLOTS: usize = 256;

static ROOTS: Table<Root> = Table::new();
static LAYOUTS: Table<Layout> = Table::new();
static UNCHECKED: Slot = Slot { read: OnceLock::new(), kind: AtomicU8::new(0) };
static OPAQUE: Layout = Layout {
    kind: Kind::Unit,
    rust_name: "",
    names: &[],
    len: 0,
    fields_read: OnceLock::new(),
    numbering: Numbering::NONE,
    slots: Vec::new(),
};

/// The types of serde's data model, with those that are encoded alike taken as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Unit = 1,
    Bool,
    Char,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    Str,
    Option,
    /// Bytes are a sequence of `u8`.
    Seq,
    Map,
    /// A struct, a tuple or an array.
    Fields,
    Enum,
    /// Whatever comes, which needs an encoding that describes itself.
    Any,
}

/// A type that is encoded as a whole: an RPC's arguments or its reply.
#[derive(Default)]
pub(super) struct Root {
    pub slot: Slot,
    /// Set once the type has been traced.
    pub fingerprint: OnceLock<u32>,
    pub shape: OnceLock<crate::Result<Shape>>,
    /// Its fingerprint as the type of an evolving RPC, once peers can have its shape.
    pub published: OnceLock<u32>,
    /// Whether its `Deserialize` has panicked on the start of a real value.
    pub has_panicked: AtomicBool,
}

/// One place in a type. It is empty until `Deserialize` has been seen to get there.
#[derive(Default)]
pub(super) struct Slot {
    read: OnceLock<(Kind, &'static Layout)>,
    /// The kind again, or 0, so that checking a leaf is one comparison.
    kind: AtomicU8,
}

/// The inside of a type. All its uses share it, so a recursive type makes a cycle.
pub(super) struct Layout {
    kind: Kind,
    rust_name: &'static str,
    /// Those of the fields or variants, with their aliases among them.
    pub names: Names,
    /// The number of fields or variants, as declared. It counts aliases too.
    pub len: usize,
    pub fields_read: OnceLock<usize>,
    pub numbering: Numbering,
    slots: Vec<Slot>,
}

impl Kind {
    /// How serde writes a [`Number`](crate::Number) of that type.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of_number(number: TypeId) -> Option<Self> {
        macro_rules! search {
            ($($type:ident $kind:ident)*) => {
                $(if number == TypeId::of::<$type>() { Some(Self::$kind) } else)* { None }
            };
        }
        search! {
            u8 U8 u16 U16 u32 U32 u64 U64 u128 U128 usize U64 f32 F32
            i8 I8 i16 I16 i32 I32 i64 I64 i128 I128 isize I64 f64 F64
        }
    }
}

impl Root {
    #[inline]
    pub fn of<T>() -> &'static Self {
        ROOTS.get_if_first(typeid::of::<T>()).unwrap_or_else(Self::search::<T>)
    }

    #[cold]
    #[inline(never)]
    fn search<T>() -> &'static Self {
        ROOTS.get_or_insert(typeid::of::<T>(), |_| true, Self::default)
    }

    /// The innermost type in it that is known to read [`Kind::Any`], or `whole` if it does itself.
    pub fn reader_of_any(&self, whole: &'static str) -> Option<&'static str> {
        let (mut to_visit, mut seen) = (vec![(&self.slot, whole)], foldhash::HashSet::default());
        while let Some((slot, owner)) = to_visit.pop() {
            match slot.get() {
                Some((Kind::Any, _)) => return Some(owner),
                Some((_, layout)) if seen.insert(std::ptr::from_ref(layout)) => {
                    to_visit.extend(layout.slots.iter().map(|slot| (slot, layout.rust_name)));
                }
                _ => {}
            }
        }
        None
    }
}

impl Slot {
    #[inline(always)]
    pub fn get(&self) -> Option<(Kind, &'static Layout)> {
        self.read.get().copied()
    }

    #[inline(always)]
    pub fn is(&self, kind: Kind) -> bool {
        self.kind.load(Relaxed) == kind as u8
    }

    /// Whether it lies inside something opaque, and so is never filled.
    pub fn is_unchecked(&self) -> bool {
        std::ptr::eq(self, &UNCHECKED)
    }

    /// The first answer stays. Only a handwritten `Deserialize` can give another.
    pub fn fill(&self, kind: Kind, layout: &'static Layout) {
        if !self.is_unchecked() && self.read.set((kind, layout)).is_ok() {
            self.kind.store(kind as u8, Relaxed);
        }
    }
}

impl Layout {
    /// That of a leaf, and of anything whose inside is not known.
    #[inline(always)]
    pub fn opaque() -> &'static Self {
        &OPAQUE
    }

    #[inline]
    pub fn is_opaque(&self) -> bool {
        std::ptr::eq(self, &OPAQUE)
    }

    /// The layout that visitors of one type read. A visitor that erases types reads several.
    pub fn of(
        (visitor, rust_name): (TypeId, &'static str),
        (kind, names, len): (Kind, Names, usize),
        numbering: &dyn Fn() -> Numbering,
    ) -> &'static Self {
        // The length that a tuple asks for may come from the value, so it is not part of the key.
        let is_it = |layout: &Self| layout.kind == kind && layout.names == names;
        LAYOUTS.get_or_insert(visitor, is_it, || {
            let slots = if names.is_empty() { len.min(MAX_TUPLE_SLOTS) } else { len };
            let slots = (0..slots).map(|_| Slot::default()).collect();
            let (fields_read, numbering) = (OnceLock::new(), numbering());
            Self { kind, rust_name, names, len, fields_read, numbering, slots }
        })
    }

    /// That of an enum that has been recorded, if it has aliases.
    pub fn of_enum_with_aliases(name: &str, names: Names) -> Option<&'static Self> {
        let is_it = |it: &&Self| it.numbering.name == name && it.names == names;
        LAYOUTS.values().filter(|it| it.numbering.has_aliases()).find(is_it)
    }

    /// The slot of a field or an element. A map has its keys at 0 and its values at 1.
    #[inline(always)]
    pub fn element(&self, position: usize) -> &Slot {
        self.slots.get(position).unwrap_or_else(|| self.last_element())
    }

    #[cold]
    #[inline]
    fn last_element(&self) -> &Slot {
        self.slots.last().unwrap_or(&UNCHECKED)
    }

    #[inline(always)]
    pub fn variant(&self, number: u32) -> &Slot {
        self.slots.get(number as usize).unwrap_or(&UNCHECKED)
    }

    /// Whether it has fields, and they have no names.
    pub fn is_tuple(&self) -> bool {
        self.names.len() < self.len
    }

    /// Whether its fields are known to have one name each.
    pub fn has_no_aliases(&self) -> bool {
        self.fields_read.get() == Some(&self.names.len())
    }
}

/// A hash table by type that only grows, so that finding an entry takes no lock.
struct Table<T>([Link<T>; 256]);

type Link<T> = OnceLock<Box<Entry<T>>>;

struct Entry<T> {
    id: TypeId,
    value: T,
    next: Link<T>,
}

impl<T> Table<T> {
    const fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    #[inline]
    fn bucket(&self, id: TypeId) -> &Link<T> {
        &self.0[foldhash::fast::FixedState::default().hash_one(id) as usize % self.0.len()]
    }

    /// The entry for `id`, if it is the first in its bucket, as most are.
    #[inline]
    fn get_if_first(&self, id: TypeId) -> Option<&T> {
        self.bucket(id).get().filter(|entry| entry.id == id).map(|entry| &entry.value)
    }

    fn values(&self) -> impl Iterator<Item = &T> {
        let chains = self.0.iter().map(|first| successors(first.get(), |entry| entry.next.get()));
        chains.flatten().map(|entry| &entry.value)
    }

    fn get_or_insert(&self, id: TypeId, is_it: impl Fn(&T) -> bool, make: impl Fn() -> T) -> &T {
        let mut link = self.bucket(id);
        loop {
            let entry = link.get().map_or_else(|| Self::insert(link, id, &make), Box::as_ref);
            if entry.id == id && is_it(&entry.value) {
                return &entry.value;
            }
            link = &entry.next;
        }
    }

    /// Returns another thread's entry if that came first. `make` may run the user's code, so no
    /// thread waits for it.
    #[cold]
    fn insert<'a>(link: &'a Link<T>, id: TypeId, make: &dyn Fn() -> T) -> &'a Entry<T> {
        let entry = Box::new(Entry { id, value: make(), next: Link::new() });
        link.get_or_init(|| entry)
    }
}
