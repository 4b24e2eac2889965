//! Verified transfers of each kind of memory.

use std::ops::DerefMut;
use std::ptr::NonNull;

use caloris::{Buffer, Engine, Error, MemoryMut, Peer, RawMemory, RemoteBulk, Result};

use super::service::{PULL, PUSH, fill, holds};

/// What the server does with this side's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Pull,
    Push,
}

/// One transfer, whose bytes follow from a seed.
type Round<'a> = &'a mut dyn FnMut(u8) -> Result<()>;
/// Runs a round as often as it likes, and returns the seconds that one takes.
pub type Timer = fn(Round<'_>) -> Result<f64>;

pub struct Trial<'a> {
    pub server: &'a Peer,
    pub way: Way,
    pub len: usize,
    pub time: Timer,
}

type Kind = fn(&Trial<'_>) -> Result<f64>;

pub const KINDS: [(&str, Kind); 7] = [
    ("library buffer", |it| it.owned(it.engine().buffer(it.len)?)),
    ("adopted buffer", |it| it.owned(Buffer::from(vec![0; it.len]))),
    ("vector", |it| it.owned(vec![0u8; it.len])),
    ("borrowed", |it| it.borrowed(&mut vec![0; it.len], it.len)),
    ("borrowed, registered", |it| {
        it.engine().with_registered_mut(&mut vec![0; it.len], |memory| it.borrowed(memory, it.len))
    }),
    ("borrowed, in pieces", |it| it.borrowed(&mut vec![0; it.len], 1 << 10)),
    ("raw", |it| it.raw()),
];

impl Trial<'_> {
    fn engine(&self) -> &Engine {
        self.server.engine()
    }

    fn call(&self, remote: RemoteBulk, seed: u8) -> Result<()> {
        match self.way {
            Way::Pull => verdict(self.server.call(PULL, &(remote, seed)).wait()?),
            Way::Push => self.server.call(PUSH, &(remote, seed)).wait(),
        }
    }

    fn before(&self, memory: &mut [u8], seed: u8) {
        if self.way == Way::Pull {
            fill(memory, seed);
        }
    }

    fn after(&self, memory: &[u8], seed: u8) -> Result<()> {
        verdict(self.way == Way::Pull || holds(memory, seed))
    }

    fn lend<M: MemoryMut>(&self, memory: M, seed: u8) -> Result<M> {
        if self.way == Way::Pull {
            let exposed = self.engine().expose(memory)?;
            return self.call(exposed.remote(), seed).map(|()| exposed.take_back());
        }
        let exposed = self.engine().expose_mut(memory)?;
        self.call(exposed.remote(), seed)?;
        Ok(exposed.take_back()?)
    }

    fn owned(&self, memory: impl MemoryMut + DerefMut<Target = [u8]>) -> Result<f64> {
        let mut kept = Some(memory);
        (self.time)(&mut |seed| {
            let mut memory = kept.take().expect("no round follows one that has failed");
            self.before(&mut memory, seed);
            self.after(kept.insert(self.lend(memory, seed)?), seed)
        })
    }

    fn borrowed(&self, memory: &mut [u8], piece: usize) -> Result<f64> {
        (self.time)(&mut |seed| {
            self.before(memory, seed);
            let mut pieces: Vec<_> = memory.chunks_mut(piece).collect();
            let call = |remote| self.call(remote, seed);
            match self.way {
                Way::Pull => self.engine().with_exposed_slices(&pieces, call)?,
                Way::Push => self.engine().with_exposed_slices_mut(&mut pieces, call)?,
            }
            self.after(memory, seed)
        })
    }

    fn raw(&self) -> Result<f64> {
        let mut owner = vec![0u8; self.len];
        let mut bytes = NonNull::from(&mut owner[..]);
        // SAFETY: `raw` keeps the vector, and the bytes are touched only while it is not exposed.
        let raw = unsafe { RawMemory::new(bytes, owner) };
        (self.time)(&mut |seed| {
            // SAFETY: as above.
            self.before(unsafe { bytes.as_mut() }, seed);
            self.lend(raw.clone(), seed)?;
            // SAFETY: as above.
            self.after(unsafe { bytes.as_ref() }, seed)
        })
    }
}

pub fn verdict(is_right: bool) -> Result<()> {
    is_right.then_some(()).ok_or_else(|| Error::handler("THE BYTES THAT ARRIVED ARE WRONG"))
}
