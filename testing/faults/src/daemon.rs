//! A daemon with everything that its clients share: buffers, workers, a budget and a queue of calls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use caloris::{Bytes, Engine, Peer, RemoteBulk, Result, Rpc, ThreadPoolConfig};
use futures::future::try_join_all;

use crate::{ms, pattern};

pub const BUFFERS: usize = 16;
pub const BUFFER_LEN: usize = 200_000;

/// Pulls into a pooled buffer, and hands that to a worker.
pub const WRITE: Rpc<RemoteBulk, ()> = Rpc::new("write");
/// Pushes from a worker, of which there is one.
pub const READ: Rpc<RemoteBulk, ()> = Rpc::new("read");
pub const MEASURE: Rpc<Bytes, usize> = Rpc::new("measure");
/// Replies with a pooled buffer that holds that seed's pattern.
pub const POOLED: Rpc<u64, Bytes> = Rpc::new("pooled");
/// Holds all the buffers at once.
pub const TAKE_ALL: Rpc<(), ()> = Rpc::new("take_all");

// These wait for pools that have no thread until `START`.
pub const SLOW: Rpc<Bytes, ()> = Rpc::new("slow");
/// Its pool has `max_queued` 16.
pub const NARROW: Rpc<(), ()> = Rpc::new("narrow");
/// Goes through `pool.run`, and tells how many jobs ran before it.
pub const JOB: Rpc<(), usize> = Rpc::new("job");
pub const START: Rpc<(), ()> = Rpc::new("start");

/// Makes its caller a watcher.
pub const WATCH: Rpc<(), ()> = Rpc::new("watch");
/// Starts up to so many events for the newest watcher, and tells how many that was.
pub const PUBLISH: Rpc<usize, usize> = Rpc::new("publish");
pub const EVENT: Rpc<Bytes, ()> = Rpc::new("event");

/// Forwards the bytes to `REPLICATE` at that address.
pub const FORWARD: Rpc<(String, Bytes), usize> = Rpc::new("forward");
pub const REPLICATE: Rpc<Bytes, usize> = Rpc::new("replicate");

pub fn register(engine: &Engine) -> Result<()> {
    register_transfers(engine)?;
    register_queues(engine)?;
    register_calls(engine)
}

fn register_transfers(engine: &Engine) -> Result<()> {
    let (pool, disk) =
        (engine.buffer_pool(&[(BUFFERS, BUFFER_LEN)])?, engine.thread_pool("disk", 1)?);
    engine.handle_on(&disk, READ, |request, into| {
        request.push(&into, pattern(1, into.len() as usize)).wait()?;
        Ok(())
    })?;
    let buffers = pool.clone();
    engine.handle_async(WRITE, async move |request, data| {
        let buffer = buffers.get(data.len() as usize).within(&request).await?;
        let buffer = request.pull(&data, buffer).await?;
        disk.run(move || assert!(*buffer == pattern(1, buffer.len()))).await
    })?;
    let buffers = pool.clone();
    engine.handle_async(POOLED, async move |request, seed| {
        let mut buffer = buffers.get(BUFFER_LEN).await?;
        // So that every call has its buffer before the first reply waits.
        request.sleep(ms(50)).await?;
        buffer.copy_from_slice(&pattern(seed, BUFFER_LEN));
        Ok(Bytes::from(buffer))
    })?;
    engine.handle_async(TAKE_ALL, async move |_, ()| {
        try_join_all((0..BUFFERS).map(|_| pool.get(BUFFER_LEN))).await.map(drop)
    })?;
    engine.handle(MEASURE, |bytes| bytes.len())
}

fn register_queues(engine: &Engine) -> Result<()> {
    let slow = engine.thread_pool("slow", 0)?;
    let narrow = engine.thread_pool("narrow", ThreadPoolConfig::new(0).max_queued(16))?;
    engine.handle_on(&slow, SLOW, |_, _| Ok(()))?;
    engine.handle_on(&narrow, NARROW, |_, ()| Ok(()))?;
    let (pool, done) = (slow.clone(), Arc::new(AtomicUsize::new(0)));
    engine
        .handle_async(JOB, async move |_, ()| pool.run(move || done.fetch_add(1, SeqCst)).await)?;
    engine
        .handle(START, move |()| [&slow, &narrow].iter().for_each(|it| it.add_threads(1).unwrap()))
}

fn register_calls(engine: &Engine) -> Result<()> {
    let newest: Arc<Mutex<Option<Peer>>> = Arc::default();
    let watcher = Arc::clone(&newest);
    engine.handle_async(WATCH, async move |request, ()| {
        *watcher.lock().unwrap() = Some(request.caller());
        Ok(())
    })?;
    engine.handle(PUBLISH, move |count| {
        let (watcher, event) = (newest.lock().unwrap().clone().unwrap(), vec![0; 10_000]);
        (0..count).take_while(|_| watcher.notify(EVENT, &event[..]).start().is_ok()).count()
    })?;
    engine.handle_async(FORWARD, async |request, (replica, bytes)| {
        request.call(&request.engine().peer(&replica)?, REPLICATE, &bytes).await
    })?;
    engine.handle_async(REPLICATE, async |request, bytes| {
        request.sleep(ms(1)).await.map(|()| bytes.len())
    })
}
