//! `hg_op_id_t`: a transfer, from its start to its callback.
//!
//! Its waker or its entry in the queue keeps it alive until then. An entry may be stale, and then
//! triggering it does nothing.

use std::pin::Pin;
use std::ptr::null_mut;
use std::sync::Arc;
use std::task::{self, Poll};

use caloris::{MemoryError, PendingTransfer, RawMemory};
use futures_util::task::{ArcWake, waker_ref};
use parking_lot::Mutex;

use super::{Bulk, Place};
use crate::abi::{Callback, Direction, Opaque, Subject};
use crate::class::Context;
use crate::code::{Code, Result};
use crate::queue::{Completion, discard};

type Memory = Vec<RawMemory>;

/// Where a transfer starts in one of its handles.
pub struct Position<'a> {
    pub bulk: &'a Arc<Bulk>,
    pub offset: u64,
}

pub struct Transfer {
    context: Arc<Context>,
    callback: Callback,
    direction: Direction,
    origin: Arc<Bulk>,
    local: Arc<Bulk>,
    len: u64,
    phase: Mutex<Phase>,
}

#[allow(clippy::large_enum_variant, reason = "it lies in the transfer's one allocation")]
enum Phase {
    /// Before the start, and from the callback on.
    Idle,
    Running(PendingTransfer<Memory>),
    /// It has failed, but a network card may still write to the memory.
    Releasing(Code, Pin<Box<dyn Future<Output = Memory> + Send>>),
    Ended(Code),
}

impl Position<'_> {
    fn check(&self, name: &str, len: u64, is_written: bool) -> Result {
        let Bulk { access, len: size, .. } = **self.bulk;
        if self.offset.checked_add(len).is_none_or(|end| end > size) {
            let why =
                format_args!("{len} bytes at {} are past the {size} of the {name}", self.offset);
            return Err(Code::INVALID_ARG.because(why));
        }
        match is_written {
            true if !access.can_write() => Err("written"),
            false if !access.can_read() => Err("read"),
            _ => Ok(()),
        }
        .map_err(|verb| Code::PERMISSION.because(format_args!("the {name} may not be {verb}")))
    }
}

/// Both have the same length.
fn copy(from: Memory, to: Memory) {
    let (mut targets, mut target) = (to.iter().map(RawMemory::as_ptr), (null_mut::<u8>(), 0));
    for source in from.iter().map(RawMemory::as_ptr) {
        let (mut next, mut left) = (source.cast::<u8>().as_ptr(), source.len());
        while left > 0 {
            while target.1 == 0 {
                let bytes = targets.next().expect("they have the same length");
                target = (bytes.cast().as_ptr(), bytes.len());
            }
            let len = left.min(target.1);
            // SAFETY: so many are left of both pieces, and this is a transfer between them.
            unsafe { target.0.copy_from(next, len) };
            (next, left) = (next.wrapping_add(len), left - len);
            target = (target.0.wrapping_add(len), target.1 - len);
        }
    }
}

impl Phase {
    fn failed(code: Code, failure: MemoryError<Memory>) -> Self {
        Self::Releasing(code, Box::pin(failure.released()))
    }
}

impl Transfer {
    /// `publish` gets the transfer before its callback can run.
    pub fn start(
        context: &Arc<Context>,
        callback: Callback,
        direction: Direction,
        (origin, local): (Position<'_>, Position<'_>),
        len: u64,
        publish: impl FnOnce(*const Self),
    ) -> Result {
        origin.check("origin handle", len, direction == Direction::Push)?;
        local.check("local handle", len, direction == Direction::Pull)?;
        let memory = local.bulk.local()?.parts(local.offset..local.offset + len).collect();
        [origin.bulk, local.bulk].iter().for_each(|bulk| bulk.add_user());
        let transfer = Arc::new(Self {
            context: Arc::clone(context),
            callback,
            direction,
            origin: Arc::clone(origin.bulk),
            local: Arc::clone(local.bulk),
            len,
            phase: Mutex::new(Phase::Idle),
        });
        let phase = &mut *transfer.phase.lock();
        publish(Arc::as_ptr(&transfer));
        *phase = transfer.begin(memory, origin.offset);
        if transfer.advance(phase) {
            ArcWake::wake_by_ref(&transfer);
        }
        Ok(())
    }

    fn begin(&self, memory: Memory, offset: u64) -> Phase {
        let (engine, is_push) = (&self.context.class.engine, self.direction == Direction::Push);
        let descriptor = match &self.origin.place {
            Place::Local(origin) => {
                let origin = origin.parts(offset..offset + self.len).collect();
                if is_push {
                    copy(memory, origin)
                } else {
                    copy(origin, memory)
                }
                return Phase::Ended(Code::SUCCESS);
            }
            Place::Remote(remote) if is_push => remote.for_push(),
            Place::Remote(remote) => &remote.descriptor(),
        };
        let prepared =
            if is_push { engine.push(descriptor, memory) } else { engine.pull(descriptor, memory) };
        Phase::Running(prepared.remote_offset(offset).len(self.len as usize).start_on_this_thread())
    }

    pub fn cancel(self: &Arc<Self>) {
        let phase = &mut *self.phase.lock();
        *phase = match std::mem::replace(phase, Phase::Idle) {
            Phase::Running(pending) if !pending.has_ended() => {
                ArcWake::wake_by_ref(self);
                Phase::failed(Code::CANCELED, pending.cancel())
            }
            other => other,
        };
    }

    /// Looks whether it has ended. If not, it is queued when that may have changed.
    fn advance(self: &Arc<Self>, phase: &mut Phase) -> bool {
        let waker = waker_ref(self);
        let cx = &mut task::Context::from_waker(&waker);
        loop {
            let next = match phase {
                Phase::Running(pending) => Pin::new(pending).poll(cx).map(|result| match result {
                    Ok(_) => Phase::Ended(Code::SUCCESS),
                    Err(failure) => Phase::failed(failure.error().clone().into(), failure),
                }),
                Phase::Releasing(code, memory) => {
                    memory.as_mut().poll(cx).map(|_| Phase::Ended(*code))
                }
                Phase::Ended(_) => return true,
                Phase::Idle => return false,
            };
            let Poll::Ready(next) = next else { return false };
            *phase = next;
        }
    }

    #[inline(never)]
    fn take_end(self: &Arc<Self>) -> Option<Code> {
        let phase = &mut *self.phase.lock();
        self.advance(phase);
        let Phase::Ended(code) = *phase else { return None };
        *phase = Phase::Idle;
        Some(code)
    }
}

impl Completion for Transfer {
    fn trigger(self: Arc<Self>) -> bool {
        let end = self.take_end();
        if let Some(code) = end {
            // The callback may free the memory.
            [&self.origin, &self.local].iter().for_each(|bulk| bulk.remove_user());
            let [handle, local] = [&self.origin, &self.local].map(|it| Opaque::of(Arc::as_ptr(it)));
            self.callback
                .run(Subject { handle, local, direction: self.direction, len: self.len }, code);
        }
        discard(self);
        end.is_some()
    }
}

impl ArcWake for Transfer {
    fn wake_by_ref(transfer: &Arc<Self>) {
        transfer.context.push(Arc::clone(transfer) as _);
    }
}
