//! The segments of a handle that was created here, and their exposure.

use std::ops::Range;
use std::ptr::NonNull;

use caloris::{Engine, ErrorKind, Exposed, ExposedMut, RawMemory, RemoteBulk};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::code::{Code, Result};

/// What `malloc` would give, and a cache line to itself.
const ALIGNMENT: usize = 64;

pub struct Local {
    engine: Engine,
    /// Never empty.
    segments: SmallVec<[Segment; 1]>,
    /// Made when a descriptor is first needed, so that no peer can reach a handle that is never sent.
    exposure: Mutex<Option<Exposure>>,
}

struct Segment {
    /// Its place in the handle's range.
    range: Range<u64>,
    memory: RawMemory,
}

enum Exposure {
    ReadOnly(Exposed<Vec<RawMemory>>),
    Writable(ExposedMut<Vec<RawMemory>>),
}

fn too_long() -> Code {
    Code::INVALID_ARG.because("the segments are longer than any memory")
}

impl Local {
    /// # Safety
    /// Each segment must keep the promises of [`RawMemory::new`] while the handle has users.
    pub unsafe fn of_user(engine: &Engine, pointers: &[*mut u8], lens: &[u64]) -> Result<Self> {
        let segment = |(&pointer, &len): (&*mut u8, &u64)| {
            let start = NonNull::new(pointer).or((len == 0).then(NonNull::dangling));
            let start = start.ok_or_else(|| Code::INVALID_ARG.because("a segment is null"))?;
            // SAFETY: promised by the caller.
            Ok(unsafe { RawMemory::new(NonNull::slice_from_raw_parts(start, len as usize), ()) })
        };
        Self::new(engine, pointers.iter().zip(lens).map(segment))
    }

    /// Zeroed segments, in one library buffer.
    pub fn allocate(engine: &Engine, lens: &[u64]) -> Result<Self> {
        let padded = |len: u64| (len as usize).checked_next_multiple_of(ALIGNMENT);
        let total = lens.iter().try_fold(0, |sum: usize, len| sum.checked_add(padded(*len)?));
        let buffer = engine.buffer(total.ok_or_else(too_long)?);
        let mut buffer = buffer.map_err(|why| Code::NOMEM.because(why))?;
        // SAFETY: the buffer owns the bytes, and does not move them. The rest is up to the program,
        // as for its own memory.
        let (whole, mut end) =
            (unsafe { RawMemory::new(NonNull::from(&mut buffer[..]), buffer) }, 0);
        let segment = |&len: &u64| {
            let start = usize::next_multiple_of(end, ALIGNMENT);
            end = start + len as usize;
            Ok(whole.slice(start..end))
        };
        Self::new(engine, lens.iter().map(segment))
    }

    fn new(engine: &Engine, parts: impl Iterator<Item = Result<RawMemory>>) -> Result<Self> {
        let (mut segments, mut start) = (SmallVec::with_capacity(parts.size_hint().0), 0u64);
        for memory in parts {
            let memory = memory?;
            let end = start.checked_add(memory.as_ptr().len() as u64);
            let end = end.filter(|end| *end <= isize::MAX as u64).ok_or_else(too_long)?;
            segments.push(Segment { range: std::mem::replace(&mut start, end)..end, memory });
        }
        Ok(Self { engine: engine.clone(), segments, exposure: Mutex::new(None) })
    }

    pub(super) fn len(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.range.end)
    }

    pub(super) fn segment_count(&self) -> u32 {
        self.segments.len() as u32
    }

    /// The segments that `range` touches, cut to it.
    pub fn parts(&self, range: Range<u64>) -> impl Iterator<Item = RawMemory> {
        let Range { start, end } = range;
        let first = self.segments.partition_point(|it| start > 0 && it.range.end <= start);
        let touched = self.segments[first..].iter().take_while(move |it| it.range.start < end);
        touched.map(move |Segment { range, memory }| {
            let within = |at: u64| (at.clamp(range.start, range.end) - range.start) as usize;
            memory.slice(within(start)..within(end))
        })
    }

    /// What it holds now.
    pub(super) fn copy(&self) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.len() as usize);
        for Segment { memory, .. } in &self.segments {
            // SAFETY: this counts as a transfer that reads it.
            copy.extend_from_slice(unsafe { memory.as_ptr().as_ref() });
        }
        copy
    }

    pub(super) fn descriptor(&self, is_writable: bool) -> Result<RemoteBulk> {
        let mut exposure = self.exposure.lock();
        if exposure.is_none() {
            let memory = self.parts(0..self.len()).collect();
            let exposed = match is_writable {
                true => self.engine.expose_mut(memory).map(Exposure::Writable),
                false => self.engine.expose(memory).map(Exposure::ReadOnly),
            };
            *exposure = Some(exposed.map_err(|failed| failed.into_error())?);
        }
        Ok(match exposure.as_ref().expect("it was just made") {
            Exposure::ReadOnly(exposed) => exposed.remote(),
            Exposure::Writable(exposed) => exposed.remote(),
        })
    }

    /// Once it returns, nothing writes to the memory for a peer.
    pub(super) fn revoke(&self) {
        let exposure = self.exposure.lock().take();
        if let Some(Exposure::Writable(exposed)) = exposure
            && let Err(held) = exposed.take_back()
            && held.error().kind() == ErrorKind::Busy
        {
            // Only a network card holds raw memory, and it needs no peer's help to finish.
            let _ = self.engine.block_on(held.released());
        }
    }
}
