//! Driving a class's engine, and running a context's callbacks.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::class::{Class, Context, shutting_down};
use crate::config::GRACE;
use crate::handle;
use crate::queue::Entry;

/// Returns whether a callback is queued.
#[inline(never)]
pub fn progress(context: &Context, timeout: Duration) -> bool {
    let Class { engine, queue, .. } = &*context.class;
    if queue.has_any(context.id) {
        return true;
    }
    // It fails only in a forked child, and Margo takes no other answer than a time-out.
    let _ = engine.progress(Duration::ZERO);
    if !timeout.is_zero() && !queue.has_any(context.id) {
        let mut timer = engine.sleep(timeout);
        let _ = engine.block_on(poll_fn(|cx| match queue.poll_any(context.id, cx.waker()) {
            Poll::Pending => Pin::new(&mut timer).poll(cx).map(drop),
            ready => ready,
        }));
    }
    queue.has_any(context.id)
}

/// Waits for the first callback, and returns how many ran.
pub fn trigger(context: &Arc<Context>, timeout: Duration, max: u32) -> u32 {
    let (deadline, mut count) = ((!timeout.is_zero()).then(|| Instant::now() + timeout), 0);
    while count < max
        && let Some(entry) = context.class.queue.pop(context.id, deadline.filter(|_| count == 0))
    {
        count += u32::from(match entry {
            Entry::Request(arrival) => handle::serve(context, arrival),
            Entry::Completion(_, completion) => completion.trigger(),
        });
    }
    count
}

/// Runs the callbacks of the operations that end soon enough.
pub fn finish(context: Arc<Context>) {
    let (class, deadline) = (&*context.class, Instant::now() + GRACE);
    let is_last = class.contexts.fetch_sub(1, Relaxed) == 1;
    loop {
        let mut requests = Vec::new();
        while let Some(entry) = class.queue.pop(context.id, None) {
            match entry {
                Entry::Completion(_, completion) => _ = completion.trigger(),
                // What its handler needs may be gone by now.
                Entry::Request(arrival) => requests.push(arrival),
            }
        }
        let is_waiting = Arc::strong_count(&context) > 1 && Instant::now() < deadline;
        if !pass_on_and_drive(&context, requests, is_last, is_waiting) {
            return;
        }
    }
}

/// Returns whether a callback may yet come.
#[inline(never)]
fn pass_on_and_drive(
    context: &Context,
    requests: Vec<crate::queue::Arrival>,
    is_last: bool,
    is_waiting: bool,
) -> bool {
    let Class { engine, queue, .. } = &*context.class;
    for arrival in requests {
        match is_last {
            true => arrival.refuse(shutting_down()),
            false => queue.push(Entry::Request(arrival)),
        }
    }
    let is_busy = || {
        let usage = engine.statistics().usage;
        usage.operations + usage.requests > 0 || queue.has_any(context.id)
    };
    is_waiting && is_busy() && engine.progress(Duration::from_millis(1)).is_ok()
}
