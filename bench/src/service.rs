//! The server that the workloads call.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::sync::Arc;

use anyhow::{Context, Result};
use caloris::{Buffer, Bytes, Channel, Config, Engine, MemoryMut, RemoteBulk, Rpc, WaitStrategy};
use serde::{Deserialize, Serialize};

use crate::slot::Slot;

pub const ECHO: Rpc<u64, u64> = Rpc::new("echo");
/// The server starts a pool of one thread for it only on `START_POOL`.
pub const ECHO_ON_POOL: Rpc<u64, u64> = Rpc::new("echo_on_pool");
pub const START_POOL: Rpc<(), ()> = Rpc::new("start_pool");
pub const ECHO_BYTES: Rpc<Bytes, Bytes> = Rpc::new("echo_bytes");
pub const ECHO_VEC: Rpc<Vec<f64>, Vec<f64>> = Rpc::new("echo_vec");
pub const ECHO_DEQUE: Rpc<VecDeque<f64>, VecDeque<f64>> = Rpc::new("echo_deque");
/// Counts from 0 until its caller goes.
pub const COUNT: Rpc<(), Channel<(), u64>> = Rpc::new("count");
/// Runs [`compute`] inline.
pub const COMPUTE: Rpc<u32, u64> = Rpc::new("compute");
/// Returns the length and the last byte.
pub const SINK: Rpc<Bytes, (usize, Option<u8>)> = Rpc::new("sink");
pub const CHECK_ARGUMENT: Rpc<(Pattern, Bytes), bool> = Rpc::new("check_argument");
/// Exposes so many bytes of fresh memory, blocking or not, and keeps them until `FREE_COLD`.
pub const EXPOSE_COLD: Rpc<(usize, Exposing), ()> = Rpc::new("expose_cold");
pub const FREE_COLD: Rpc<(), ()> = Rpc::new("free_cold");

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Exposing {
    Blocking,
    Async,
}

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen, such as sm or tcp://HOST:PORT
    address: String,
    /// The CPU to run on
    #[arg(long)]
    cpu: Option<usize>,
    /// Never sleep
    #[arg(long)]
    spin: bool,
    /// Pin registered memory
    #[arg(long)]
    pin: bool,
    /// Never spin
    #[arg(long, conflicts_with = "spin")]
    sleep: bool,
    /// Serve on so many threads, each with its own part of the connections
    #[arg(long, default_value_t = 1)]
    shards: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    Pull,
    Push,
}

/// Bytes that either side can make and check by itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pattern {
    pub len: usize,
    pub seed: u64,
}

