//! The server that the faults are aimed at.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use caloris::{
    Buffer, Bytes, Engine, Error, Exposed, Provider, RemoteBulk, Request, Responder, Result, Rpc,
    Traffic, Usage,
};
use futures::channel::oneshot;
use serde::{Deserialize, Serialize};

use crate::pattern;

pub const ECHO: Rpc<u64, u64> = Rpc::new("echo");
/// Its callers wait until `OPEN`, after which it answers at once.
pub const GATED: Rpc<u64, u64> = Rpc::new("gated");
pub const OPEN: Rpc<(), ()> = Rpc::new("open");
/// Like `GATED`, with large arguments, and with a reply of the given length.
pub const GATED_BYTES: Rpc<(Bytes, usize), Bytes> = Rpc::new("gated_bytes");
pub const MOVE: Rpc<Move, ()> = Rpc::new("move");
pub const NOTE: Rpc<(u64, Bytes), ()> = Rpc::new("note");
/// Exposes a library buffer with that seed's pattern, for good.
pub const EXPOSE: Rpc<u64, RemoteBulk> = Rpc::new("expose");
pub const MIRROR: Rpc<Parcel, Parcel> = Rpc::new("mirror").at(Provider(513));
pub const DEPTH: Rpc<Nest, u32> = Rpc::new("depth");
pub const STATE: Rpc<(), State> = Rpc::new("state");

pub const CHUNK: usize = 1 << 20;
pub const POOL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    Pull,
    Push,
}

/// Has the server pull and check that seed's pattern, or push it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Move {
    pub way: Way,
    pub remote: RemoteBulk,
    pub seed: u64,
    /// It waits for `OPEN` first, and then goes on whatever has become of the call.
    pub is_gated: bool,
}

/// It comes back with the time that the handler saw, after the bytes of `remote` have been reversed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub bytes: Bytes,
    pub remote: RemoteBulk,
    pub time_left: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Nest(pub Option<Box<Nest>>);

#[derive(Debug, Serialize, Deserialize)]
pub struct State {
    pub usage: Usage,
    pub traffic: Traffic,
    pub free_buffers: usize,
    pub waiting: usize,
    pub notes: Vec<u64>,
    /// How the gated moves ended.
    pub late: Vec<String>,
}

impl State {
    /// Whether it holds nothing but the request that asked.
    pub fn is_empty(&self) -> bool {
        let Usage { operations, requests, exposures, buffered_bytes, .. } = self.usage;
        (operations, requests, exposures, buffered_bytes, self.free_buffers) == (0, 1, 0, 0, POOL)
    }
}

#[derive(Default)]
struct Books {
    is_open: bool,
    waiting: Vec<Box<dyn FnOnce() + Send>>,
    notes: Vec<u64>,
    late: Vec<String>,
    exposed: Vec<Exposed<Buffer>>,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Books>>);

impl Shared {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }

    fn when_open(&self, action: impl FnOnce() + Send + 'static) {
        if self.books().is_open { action() } else { self.books().waiting.push(Box::new(action)) }
    }

    async fn opened(&self) {
        let (opening, opened) = oneshot::channel::<()>();
        self.when_open(move || drop(opening));
        let _ = opened.await;
    }
}

async fn carry_out(engine: &Engine, order: Move, mut buffer: Buffer) -> Result<()> {
    let expected = pattern(order.seed, buffer.len());
    if order.way == Way::Push {
        buffer.copy_from_slice(&expected);
        engine.push(&order.remote, buffer).await?;
    } else if *engine.pull(&order.remote, buffer).await? != expected {
        return Err(Error::handler("the wrong bytes came"));
    }
    Ok(())
}

async fn mirror(request: Request, mut parcel: Parcel) -> Result<Parcel> {
    parcel.time_left = request.time_left();
    let buffer = request.engine().buffer(parcel.remote.len() as usize)?;
    let mut buffer = request.pull(&parcel.remote, buffer).await?;
    buffer.reverse();
    request.push(&parcel.remote, buffer).await?;
    Ok(parcel)
}

pub fn register(engine: &Engine) -> Result<()> {
    let (shared, pool) = (Shared::default(), engine.buffer_pool(&[(POOL, CHUNK)])?);
    engine.handle(ECHO, |value| value)?;
    engine.handle(DEPTH, |nest| {
        std::iter::successors(Some(&nest), |it| it.0.as_deref()).count() as u32
    })?;
    engine.handle_async(MIRROR, mirror)?;
    let it = shared.clone();
    engine.handle_deferred(GATED, move |_, value, responder: Responder<u64>| {
        it.when_open(move || responder.reply(&value));
    })?;
    let it = shared.clone();
    engine.handle_async(GATED_BYTES, async move |_, (_bytes, len)| {
        it.opened().await;
        Ok(pattern(0, len).into())
    })?;
    let it = shared.clone();
    engine.handle(OPEN, move |()| {
        it.books().is_open = true;
        let waiting = std::mem::take(&mut it.books().waiting);
        waiting.into_iter().for_each(|action| action());
    })?;
    let it = shared.clone();
    engine.handle(NOTE, move |(seed, bytes)| {
        it.books().notes.extend((bytes == pattern(seed, CHUNK)).then_some(seed));
    })?;
    let it = shared.clone();
    engine.handle_async(EXPOSE, async move |request, seed| {
        let mut buffer = request.engine().buffer(CHUNK)?;
        buffer.copy_from_slice(&pattern(seed, CHUNK));
        let exposed = request.engine().expose(buffer)?;
        let remote = exposed.remote();
        it.books().exposed.push(exposed);
        Ok(remote)
    })?;
    let (it, buffers) = (shared.clone(), pool.clone());
    engine.handle_async(MOVE, async move |request, order| {
        let is_gated = order.is_gated;
        if is_gated {
            it.opened().await;
        }
        let buffer = buffers.get(order.remote.len() as usize).await?;
        if !is_gated && request.is_cancelled() {
            return Ok(());
        }
        let result = carry_out(request.engine(), order, buffer).await;
        it.books()
            .late
            .extend(is_gated.then(|| format!("{:?}", result.as_ref().map_err(Error::kind))));
        result
    })?;
    engine.handle_async(STATE, async move |request, ()| {
        let (statistics, books) = (request.engine().statistics(), shared.books());
        Ok(State {
            usage: statistics.usage,
            traffic: statistics.traffic,
            free_buffers: pool.statistics()[0].free,
            waiting: books.waiting.len(),
            notes: books.notes.clone(),
            late: books.late.clone(),
        })
    })
}
