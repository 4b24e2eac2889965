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
use crate::queue::{Arrival, Entry};

/// Returns whether a callback is queued.
pub fn progress(context: &Context, timeout_ms: u32) -> bool {
    let Class { engine, queue, .. } = &*context.class;
    let drive_once = || {
        // It fails only in a forked child, and Margo takes no other answer than a time-out.
        let _ = engine.progress(Duration::ZERO);
        queue.has_any(context.id)
    };
    queue.has_any(context.id) || drive_once() || timeout_ms > 0 && drive_for(context, timeout_ms)
}

#[inline(never)]
fn drive_for(context: &Context, timeout_ms: u32) -> bool {
    let Class { engine, queue, .. } = &*context.class;
    let mut timer = engine.sleep(Duration::from_millis(timeout_ms.into()));
    let _ = engine.block_on(poll_fn(|cx| match queue.poll_any(context.id, cx.waker()) {
        Poll::Pending => Pin::new(&mut timer).poll(cx).map(drop),
        ready => ready,
    }));
    queue.has_any(context.id)
}

/// Waits for the first callback, and returns how many ran.
#[inline(always)]
pub fn trigger(context: &Arc<Context>, timeout_ms: u32, max: u32) -> u32 {
    match run_queued(context, max) {
        0 if timeout_ms > 0 && max > 0 => wait_and_run(context, timeout_ms, max),
        count => count,
    }
}

#[cold]
fn wait_and_run(context: &Arc<Context>, timeout_ms: u32, max: u32) -> u32 {
    let (deadline, mut count) = (Instant::now() + Duration::from_millis(timeout_ms.into()), 0);
    while count == 0 && context.class.queue.wait(context.id, deadline) {
        count = run_queued(context, max);
    }
    count
}

#[inline(always)]
fn run_queued(context: &Arc<Context>, max: u32) -> u32 {
    let mut count = 0;
    while count < max
        && !context.class.queue.is_empty()
        && let Some(has_run) = run_next(context)
    {
        count += u32::from(has_run);
    }
    count
}

/// Takes an entry, if there is one, and returns whether it had a callback.
#[inline(never)]
fn run_next(context: &Arc<Context>) -> Option<bool> {
    Some(match context.class.queue.pop(context.id)? {
        Entry::Request(arrival) => handle::serve(context, arrival),
        Entry::Completion(_, completion) => completion.trigger(),
    })
}

/// Runs the callbacks of the operations that end soon enough.
pub fn finish(context: Arc<Context>) {
    let (class, deadline) = (&*context.class, Instant::now() + GRACE);
    let is_last = class.live_contexts.fetch_sub(1, Relaxed) == 1;
    loop {
        let mut requests = Vec::new();
        while let Some(entry) = class.queue.pop(context.id) {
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
    requests: Vec<Arrival>,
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
