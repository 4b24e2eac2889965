//! Buffers that are registered once, through which a device moves memory that is not registered.
//!
//! They are made as they are needed, and their keys stay open for as long as the device does. So a
//! read that comes too late gets other bytes, but breaks no connection.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Arena, Device, Region};

const MAX_BUFFERS: usize = 128;
/// Beyond so many for one link and direction, a transfer gets one only if it cannot do without.
const QUOTA: usize = 8;

pub(crate) struct StagingPool {
    device: Arc<dyn Device>,
    state: Mutex<State>,
}

struct State {
    free: Vec<Registered>,
    /// How many more may be made. None are, once the device has refused one.
    allowance: usize,
    /// Those that have been made, and the allowance.
    capacity: usize,
}

/// The region goes before its memory.
struct Registered {
    region: Region,
    memory: Arc<Arena>,
}

/// [`StagingBuffer::LEN`] initialised bytes. Its holder has their only use in this process.
pub(crate) struct StagingBuffer {
    /// Absent only while it is dropped.
    buffer: Option<Registered>,
    pool: Arc<StagingPool>,
    _quota: Arc<()>,
}

/// Counts the buffers that one link holds.
#[derive(Default)]
pub(crate) struct StagingQuota(Arc<()>);

impl StagingPool {
    pub(super) fn new(device: Arc<dyn Device>) -> Arc<Self> {
        let state =
            Mutex::new(State { free: Vec::new(), allowance: MAX_BUFFERS, capacity: MAX_BUFFERS });
        Arc::new(Self { device, state })
    }

    /// A buffer for a transfer. The last quarter are kept for one that `needs_it` to go on by itself,
    /// since stopped peers may hold the others. It may block to register it.
    pub fn take(self: &Arc<Self>, quota: &StagingQuota, needs_it: bool) -> Option<StagingBuffer> {
        let mut state = self.state.lock();
        let is_scarce = state.free.len() + state.allowance <= state.capacity / 4;
        if !needs_it && (is_scarce || Arc::strong_count(&quota.0) > QUOTA) {
            return None;
        }
        let mut buffer = state.free.pop();
        if buffer.is_none() {
            state.allowance = state.allowance.checked_sub(1)?;
            drop(state);
            buffer = self.register();
        }
        buffer.is_some().then(|| StagingBuffer {
            buffer,
            pool: Arc::clone(self),
            _quota: Arc::clone(&quota.0),
        })
    }

    #[cold]
    fn register(&self) -> Option<Registered> {
        let made = Arena::unforked(StagingBuffer::LEN).ok().map(Arc::new).and_then(|memory| {
            let region =
                Arc::clone(&self.device).register(memory.bytes(), Some(&memory)).ok()??;
            region.remote.is_some().then_some(Registered { region, memory })
        });
        if made.is_none() {
            tracing::info!(
                "no further staging buffer can be registered, so transfers may be slower"
            );
            let state = &mut *self.state.lock();
            state.capacity -= 1 + std::mem::take(&mut state.allowance);
        }
        made
    }
}

impl StagingBuffer {
    pub const LEN: usize = 512 << 10;

    fn inner(&self) -> &Registered {
        self.buffer.as_ref().expect("it is not being dropped")
    }

    pub fn region(&self) -> &Region {
        &self.inner().region
    }

    /// For a device, which may write to them until this is next borrowed.
    pub fn raw(&mut self) -> NonNull<[u8]> {
        self.inner().memory.bytes()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the arena is this buffer's alone, and it is borrowed.
        unsafe { self.inner().memory.bytes().as_ref() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and exclusively.
        unsafe { self.raw().as_mut() }
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        self.pool.state.lock().free.extend(self.buffer.take());
    }
}
