//! The Rust side of the Python tests: `serve ADDRESS`, or `call ADDRESS` for a Python server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use caloris::{
    Bytes, Channel, Engine, Error, ErrorKind, Provider, Receiver, RemoteBulk, Request, Result, Rpc,
    Sender,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    path: String,
    size: u64,
    mode: Mode,
    kind: Kind,
    weights: Vec<f32>,
    tags: BTreeMap<String, (i8, bool)>,
    data: Bytes,
    parent: Option<Box<Entry>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Mode {
    Read,
    Write,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    File,
    Link(String),
    Device { major: u32, minor: u32 },
}

const ECHO: Rpc<Entry, Entry> = Rpc::new("echo");
const DIVIDE: Rpc<(i128, i128), Result<i128, String>> = Rpc::new("divide");
const SUM: Rpc<RemoteBulk, u64> = Rpc::new("sum");
const FILL: Rpc<(RemoteBulk, u8), ()> = Rpc::new("fill");
const LEND: Rpc<u64, RemoteBulk> = Rpc::new("lend");
const ADD: Rpc<u32, Channel<u8, u32>> = Rpc::new("add");
const FAIL: Rpc<String, ()> = Rpc::new("fail");

fn serve(address: &str) -> Result<()> {
    let (engine, notes) = (Engine::listen(address)?, Arc::new(AtomicU64::new(0)));
    engine.handle(ECHO, |entry| entry)?;
    engine.handle(DIVIDE, |(a, b)| a.checked_div(b).ok_or("by zero".into()))?;
    engine.handle(Rpc::new("total"), |all: Vec<f64>| all.iter().sum::<f64>())?;
    engine.handle(Rpc::new("bytes"), |len: usize| vec![7u8; len])?;
    for number in [1, 2] {
        engine.handle(Rpc::new("which").at(Provider(number)), move |()| number)?;
    }
    let (noted, cancelled) = (Arc::clone(&notes), Arc::clone(&notes));
    engine.handle(Rpc::new("note"), move |more| _ = noted.fetch_add(more, SeqCst))?;
    engine.handle(Rpc::new("notes"), move |()| notes.load(SeqCst))?;
    engine.handle_async(Rpc::new("hang"), async move |request: Request, ()| {
        request.cancelled().await;
        Err::<(), _>(Error::handler(cancelled.fetch_add(1, SeqCst)))
    })?;
    engine.handle_async(Rpc::new("token"), async |request: Request, ()| {
        request.metadata("token").map(String::from).ok_or(Error::refused(ErrorKind::Denied, "none"))
    })?;
    engine.handle_async(Rpc::new("call_back"), async |request: Request, number: i64| {
        request.call(&request.caller(), Rpc::<i64, i64>::new("double"), &number).await
    })?;
    engine.handle_async(Rpc::new("upgrade"), async |request: Request, ()| {
        request.engine().handle(Rpc::new("total").replacing(), |all: Vec<i32>| all.len())
    })?;
    engine.handle_async(SUM, async |request, data| {
        let bytes = request.pull(&data, vec![0u8; data.len() as usize]).await?;
        Ok(bytes.into_iter().map(u64::from).sum())
    })?;
    engine.handle_async(FILL, async |request, (to, byte)| {
        Ok(request.push(&to, vec![byte; to.len() as usize]).await.map(drop)?)
    })?;
    engine.handle_async(LEND, async |request, len| {
        let exposed = request.engine().expose_mut(vec![3u8; len as usize])?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok(remote)
    })?;
    let add = async |_, base, mut sums: Sender<u32>, mut all: Receiver<u8>| {
        while let Some(number) = all.recv().await? {
            sums.send(&(base + u32::from(number))).await?;
        }
        Ok(())
    };
    engine.handle_channel(ADD, add)?;
    println!("{}", engine.address().unwrap_or_default());
    engine.serve()
}

/// Each of these calls passes the check of its fingerprints.
fn call(address: &str) -> Result<()> {
    let engine = Engine::new(address)?;
    let peer = engine.peer(address)?;
    let mut entry = Entry {
        path: "é".into(),
        size: u64::MAX,
        mode: Mode::Write,
        kind: Kind::File,
        weights: vec![0.5],
        tags: [("a".into(), (-1, true))].into(),
        data: vec![1; 100_000].into(),
        parent: None,
    };
    for kind in [Kind::Link("b".into()), Kind::Device { major: 8, minor: 1 }] {
        entry = Entry { kind, parent: Some(entry.clone().into()), ..entry };
    }
    assert!(peer.call(ECHO, &entry).wait()? == entry);
    assert_eq!(peer.call(DIVIDE, &(i128::MAX, 1)).wait()?, Ok(i128::MAX));
    assert_eq!(peer.call(DIVIDE, &(1, 0)).wait()?, Err("by zero".into()));
    let other = peer.call(Rpc::<u32, u64>::new("sum"), &1).wait().unwrap_err();
    assert_eq!(other.kind(), ErrorKind::TypeMismatch);

    for (how, kind, ran) in
        [("deny", ErrorKind::Denied, false), ("crash", ErrorKind::Handler, true)]
    {
        let error = peer.call(FAIL, how).wait().unwrap_err();
        assert!(error.kind() == kind && error.may_have_run() == ran, "{error:?}");
    }
    let memory = engine.expose_mut(vec![0u8; 300_000])?;
    peer.call(FILL, &(memory.remote(), 2)).wait()?;
    assert_eq!(peer.call(SUM, &memory.remote()).wait()?, 600_000);
    let lent = peer.call(LEND, &200_000).wait()?;
    assert!(engine.pull(&lent, vec![0u8; 200_000]).wait()? == [3; 200_000]);

    let (mut numbers, mut sums) = peer.call(ADD, &100).open().wait()?;
    numbers.wait_send(&1)?;
    numbers.finish();
    assert_eq!([sums.wait_recv()?, sums.wait_recv()?], [Some(101), None]);
    Ok(())
}

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args())[..] {
        [_, verb, address] if verb == "serve" => serve(address),
        [_, verb, address] if verb == "call" => call(address),
        _ => Err(Error::handler("give `serve` or `call`, and an address")),
    }
}
