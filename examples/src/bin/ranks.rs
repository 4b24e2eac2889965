//! A job under `mpirun` or `srun`: the ranks publish their addresses in a shared, empty directory,
//! and each calls all the others. `ranks ADDRESS DIRECTORY`

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use caloris::{Engine, Rpc};

const HELLO: Rpc<usize, usize> = Rpc::new("hello");

fn from_launcher(names: [&str; 3]) -> Result<usize> {
    let value = names.iter().find_map(|name| std::env::var(name).ok());
    Ok(value
        .with_context(|| format!("none of {names:?} is set; run this under mpirun or srun"))?
        .parse()?)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, address, directory] = &arguments[..] else {
        anyhow::bail!("usage: ranks ADDRESS DIRECTORY")
    };
    let rank = from_launcher(["PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"])?;
    let size = from_launcher(["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"])?;
    let file = |rank: usize| Path::new(directory).join(rank.to_string());

    let (engine, (greeted, greetings)) = (Engine::listen(address)?, std::sync::mpsc::channel());
    engine.handle(HELLO, move |caller| greeted.send(caller).map_or(usize::MAX, |()| rank))?;
    engine.start_progress_thread()?;
    engine.publish_address(file(rank))?;

    let (mut calls, deadline) = (engine.call_set(64), Instant::now() + Duration::from_secs(60));
    for other in 0..size {
        while !file(other).exists() {
            ensure!(Instant::now() < deadline, "rank {other} has not published its address");
            std::thread::sleep(Duration::from_millis(10));
        }
        calls.push(other, engine.peer(&std::fs::read_to_string(file(other))?)?.call(HELLO, &rank));
    }
    while let Some((other, answer)) = calls.wait_next()? {
        ensure!(answer? == other, "another rank answered for rank {other}");
    }
    // A rank may leave only when all the others have called it.
    (0..size).try_for_each(|_| greetings.recv_timeout(Duration::from_secs(60)).map(drop))?;
    println!("rank {rank} has called all {size} ranks");
    Ok(engine.shutdown().wait()?)
}
