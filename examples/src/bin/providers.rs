//! Two instances of one service in one engine, each with its own state.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use caloris::{Engine, Provider};

#[caloris::service]
trait Counter {
    /// Returns the new total.
    fn add(&self, amount: u64) -> u64;
}

impl Counter for AtomicU64 {
    fn add(&self, amount: u64) -> u64 {
        self.fetch_add(amount, Relaxed) + amount
    }
}

fn main() -> anyhow::Result<()> {
    let engine = Engine::listen("sm")?;
    Arc::new(AtomicU64::new(100)).register(&engine, Provider(1))?;
    Arc::new(AtomicU64::new(200)).register(&engine, Provider(2))?;

    let peer = engine.peer(engine.address().unwrap_or_default())?;
    let [one, two] = [1, 2].map(|id| CounterClient::new(peer.clone()).at(Provider(id)));
    println!("{} {}", one.add(&1).wait()?, two.add(&2).wait()?);

    engine.remove_provider(Provider(1));
    println!("{:?}", one.add(&1).wait().map_err(|error| error.kind()));
    Ok(())
}
