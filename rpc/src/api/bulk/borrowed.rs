//! Exposing and registering memory that is only borrowed.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::{Buffer, Engine, Error, Exposed, Number, RemoteBulk, Result};

impl Engine {
    /// Lets peers pull from a borrowed slice while `scope` runs.
    pub fn with_exposed<N: Number, T>(
        &self,
        slice: &[N],
        scope: impl FnOnce(RemoteBulk) -> Result<T>,
    ) -> Result<T> {
        self.with_exposed_slices(&[slice], scope)
    }

    /// Lets peers pull from a borrowed slice and push to it while `scope` runs.
    ///
    /// Fails as [`Damaged`](crate::ErrorKind::Damaged) if a push ended half-way.
    pub fn with_exposed_mut<N: Number, T>(
        &self,
        slice: &mut [N],
        scope: impl FnOnce(RemoteBulk) -> Result<T>,
    ) -> Result<T> {
        self.with_exposed_slices_mut(&mut [slice], scope)
    }

    /// Like [`Engine::with_exposed`], for slices of any plain type, or `IoSlice`s, as one range.
    pub fn with_exposed_slices<P: Pod, T>(
        &self,
        slices: &[impl Deref<Target = [P]>],
        scope: impl FnOnce(RemoteBulk) -> Result<T>,
    ) -> Result<T> {
        self.node().bulk.with_exposed_slices(slices, scope)?
    }

    /// Like [`Engine::with_exposed_mut`], for slices of any plain type, or `IoSliceMut`s, as one range.
    pub fn with_exposed_slices_mut<P: Pod, T>(
        &self,
        slices: &mut [impl DerefMut<Target = [P]>],
        scope: impl FnOnce(RemoteBulk) -> Result<T>,
    ) -> Result<T> {
        let mut cause = None;
        let noting = |remote| scope(remote).inspect_err(|error| cause = Some(error.clone()));
        self.node().bulk.with_exposed_slices_mut(slices, noting).map_err(|error| {
            // Whoever pushed has run, whatever the scope's error says.
            let has_run = error.kind() == caloris_bulk::ErrorKind::Damaged;
            cause.into_iter().fold(Error::from(error).ran(has_run), Error::during)
        })?
    }

    /// Exposes a copy of `slice` in a library buffer. It borrows nothing, so it can be held across `.await`.
    pub fn expose_copy<P: Pod>(&self, slice: &[P]) -> Result<Exposed<Buffer>> {
        Ok(self.node().bulk.expose_copy(slice)?)
    }

    /// Keeps `slice` registered while `scope` runs, so that exposing any borrowed part of it is a hit
    /// in the cache. Blocks to register it.
    pub fn with_registered<P: Pod, T>(
        &self,
        slice: &[P],
        scope: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.node().bulk.with_registered(slice, scope)?
    }

    /// Like [`Engine::with_registered`], and lends the slice on to `scope`, which may write to it.
    pub fn with_registered_mut<P: Pod, T>(
        &self,
        slice: &mut [P],
        scope: impl FnOnce(&mut [P]) -> Result<T>,
    ) -> Result<T> {
        self.node().bulk.with_registered_mut(slice, scope)?
    }
}
