//! What `caloris serve` offers to `caloris check`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use caloris::{Buffer, BufferPool, Bytes, Engine, Error, RemoteBulk, Request, Result, Rpc};

pub const ECHO: Rpc<Bytes, Bytes> = Rpc::new("check.echo");
/// Returns whether the bytes were those of the seed.
pub const PULL: Rpc<(RemoteBulk, u8), bool> = Rpc::new("check.pull");
/// Pushes the bytes of the seed.
pub const PUSH: Rpc<(RemoteBulk, u8), ()> = Rpc::new("check.push");

pub const LONGEST: usize = 6 << 20;
/// A prime, so that bytes which land in the wrong place differ.
const PERIOD: usize = 4093;

fn pattern(seed: u8) -> [u8; PERIOD] {
    std::array::from_fn(|at| (at ^ at >> 8) as u8 ^ seed)
}

pub fn fill(memory: &mut [u8], seed: u8) {
    let pattern = pattern(seed);
    memory.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&pattern[..part.len()]));
}

pub fn holds(memory: &[u8], seed: u8) -> bool {
    let pattern = pattern(seed);
    memory.chunks(PERIOD).all(|part| pattern.starts_with(part))
}

/// One buffer for each size that has been asked for, in powers of two.
#[derive(Default)]
struct Buffers(Mutex<BTreeMap<usize, BufferPool>>);

impl Buffers {
    async fn get(&self, request: &Request, remote: &RemoteBulk) -> Result<Buffer> {
        let len = Some(remote.len() as usize).filter(|len| *len <= LONGEST);
        let len = len.ok_or_else(|| Error::handler("a check moves at most 6 MiB"))?;
        self.pool(request.engine(), len.next_power_of_two().min(LONGEST))?.get(len).await
    }

    fn pool(&self, engine: &Engine, size: usize) -> Result<BufferPool> {
        let mut pools = self.0.lock().expect("nothing panics under this lock");
        let pool = pools.remove(&size).map_or_else(|| engine.buffer_pool(&[(1, size)]), Ok)?;
        Ok(pools.entry(size).or_insert(pool).clone())
    }
}

pub fn offer(engine: &Engine) -> Result<()> {
    let for_pull = Arc::new(Buffers::default());
    let for_push = Arc::clone(&for_pull);
    engine.handle(ECHO, |bytes| bytes)?;
    engine.handle_async(PULL, async move |request, (remote, seed)| {
        let buffer = for_pull.get(&request, &remote).await?;
        Ok(holds(&request.pull(&remote, buffer).await?, seed))
    })?;
    engine.handle_async(PUSH, async move |request, (remote, seed)| {
        let mut buffer = for_push.get(&request, &remote).await?;
        fill(&mut buffer, seed);
        Ok(request.push(&remote, buffer).await.map(drop)?)
    })
}
