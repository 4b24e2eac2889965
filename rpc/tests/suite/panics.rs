//! Wherever the library runs the user's code, a panic stops nothing else.
//!
//! Values come in pairs, since two panics while one collection is dropped would abort the process.

use std::sync::Arc;
use std::task::{Context, Wake};

use caloris::{Buffer, Bytes, Config, Engine, ErrorKind, RemoteBulk, Rpc};
use futures::FutureExt;

use crate::backends::Backend;
use crate::support::*;

/// Bytes that count their drop, and then panic.
struct Bomb(Vec<u8>, Counter);

impl Bomb {
    fn new(dropped: &Counter) -> Self {
        Self(noise(100_000), dropped.clone())
    }

    fn bytes(dropped: &Counter) -> Bytes {
        bytes::Bytes::from_owner(Self::new(dropped)).into()
    }
}

impl Drop for Bomb {
    fn drop(&mut self) {
        self.1.bump();
        panic!("a drop fails");
    }
}

impl AsRef<[u8]> for Bomb {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Bomb {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn the_driver_outlives_what_a_request_kept() {
    const LEND: Rpc<(), RemoteBulk> = Rpc::new("lend");
    let (server, dropped) = (Server::new(&Backend::real("sm").unwrap()), Counter::default());
    let count = dropped.clone();
    let lend = async move |request: caloris::Request, ()| {
        (0..2).for_each(|_| request.keep(Bomb::new(&count)));
        let segments = Vec::from([(); 2].map(|()| Buffer::adopt(Bomb::new(&count))));
        let exposed = request.engine().expose(segments)?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok(remote)
    };
    server.handle_async(LEND, lend).unwrap();
    let (_engine, peer) = server.client();
    drop(peer.call(LEND, &()).wait().unwrap());
    assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    eventually(|| dropped.get() == 4);

    let _held = peer.call(LEND, &()).wait().unwrap();
    drop(server);
    assert_eq!(dropped.get(), 8);
}

#[test]
fn both_sides_outlive_the_owners_of_large_values() {
    const SWAP: Rpc<(Bytes, Bytes), Vec<Bytes>> = Rpc::new("swap");
    let config = Config::default().max_value_bytes(250_000);
    let (server, dropped) =
        (Server::with(&Backend::real("sm").unwrap(), config), Counter::default());
    let (count, replies) = (dropped.clone(), Counter::default());
    let swap = move |_| {
        replies.bump();
        // The second reply is too large, and so is dropped whole, as one value of the user's.
        let second = if replies.get() == 1 { Bomb::bytes(&count) } else { noise(200_000).into() };
        vec![Bomb::bytes(&count), second]
    };
    server.handle(SWAP, swap).unwrap();
    let (_engine, peer) = server.client();
    let call = peer.call(SWAP, &(Bomb::bytes(&dropped), Bomb::bytes(&dropped)));
    assert!(call.wait().unwrap() == [noise(100_000), noise(100_000)]);
    eventually(|| dropped.get() == 4);
    assert!(peer.call(SWAP, &(Bytes::new(), Bytes::new())).wait().unwrap_err().may_have_run());
    assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    eventually(|| dropped.get() == 5);
}

#[test]
fn closing_drops_every_handler_task_hook_and_job_whatever_the_others_do() {
    let (sim, dropped) = (Sim::new(), Counter::default());
    let (pool, mut calls) = (sim.server.thread_pool("idle", 0).unwrap(), Vec::new());
    for rpc in ["one", "two"].map(Rpc::<(), ()>::new) {
        let [captured, task, gone, job] = [(); 4].map(|()| Bomb::new(&dropped));
        let captured = Arc::new(captured);
        let count = dropped.clone();
        let suspend = move |_, ()| {
            let (local, _captured) = (Bomb::new(&count), &captured);
            async move { (std::future::pending().await, local).0 }
        };
        sim.server.handle_async(rpc, suspend).unwrap();
        calls.push(sim.peer.call(rpc, &()).start().unwrap());
        sim.server.spawn(async move { (std::future::pending().await, task).0 });
        sim.server.on_peer_gone(move |_| _ = &gone);
        sim.server.on_close(|| panic!("a hook fails"));
        drop(pool.run(move || drop(job)));
    }
    sim.settle();
    sim.server.shutdown().wait().unwrap();
    assert_eq!(dropped.get(), 10);
    calls.into_iter().for_each(|call| drop(fails(sim.finish(call), ErrorKind::PeerLost, &[])));
}

#[test]
fn a_waker_that_panics_keeps_no_other_from_being_woken() {
    struct Failing(Counter);
    impl Wake for Failing {
        fn wake(self: Arc<Self>) {
            self.0.bump();
            panic!("a waker fails");
        }
    }
    let (sim, woken) = (Sim::new(), Counter::default());
    let waker = Arc::new(Failing(woken.clone())).into();
    let mut calls = [1, 2].map(|value| sim.peer.call(ECHO, &value).into_future());
    let mut ends = [(); 2].map(|()| Engine::shutdown(&sim.client));
    let cx = &mut Context::from_waker(&waker);
    assert!(calls.iter_mut().all(|call| call.poll_unpin(cx).is_pending()));
    assert!(ends.iter_mut().all(|end| end.poll_unpin(cx).is_pending()));
    (0..3).for_each(|_| sim.advance(ms(1)));
    assert!(woken.get() == 4 && sim.client.is_closed());
    assert_eq!(calls.map(|call| sim.finish(call).unwrap()), [1, 2]);
}
