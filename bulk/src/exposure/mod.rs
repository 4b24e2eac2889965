//! The owner's side: exposing memory and taking it back.

mod borrowed;
mod copy;
mod error;
mod guard;

use std::fmt;
use std::ops::Deref;

use caloris_fabric::{Access, Error, ErrorKind, Exposure};

pub(crate) use self::copy::CopiedBytes;
pub use self::error::MemoryError;
pub(crate) use self::guard::{MemoryGuard, Registered};

use crate::descriptor::SNAPSHOT_LIMIT;
use crate::memory::{copy_of, is_raw};
use crate::{Bulk, Memory, MemoryMut, RemoteBulk};

/// Memory that peers may pull from. Dropping it revokes that.
///
/// It derefs to the memory, which its owner may go on reading.
#[must_use = "dropping it revokes the exposure"]
pub struct Exposed<M: Memory> {
    guard: MemoryGuard<M>,
    remote: RemoteBulk,
}

/// Memory that peers may pull from and push to. Dropping it revokes that.
#[must_use = "dropping it revokes the exposure"]
pub struct ExposedMut<M: MemoryMut> {
    guard: MemoryGuard<M>,
    remote: RemoteBulk,
}

impl Bulk {
    /// Lets peers pull from `memory`. Blocks only to register or copy it.
    pub fn expose<M: Memory>(&self, memory: M) -> Result<Exposed<M>, MemoryError<M>> {
        let guard = MemoryGuard::readable_or_copy(self, memory)?;
        Ok(Exposed { remote: self.describe(guard.exposure(), Access::Read), guard })
    }

    /// Lets peers pull from `memory` and push to it. Blocks only to register or copy it.
    pub fn expose_mut<M: MemoryMut>(&self, memory: M) -> Result<ExposedMut<M>, MemoryError<M>> {
        let guard = MemoryGuard::writable_or_copy(self, memory)?;
        Ok(ExposedMut { remote: self.describe(guard.exposure(), Access::ReadWrite), guard })
    }

    pub(crate) fn expose_registered<M: Memory>(
        &self,
        memory: M,
        registered: Registered,
    ) -> Result<Exposed<M>, MemoryError<M>> {
        let guard = MemoryGuard::readable(self, memory, registered)?;
        Ok(Exposed { remote: self.describe(guard.exposure(), Access::Read), guard })
    }

    pub(crate) fn expose_registered_mut<M: MemoryMut>(
        &self,
        memory: M,
        registered: Registered,
    ) -> Result<ExposedMut<M>, MemoryError<M>> {
        let guard = MemoryGuard::writable(self, memory, registered)?;
        Ok(ExposedMut { remote: self.describe(guard.exposure(), Access::ReadWrite), guard })
    }

    fn describe(&self, exposure: Option<&Exposure>, access: Access) -> RemoteBulk {
        let exposure = exposure.expect("the memory was just exposed");
        RemoteBulk::new(self.0.domain.id(), self.0.address.clone(), exposure, access)
    }
}

impl<M: Memory> Exposed<M> {
    /// The descriptor to send to peers.
    ///
    /// Up to 4 KiB travel inside it, so that pulling them costs no round trip. Such a pull
    /// delivers that copy even after the memory has been taken back.
    pub fn remote(&self) -> RemoteBulk {
        match self.remote.len() {
            ..=SNAPSHOT_LIMIT if !is_raw(&**self) => {
                self.remote.clone().carrying(copy_of(&**self).into())
            }
            _ => self.remote.clone().with_hint(self.guard.exposure()),
        }
    }

    /// Revokes the exposure and returns the memory, still registered. Never waits for a peer.
    pub fn take_back(self) -> M {
        self.guard.take_back().ok().expect("a device holds only writable memory").0
    }
}

impl<M: Memory> Deref for Exposed<M> {
    type Target = M;

    fn deref(&self) -> &M {
        // SAFETY: an `Exposed` is made only of a guard for reading.
        unsafe { self.guard.memory() }
    }
}

impl<M: MemoryMut> ExposedMut<M> {
    /// The descriptor to send to peers.
    pub fn remote(&self) -> RemoteBulk {
        self.remote.clone().with_hint(self.guard.exposure())
    }

    /// Revokes the exposure and returns the memory, still registered. Never waits for a peer.
    ///
    /// Fails as [`ErrorKind::Damaged`] if a push ended half-way, and as [`ErrorKind::Busy`] if a
    /// network card is still writing one. The error holds the memory.
    pub fn take_back(self) -> Result<M, MemoryError<M>> {
        match self.guard.take_back() {
            Ok((memory, None)) => Ok(memory),
            Ok((memory, Some(damage))) => Err(MemoryError::new(damage, memory)),
            Err(guard) => {
                let message = "a device is still writing an unfinished push to the memory; \
                               try `into_memory` again, or await `released`";
                Err(MemoryError::with_guard(Error::new(ErrorKind::Busy, message), guard))
            }
        }
    }
}

impl<M: Memory> fmt::Debug for Exposed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposed").field(&self.remote).finish()
    }
}

impl<M: MemoryMut> fmt::Debug for ExposedMut<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedMut").field(&self.remote).finish()
    }
}
