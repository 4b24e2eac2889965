//! `caloris-bulk` without the RPC layer: one endpoint pulls from another's memory.

use caloris_bulk::{Budgets, Bulk, Extent};
use caloris_fabric::{Endpoint, Event, Events, Settings, Time};

fn main() -> anyhow::Result<()> {
    let mut owner = Endpoint::listen(&"sm".parse()?, Settings::default())?;
    let mut holder = Endpoint::new(&"sm".parse()?, Settings::default())?;
    let [owner_bulk, holder_bulk] =
        [&owner, &holder].map(|endpoint| Bulk::new(endpoint, Budgets::default()));

    let exposed = owner_bulk.expose((1..=100_000).collect::<Vec<u64>>())?;
    // The descriptor is a serde value, so it can reach the holder in any way. It names its owner.
    let descriptor = exposed.remote();

    let transfer = holder_bulk.pull(&descriptor, vec![0u64; 100_000], Extent::default())?;
    let mut result = transfer.start(&mut holder, Time::now())?.is_none().then_some(Ok(()));
    let mut events = Events::new();
    let numbers = loop {
        if let Some(result) = result {
            break transfer.finish(result)?;
        }
        owner.poll(Time::now(), &mut events);
        holder.poll(Time::now(), &mut events);
        result = events.iter().find_map(|event| match event {
            Event::Transferred(_, result) => Some(result.clone()),
            _ => None,
        });
    };
    println!("the sum is {}", numbers.iter().sum::<u64>());
    Ok(())
}
