//! Exposing and registering memory that is only borrowed.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;
use caloris_fabric::Error;

use crate::memory::Borrowed;
use crate::{Buffer, Bulk, Exposed, Number, RemoteBulk};

impl Bulk {
    /// Lets peers pull from a borrowed slice while `scope` runs.
    pub fn with_exposed<N: Number, T>(
        &self,
        slice: &[N],
        scope: impl FnOnce(RemoteBulk) -> T,
    ) -> Result<T, Error> {
        self.with_exposed_slices(&[slice], scope)
    }

    /// Lets peers pull from a borrowed slice and push to it while `scope` runs.
    ///
    /// Fails as [`Damaged`](crate::ErrorKind::Damaged) if a push ended half-way.
    pub fn with_exposed_mut<N: Number, T>(
        &self,
        slice: &mut [N],
        scope: impl FnOnce(RemoteBulk) -> T,
    ) -> Result<T, Error> {
        self.with_exposed_slices_mut(&mut [slice], scope)
    }

    /// Like [`Bulk::with_exposed`], for slices of any plain type, or `IoSlice`s, as one range.
    pub fn with_exposed_slices<P: Pod, T>(
        &self,
        slices: &[impl Deref<Target = [P]>],
        scope: impl FnOnce(RemoteBulk) -> T,
    ) -> Result<T, Error> {
        // SAFETY: the slices stay borrowed until `exposed` is dropped, by return or by panic.
        let exposed =
            self.expose(unsafe { Borrowed::new(slices.iter().map(|it| bytes_of(it))) })?;
        Ok(scope(exposed.remote()))
    }

    /// Like [`Bulk::with_exposed_mut`], for slices of any plain type, or `IoSliceMut`s, as one range.
    pub fn with_exposed_slices_mut<P: Pod, T>(
        &self,
        slices: &mut [impl DerefMut<Target = [P]>],
        scope: impl FnOnce(RemoteBulk) -> T,
    ) -> Result<T, Error> {
        let pieces = slices.iter_mut().map(|it| bytemuck::cast_slice_mut::<P, u8>(it).into());
        // SAFETY: as above, and exclusively. Any bytes make valid values of a plain type.
        let exposed = self.expose_mut(unsafe { Borrowed::new(pieces) })?;
        let result = scope(exposed.remote());
        Ok(exposed.take_back().map(|_| result)?)
    }

    /// Exposes a copy of `slice` in a library buffer. It borrows nothing, so it can be held across `.await`.
    pub fn expose_copy<P: Pod>(&self, slice: &[P]) -> Result<Exposed<Buffer>, Error> {
        let mut copy = self.uncleared_buffer(size_of_val(slice))?;
        copy.copy_from_slice(bytemuck::cast_slice(slice));
        Ok(self.expose(copy)?)
    }

    /// Keeps `slice` registered while `scope` runs, so that exposing any borrowed part of it is a hit
    /// in the cache. Blocks to register it.
    pub fn with_registered<P: Pod, T>(
        &self,
        slice: &[P],
        scope: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        // SAFETY: it is borrowed until this returns.
        unsafe { self.0.cache.with_scope(bytes_of(slice), scope) }
    }

    /// Like [`Bulk::with_registered`], and lends the slice on to `scope`, which may write to it.
    pub fn with_registered_mut<P: Pod, T>(
        &self,
        slice: &mut [P],
        scope: impl FnOnce(&mut [P]) -> T,
    ) -> Result<T, Error> {
        // SAFETY: as above. Only its address is kept.
        unsafe { self.0.cache.with_scope(bytes_of(slice), || scope(slice)) }
    }
}

fn bytes_of<P: Pod>(slice: &[P]) -> NonNull<[u8]> {
    bytemuck::cast_slice::<P, u8>(slice).into()
}
