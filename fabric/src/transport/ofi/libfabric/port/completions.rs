//! Taking completions, and asking whether the driver may sleep.

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull, null_mut};

use super::super::abi::*;
use super::super::objects::{Code, EndpointObjects};
use super::{BUFFER_BYTES, Buffer, Context, Landing, Operation, Port};

pub enum Completion<'a, T> {
    Received(&'a [u8]),
    Sent(T, Result<(), Code>),
    Peeked(T, Result<&'a [u8], Code>),
    Read(T, Result<(), Code>, Landing),
}

impl<T> Port<T> {
    /// Drives the provider once, and returns how many operations completed.
    pub fn poll(&mut self, mut complete: impl FnMut(Completion<'_, T>)) -> usize {
        // Last time's buffers go back now, so that doing it delayed no answer.
        let _ = self.post_receives();
        let has_quiet_queue = !self.objects.quiet_cq.is_null();
        let quiet =
            if has_quiet_queue { self.read_queue(|all| all.quiet_cq, &mut complete) } else { 0 };
        let is_due =
            std::mem::take(&mut self.has_refused_sleep) || self.operations.len() > self.receives;
        if has_quiet_queue && !is_due {
            return quiet;
        }
        quiet + self.read_queue(|all| all.cq, &mut complete)
    }

    fn read_queue(
        &mut self,
        queue: fn(&EndpointObjects) -> *mut fid_cq,
        complete: &mut impl FnMut(Completion<'_, T>),
    ) -> usize {
        let mut entries = [const { MaybeUninit::<fi_cq_data_entry>::uninit() }; 16];
        // SAFETY: the queue is open, has this format, and fills in as many entries as it says.
        unsafe {
            match self.call(|all| {
                ((*(*queue(all)).ops).read)(queue(all), entries.as_mut_ptr().cast(), entries.len())
            }) {
                count @ 1.. => {
                    for entry in
                        entries[..count as usize].iter().map(|entry| entry.assume_init_ref())
                    {
                        self.finish(entry, Ok(entry.len), complete);
                    }
                    count as usize
                }
                status if status == -FI_EAVAIL => {
                    // It is zeroed since two fields are inputs, and doubled in case it has grown.
                    let mut failed: [fi_cq_err_entry; 2] = std::mem::zeroed();
                    self.call(|all| {
                        ((*(*queue(all)).ops).readerr)(queue(all), failed.as_mut_ptr(), 0)
                    });
                    let fi_cq_err_entry { op_context, flags, len, buf, data, err, .. } = failed[0];
                    let entry = fi_cq_data_entry { op_context, flags, len, buf, data };
                    self.finish(&entry, Err(Code(err.saturating_abs())), complete);
                    1
                }
                _ => 0,
            }
        }
    }

    /// # Safety
    /// Its context must be null or that of an operation which the provider has just completed.
    unsafe fn finish(
        &mut self,
        entry: &fi_cq_data_entry,
        result: Result<usize, Code>,
        complete: &mut impl FnMut(Completion<'_, T>),
    ) {
        let (context, trust) = (entry.op_context, self.attrs().quirks.multi_receive);
        if let Some(packet) = self.multi_receives.on_completion(entry, result.is_err(), trust) {
            return complete(Completion::Received(packet));
        }
        // An injected packet that fails has no context.
        // SAFETY: contexts live as long as the port.
        let Some(key) =
            NonNull::new(context.cast::<Context>()).map(|context| unsafe { context.as_ref().key })
        else {
            return;
        };
        // SAFETY: the provider is done with the buffer, which has `BUFFER_BYTES` initialised bytes.
        let bytes = |buffer: &Buffer, len: usize| unsafe {
            &*ptr::slice_from_raw_parts(buffer.start, len.min(BUFFER_BYTES))
        };
        let buffer = match self.operations.try_remove(key) {
            Some(Operation::Receive(buffer)) => {
                self.receives -= 1;
                result
                    .into_iter()
                    .for_each(|len| complete(Completion::Received(bytes(&buffer, len))));
                buffer
            }
            Some(Operation::Send(tag, buffer)) => {
                complete(Completion::Sent(tag, result.map(drop)));
                buffer
            }
            Some(Operation::Peek(tag, buffer, len)) => {
                complete(Completion::Peeked(tag, result.map(|_| bytes(&buffer, len))));
                buffer
            }
            Some(Operation::Read(tag, landing)) => {
                return complete(Completion::Read(tag, result.map(drop), landing));
            }
            None => return,
        };
        self.buffers.put(buffer);
    }

    /// Whether a packet would wake a sleeper. It does not while the provider refuses every receive.
    pub fn can_wake(&self) -> bool {
        self.objects.wait_fd.is_some() && self.receives + self.multi_receives.posted > 0
    }

    /// Tells every layer of the provider that its driver is about to sleep on [`Port::wait_fd`].
    pub fn may_sleep(&mut self) -> bool {
        let _ = self.post_receives();
        // SAFETY: the fabric and the queues are open, and a read of no entries writes nothing.
        let is_idle = |all: &EndpointObjects| unsafe {
            let is_quiet = || {
                all.quiet_cq.is_null()
                    || ((*(*all.quiet_cq).ops).read)(all.quiet_cq, null_mut(), 0) == -FI_EAGAIN
            };
            // `fi_trywait` may complete a receive, so the quiet queue comes second.
            ((*(*all.fabric).ops).trywait)(all.fabric, &mut all.cq.cast(), 1) == 0 && is_quiet()
        };
        self.has_refused_sleep = self.can_wake() && !self.call(is_idle);
        !self.has_refused_sleep
    }
}