impl Pattern {
    fn bytes(self) -> impl Iterator<Item = u8> {
        (0..self.len as u64)
            .map(move |at| ((at ^ self.seed << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
    }

    pub fn make<M: Kind>(self, engine: &Engine) -> caloris::Result<M> {
        let mut memory = M::allocate(engine, self.len)?;
        memory.iter_mut().zip(self.bytes()).for_each(|(byte, value)| *byte = value);
        Ok(memory)
    }

    pub fn is_in(self, memory: &[u8]) -> bool {
        memory.iter().copied().eq(self.bytes())
    }
}

/// A kind of memory. The server keeps one piece of each, and has three RPCs for it.
pub trait Kind: MemoryMut + Sized + Sync + DerefMut<Target = [u8]> {
    const FILL: Rpc<Pattern, ()>;
    const MOVE: Rpc<(Way, RemoteBulk), u64>;
    const CHECK: Rpc<Pattern, bool>;

    fn allocate(engine: &Engine, len: usize) -> caloris::Result<Self>;
}

impl Kind for Buffer {
    const FILL: Rpc<Pattern, ()> = Rpc::new("fill");
    const MOVE: Rpc<(Way, RemoteBulk), u64> = Rpc::new("move");
    const CHECK: Rpc<Pattern, bool> = Rpc::new("check");

    fn allocate(engine: &Engine, len: usize) -> caloris::Result<Self> {
        engine.buffer(len)
    }
}

impl Kind for Vec<u8> {
    const FILL: Rpc<Pattern, ()> = Rpc::new("fill_vec");
    const MOVE: Rpc<(Way, RemoteBulk), u64> = Rpc::new("move_vec");
    const CHECK: Rpc<Pattern, bool> = Rpc::new("check_vec");

    fn allocate(_: &Engine, len: usize) -> caloris::Result<Self> {
        Ok(vec![0; len])
    }
}

fn serve_bulk<M: Kind>(engine: &Engine) -> caloris::Result<()> {
    const LARGEST: usize = 1 << 30;
    let slot = Arc::new(Slot::<M>::new());
    let (to_fill, to_move) = (Arc::clone(&slot), Arc::clone(&slot));
    engine.handle_async(M::FILL, async move |request, pattern| {
        to_fill.put(Pattern { len: pattern.len.min(LARGEST), ..pattern }.make(request.engine())?);
        Ok(())
    })?;
    engine.handle_async(M::MOVE, async move |request, (way, remote)| {
        to_move.put(match way {
            Way::Pull => request.pull(&remote, to_move.take()?).await?,
            Way::Push => request.push(&remote, to_move.take()?).await?,
        });
        Ok(remote.len())
    })?;
    engine.handle(M::CHECK, move |pattern| slot.take().is_ok_and(|memory| pattern.is_in(&memory)))
}

/// Anonymous memory whose pages have never been touched.
pub fn fresh_memory(len: usize) -> caloris::Result<Buffer> {
    Ok(Buffer::adopt(memmap2::MmapMut::map_anon(len)?))
}

fn serve_cold(engine: &Engine) -> caloris::Result<()> {
    let slot = Arc::new(Slot::new());
    let to_expose = Arc::clone(&slot);
    engine.handle_async(EXPOSE_COLD, async move |request, (len, how)| {
        to_expose.put(match how {
            Exposing::Blocking => request.engine().expose(fresh_memory(len)?)?,
            Exposing::Async => request.engine().expose_async(fresh_memory(len)?).await?,
        });
        Ok(())
    })?;
    engine.handle(FREE_COLD, move |()| drop(slot.take()))
}

/// A fixed amount of work. Spinning until a time would end as soon on a shared core as on a free one.
pub fn compute(rounds: u32) -> u64 {
    (0..rounds)
        .fold(1, |state, _| std::hint::black_box(state ^ state >> 7).wrapping_mul(0x9e37_79b9))
}

pub fn config(spin: bool) -> Config {
    if spin { Config::default().wait_strategy(WaitStrategy::Spin) } else { Config::default() }
}

pub fn serve(options: &Options) -> Result<()> {
    options.cpu.map(crate::process::pin_to).transpose()?;
    let config = if options.sleep {
        Config::default().wait_strategy(WaitStrategy::Sleep)
    } else {
        config(options.spin)
    };
    let config = config.pin(options.pin).shards(options.shards).progress_thread(options.shards > 1);
    let engine = Engine::listen_with(&options.address, config)?;
    engine.handle(COMPUTE, compute)?;
    engine.handle(SINK, |bytes| (bytes.len(), bytes.last().copied()))?;
    engine.handle(CHECK_ARGUMENT, |(pattern, bytes)| pattern.is_in(&bytes))?;
    engine.handle(ECHO, |value| value)?;
    engine.handle_channel(COUNT, async |_, (), mut numbers, _| {
        for number in 0..u64::MAX {
            numbers.send(&number).await?;
        }
        Ok(())
    })?;
    engine.handle(ECHO_BYTES, |bytes| bytes)?;
    engine.handle(ECHO_VEC, |numbers| numbers)?;
    engine.handle(ECHO_DEQUE, |numbers| numbers)?;
    engine.handle_async(START_POOL, async |request, ()| {
        let engine = request.engine();
        engine.remove_handler(ECHO_ON_POOL);
        engine.handle_on(&engine.thread_pool("echo", 1)?, ECHO_ON_POOL, |_, value| Ok(value))
    })?;
    crate::daemon::serve(&engine)?;
    serve_cold(&engine)?;
    serve_bulk::<Buffer>(&engine)?;
    serve_bulk::<Vec<u8>>(&engine)?;
    println!("{}", engine.address().context("a listening engine has an address")?);
    Ok(engine.serve()?)
}
