//! Compares what `Serialize` writes with what `Deserialize` reads.
//!
//! The encoding has no names, so where the two differ, a value can arrive as another. A variant
//! that has merely moved gets its new number here. Any other difference may be harmless, as a field
//! with two names is, so it is only noted, and a [round trip](super::round_trip) decides.

use std::fmt::Arguments;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use serde::de::DeserializeOwned;

use super::failure::Failure;
use super::layout::{Kind, Layout, Root, Slot};
use super::output::Output;
use super::{NEEDS_DESCRIPTION, fingerprint_of, record};

/// One value's encoding, while it is being written.
pub(super) struct Checker {
    pub output: Output,
    pub findings: Findings,
    /// Whether a difference is a failure, which on its way out learns where it happened.
    pub is_strict: bool,
    /// It has written a map or a sequence element by element, which may have come in any order.
    pub has_collection: bool,
    pub root: &'static Root,
    /// Has `Deserialize` run until a condition holds. It is absent once that has failed.
    learn: Option<Learn>,
}

type Learn = fn(&Output, &dyn Fn() -> bool) -> Result<(), Failure>;

/// What a value's bytes do not show of the way in which it was written.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Findings {
    pub has_differences: bool,
    /// How far its variants were moved, in all.
    pub shift: usize,
    pub omitted_fields: usize,
    pub misplaced_fields: usize,
}

impl Checker {
    #[inline(always)]
    pub fn new<T: DeserializeOwned>(limit: usize) -> Self {
        Self {
            output: Output::new(limit),
            findings: Findings::default(),
            is_strict: false,
            has_collection: false,
            root: Root::of::<T>(),
            learn: Some(learn::<T>),
        }
    }

