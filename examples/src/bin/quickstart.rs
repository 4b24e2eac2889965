//! Starts a server as a second process, calls it, and has it pull and push 8 MiB.
//!
//! `quickstart [ADDRESS]`, where the address is `sm` (the default) or `tcp://127.0.0.1`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use caloris::{Engine, RemoteBulk, Rpc};
use serde::{Deserialize, Serialize};

const SUM: Rpc<(i32, i32), i32> = Rpc::new("sum");
const REVERSE: Rpc<Reverse, ()> = Rpc::new("reverse");
const STOP: Rpc<(), ()> = Rpc::new("stop");
const SIZE: usize = 8 << 20;

/// Only the descriptors travel in the call. The server moves the bytes.
#[derive(Serialize, Deserialize)]
struct Reverse {
    from: RemoteBulk,
    to: RemoteBulk,
}

fn server(address: &str) -> Result<()> {
    let engine = Engine::listen(address)?;
    let buffers = engine.buffer_pool(&[(2, SIZE)])?;
    engine.handle(SUM, |(a, b)| a + b)?;
    engine.handle_async(REVERSE, async move |request, Reverse { from, to }| {
        let buffer = buffers.get(from.len() as usize).await?;
        let mut buffer = request.pull(&from, buffer).await?;
        buffer.reverse();
        request.push(&to, buffer).await?;
        Ok(())
    })?;
    engine.handle_async(STOP, async |request, ()| {
        request.engine().shutdown();
        Ok(())
    })?;
    println!("{}", engine.address().context("a listening engine has an address")?);
    Ok(engine.serve()?)
}

fn client(address: &str) -> Result<()> {
    let engine = Engine::new(address)?;
    let server = engine.peer(address)?;
    println!("sum(2, 3) = {}", server.call(SUM, &(2, 3)).wait()?);

    let mut original = engine.buffer(SIZE)?;
    original.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
    let (from, to) = (engine.expose(original)?, engine.expose_mut(engine.buffer(SIZE)?)?);
    let started = Instant::now();
    server.call(REVERSE, &Reverse { from: from.remote(), to: to.remote() }).wait()?;
    println!("the server pulled 8 MiB and pushed them back reversed in {:.1?}", started.elapsed());

    let (original, reversed) = (from.take_back(), to.take_back()?);
    ensure!(original.iter().eq(reversed.iter().rev()), "the bytes came back wrong");
    println!("all {SIZE} bytes are right");
    Ok(server.call(STOP, &()).wait()?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let listen_at = match &arguments[..] {
        [flag, address] if flag == "--server" => return server(address),
        [address] if !address.starts_with('-') => address,
        [] => "sm",
        _ => anyhow::bail!("usage: quickstart [sm | tcp://127.0.0.1]"),
    };
    let mut command = Command::new(std::env::current_exe()?);
    let mut child = command.args(["--server", listen_at]).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(child.stdout.take().context("the pipe is missing")?);
    let outcome = output.lines().next().context("the server did not start").and_then(|address| {
        let address = address?;
        println!("the server is process {} at {address}", child.id());
        client(&address)
    });
    if outcome.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    outcome?;
    ensure!(status.success(), "the server ended with {status}");
    Ok(())
}