    /// Checks that `slot` is read as a `kind`, and returns its inside. Call it before writing.
    #[inline(always)]
    pub fn check(&mut self, slot: &Slot, kind: Kind) -> Result<&'static Layout, Failure> {
        match slot.get() {
            Some((read, layout)) if read == kind => Ok(layout),
            _ => self.check_slowly(slot, kind),
        }
    }

    #[inline(always)]
    pub fn check_leaf(&mut self, slot: &Slot, kind: Kind) -> Result<(), Failure> {
        if slot.is(kind) { Ok(()) } else { self.check_slowly(slot, kind).map(drop) }
    }

    #[cold]
    #[inline(never)]
    fn check_slowly(&mut self, slot: &Slot, kind: Kind) -> Result<&'static Layout, Failure> {
        self.learn_until(&|| slot.is_unchecked() || slot.get().is_some())?;
        match slot.get() {
            Some((read, layout)) if read == kind => return Ok(layout),
            Some((Kind::Any, _)) => self.differ(format_args!("it {NEEDS_DESCRIPTION}"))?,
            Some((read, _)) => self.differ(format_args!(
                "`Serialize` writes {kind:?} where `Deserialize` reads {read:?}"
            ))?,
            // `Deserialize` refuses what came before, so the receiver's will have its say.
            None => {}
        }
        Ok(Layout::opaque())
    }

    /// The number to write for a variant that is not at its `index` among the names.
    #[cold]
    #[inline(never)]
    pub fn number_variant(
        &mut self,
        layout: &Layout,
        name: &str,
        index: u32,
        variant: &'static str,
    ) -> Result<u32, Failure> {
        layout.numbering.note_written(layout.names, variant);
        match layout.numbering.number(layout.names, index, variant) {
            _ if layout.is_opaque() => {}
            Some(number) if number == index => {}
            Some(number) if name == layout.numbering.name => {
                self.findings.shift += number.abs_diff(index) as usize;
                return Ok(number);
            }
            // It may be another enum altogether, if `Deserialize` chooses by an earlier field.
            Some(number) => self.differ(format_args!(
                "`Serialize` numbers it {index} and `Deserialize` {number}; give the enum one \
                 name for both, with `#[serde(rename = \"{}\")]`",
                layout.numbering.name
            ))?,
            None => self.differ(format_args!("`Deserialize` does not know it"))?,
        }
        Ok(index)
    }

    /// Checks a field whose name is not the `next` of the names, and returns the new `next`.
    #[cold]
    #[inline(never)]
    pub fn find_field(
        &mut self,
        layout: &Layout,
        next: usize,
        name: &str,
    ) -> Result<usize, Failure> {
        match layout.names.iter().position(|known| *known == name) {
            None if layout.is_opaque() || layout.is_tuple() => Ok(next),
            // If it has another name for reading, that is the next one.
            None => self.differ(format_args!("`Deserialize` does not read it")).map(|()| next + 1),
            Some(found) if found < next => {
                self.findings.misplaced_fields += 1;
                self.differ(format_args!("`Deserialize` reads it earlier")).map(|()| next)
            }
            Some(found) if layout.has_no_aliases() => {
                self.findings.misplaced_fields += 1;
                let passed = layout.names[next];
                self.differ(format_args!("`Deserialize` reads `{passed}` in its place"))?;
                Ok(found + 1)
            }
            Some(found) => Ok(found + 1),
        }
    }

    /// Notes a field that `skip_serializing_if` has left out.
    #[cold]
    pub fn skip_field(&mut self, layout: &Layout, name: &str) -> Result<(), Failure> {
        if !layout.is_opaque() && !layout.is_tuple() && !layout.names.contains(&name) {
            return Ok(());
        }
        self.findings.omitted_fields += 1;
        self.differ(format_args!(
            "`skip_serializing_if` leaves it out, which the encoding cannot show"
        ))
    }

    /// Checks a number of fields that is not known to be the number read.
    #[cold]
    #[inline(never)]
    pub fn count_fields(&mut self, layout: &Layout, written: usize) -> Result<(), Failure> {
        // Only aliases, or a handwritten visitor, make a type read fewer than it declares.
        self.learn_until(&|| {
            layout.is_opaque() || written >= layout.len || layout.fields_read.get().is_some()
        })?;
        let read = layout.fields_read.get().map_or(layout.len, |read| *read);
        if layout.is_opaque() || written == read {
            return Ok(());
        }
        self.findings.omitted_fields += read.saturating_sub(written);
        let names =
            if layout.has_no_aliases() { layout.names.get(written..) } else { Some(layout.names) };
        let names: String = names.into_iter().flatten().map(|name| format!(" `{name}`")).collect();
        let see = if names.is_empty() { "" } else { "; see" };
        self.differ(format_args!(
            "`Deserialize` reads {read} fields, and `Serialize` writes {written}{see}{names}"
        ))
    }

    /// Notes a sequence or a map that has not the length that it claimed.
    #[cold]
    #[inline(never)]
    pub fn miscount(&mut self, claimed: usize, written: usize) -> Result<(), Failure> {
        self.differ(format_args!("`Serialize` claims {claimed} elements, and writes {written}"))
    }

    fn differ(&mut self, how: Arguments<'_>) -> Result<(), Failure> {
        self.findings.has_differences = true;
        if self.is_strict { Err(Failure::mismatch(how)) } else { Ok(()) }
    }

    fn learn_until(&mut self, is_known: &dyn Fn() -> bool) -> Result<(), Failure> {
        if let Some(learn) = self.learn.filter(|_| !is_known()) {
            learn(&self.output, is_known)?;
            // More bytes would fail at the same place.
            self.learn = self.learn.filter(|_| is_known());
        }
        Ok(())
    }
}

/// Tracing finds the whole layout of most types. Where a type refuses made-up values, its
/// `Deserialize` gets the real bytes written so far, and at their end asks for what comes next.
fn learn<T: DeserializeOwned>(
    written: &Output,
    is_known: &dyn Fn() -> bool,
) -> Result<(), Failure> {
    let root = Root::of::<T>();
    fingerprint_of::<T>();
    if !is_known() && !root.has_panicked.load(Relaxed) {
        let bytes = written.to_bytes()?;
        if catch_unwind(AssertUnwindSafe(|| drop(record::<T>(&bytes)))).is_err() {
            root.has_panicked.store(true, Relaxed);
        }
    }
    Ok(())
}
