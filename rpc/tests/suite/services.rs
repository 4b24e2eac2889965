//! Services, providers, sets of calls, and peers that come and go.

use std::sync::{Arc, Mutex, mpsc};

use caloris::builtin::IDENTITY;
use caloris::{Bytes, Config, Engine, ErrorKind, Provider, Request, Result, Rpc};
use futures::FutureExt;

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    a_service_hears_once_that_a_peer_has_gone,
    a_listener_on_two_transports_gives_local_peers_sm
);

#[caloris::service]
trait Notes {
    fn count(&self) -> usize;
    fn add(&self, text: String, times: usize) -> Result<(), String>;
    #[one_way]
    fn r#move(&self, bytes: Bytes);
    #[on(disk)]
    fn thread(&self) -> Result<String>;
    async fn retire(&self, request: Request, provider: Provider) -> Result<usize> {
        Ok(request.engine().remove_provider(provider))
    }
}

#[derive(Default)]
struct Notebook(Mutex<Vec<String>>);

impl Notes for Notebook {
    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn add(&self, text: String, times: usize) -> Result<(), String> {
        self.0.lock().unwrap().extend(vec![text; times]);
        if times == 0 { Err("nothing to add".into()) } else { Ok(()) }
    }

    fn r#move(&self, bytes: Bytes) {
        self.0.lock().unwrap().push(format!("{bytes:?}"));
    }

    fn thread(&self) -> Result<String> {
        Ok(std::thread::current().name().unwrap().into())
    }
}

#[test]
fn each_provider_has_its_own_state_and_pool_and_can_remove_itself() {
    let server = Server::new(&Backend::real("sm").unwrap());
    let [one, two] = [1, 2].map(|id| {
        let pool = server.thread_pool(&format!("disk{id}"), 1).unwrap();
        Arc::new(Notebook::default()).register(&server, Provider(id), &pool).unwrap();
        NotesClient::new(server.client().1).at(Provider(id))
    });
    assert_eq!(one.add("hello", &3).wait().unwrap(), Ok(()));
    assert_eq!(two.add("hello", &0).wait().unwrap(), Err("nothing to add".into()));
    two.r#move(&b"bytes"[..]).wait().unwrap();
    assert_eq!([&one, &two].map(|notes| notes.count().wait().unwrap()), [3, 1]);
    assert_eq!([&one, &two].map(|notes| notes.thread().wait().unwrap()), ["disk1-0", "disk2-0"]);
    assert_eq!(one.retire(&Provider(1)).wait().unwrap(), 5);
    fails(one.count().wait(), ErrorKind::UnknownProvider, &["`Notes.count` of provider 1"]);

    let by_hand = Rpc::<(String, usize), Result<(), String>>::new("Notes.add").at(Provider(2));
    let (_engine, peer) = server.client();
    peer.call(by_hand, &("hello".into(), 1)).wait().unwrap().unwrap();
    assert_eq!(peer.call(NotesClient::COUNT.at(Provider(2)), &()).wait().unwrap(), 2);
    server.handle(IDENTITY.at(Provider(2)), |()| "notes".into()).unwrap();
    assert_eq!(peer.call(IDENTITY.at(Provider(2)), &()).wait().unwrap(), "notes");
}

#[test]
fn a_registration_that_fails_half_way_leaves_nothing_behind() {
    let sim = Sim::new();
    let pool = sim.server.thread_pool("disk", 0).unwrap();
    sim.server.handle(NotesClient::THREAD, |()| "first".into()).unwrap();
    let notebook = Arc::new(Notebook::default());
    let result = Arc::clone(&notebook).register(&sim.server, Provider(0), &pool);
    fails(result, ErrorKind::AlreadyRegistered, &["`Notes.thread`"]);
    assert_eq!(Arc::strong_count(&notebook), 1);
    assert_eq!(sim.finish(NotesClient::new(sim.peer.clone()).thread()).unwrap(), "first");
}

#[test]
fn providers_come_and_go_while_calls_run() {
    let server = Server::new(&Backend::real("sm").unwrap());
    let (pool, notes) = (
        server.thread_pool("disk", 1).unwrap(),
        NotesClient::new(server.client().1).at(Provider(1)),
    );
    let (mut answered, mut refused) = (0, 0);
    for _ in 0..100 {
        Arc::new(Notebook::default()).register(&server, Provider(1), &pool).unwrap();
        let first = notes.thread().wait();
        let racing: Vec<_> = (0..20).map(|_| notes.thread().start().unwrap()).collect();
        server.remove_provider(Provider(1));
        for result in
            racing.into_iter().map(|call| call.wait()).chain([first, notes.thread().wait()])
        {
            match result.map_err(|error| error.kind()) {
                Ok(_) => answered += 1,
                Err(kind) => refused += usize::from(kind == ErrorKind::UnknownProvider),
            }
        }
    }
    assert!(answered >= 100 && refused >= 100 && answered + refused == 2200);
}

#[test]
fn an_old_client_calls_a_new_server_that_has_opted_out_of_the_check() {
    #[derive(serde::Serialize, serde::Deserialize)]
    enum Old {
        Read,
    }
    #[derive(serde::Serialize, serde::Deserialize)]
    enum New {
        Read,
        Append,
    }
    #[caloris::service]
    trait Files {
        fn checked(&self, _mode: New) {}
        #[unchecked]
        fn open(&self, mode: New) -> bool {
            matches!(mode, New::Read)
        }
    }
    impl Files for () {}
    let sim = Sim::new();
    Files::register(Arc::new(()), &sim.server, Provider(0)).unwrap();
    assert!(sim.finish(sim.peer.call(Rpc::<Old, bool>::new("Files.open"), &Old::Read)).unwrap());
    assert!(!sim.finish(FilesClient::new(sim.peer.clone()).open(&New::Append)).unwrap());
    fails(
        sim.finish(sim.peer.call(Rpc::<Old, ()>::new("Files.checked"), &Old::Read)),
        ErrorKind::TypeMismatch,
        &[],
    );
    let listed = sim.server.statistics().rpcs;
    assert_eq!(
        listed.iter().filter(|rpc| !rpc.is_checked).map(|rpc| &rpc.name).collect::<Vec<_>>(),
        ["Files.open"]
    );
}

#[test]
fn a_handler_on_sm_knows_its_callers_process_and_user() {
    const WHO: Rpc<Bytes, Bytes> = Rpc::new("who");
    let engine = Engine::listen("sm").unwrap();
    let myself = engine.peer(engine.address().unwrap()).unwrap();
    let expected = myself.clone();
    let who = async move |request: Request, _| {
        assert_eq!(request.caller(), expected);
        Ok(request
            .credentials()
            .map(|caller| format!("{} {}", caller.pid, caller.uid))
            .unwrap()
            .into())
    };
    engine.handle_async(WHO, who).unwrap();
    let own = format!("{} {}", std::process::id(), rustix::process::geteuid().as_raw());
    assert_eq!(myself.call(WHO, &[][..]).wait().unwrap(), own.into_bytes());
    engine.shutdown().wait().unwrap();
}

fn a_service_hears_once_that_a_peer_has_gone(backend: Backend) {
    let (server, (sender, gone)) = (Server::new(&backend), mpsc::channel());
    server.on_peer_gone(move |peer| sender.send(peer).unwrap());
    let (gate, (engine, peer)) = (Gate::on(&server), server.client());
    let _call = peer.call(GATED, &1).start().unwrap();
    drive_until(&engine, || gate.len() == 1);
    let caller = gate.take()[0].0.caller_id();
    assert!(gone.try_recv().is_err());
    peer.disconnect();
    drive_until(&engine, || gone.try_recv().is_ok_and(|peer| peer == caller));
    assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    assert!(gone.try_recv().is_err());
}

#[test]
fn a_peer_with_two_connections_has_gone_only_with_the_last() {
    let (sim, gone) = (Sim::new(), Counter::default());
    let count = gone.clone();
    sim.server.on_peer_gone(move |_| count.bump());
    sim.finish(sim.server.peer("sim://client").unwrap().call(caloris::builtin::PING, &1)).unwrap();
    sim.peer.disconnect();
    sim.settle();
    assert_eq!(gone.get(), 0);
    sim.finish(sim.peer.call(ECHO, &1)).unwrap();
    sim.client.shutdown();
    sim.advance(ms(1));
    sim.advance(ms(1));
    assert_eq!(gone.get(), 1);
}

fn a_listener_on_two_transports_gives_local_peers_sm(backend: Backend) {
    const IS_LOCAL: Rpc<(), bool> = Rpc::new("is_local");
    let server = Server::with(&backend, Config::default().auto_sm(true));
    server.handle_async(IS_LOCAL, async |request, ()| Ok(request.credentials().is_some())).unwrap();
    let ask = |address: &str| {
        Engine::new(address)
            .unwrap()
            .peer(&format!(" {address}\n"))
            .unwrap()
            .call(IS_LOCAL, &())
            .wait()
            .unwrap()
    };
    assert!(ask(server.address().unwrap()));
    let from_elsewhere = server.address().unwrap().replace("uid://", "uid://other-");
    assert_eq!(ask(&from_elsewhere), backend.address == "sm");
}

#[test]
fn a_request_that_comes_before_its_handler_waits_for_it() {
    let server = Engine::listen_with("sm", Config::default().progress_thread(true)).unwrap();
    let client = Engine::new("sm").unwrap();
    let peer = client.peer(server.address().unwrap()).unwrap();
    let (early, unknown) =
        (peer.call(ECHO, &1).start().unwrap(), peer.call(GATED, &1).start().unwrap());
    peer.call(caloris::builtin::PING, &1).wait().unwrap();
    assert!(!early.has_ended() && !unknown.has_ended());
    server.handle(ECHO, |value| value).unwrap();
    assert_eq!(early.wait().unwrap(), 1);
    server.mark_ready();
    fails(unknown.wait(), ErrorKind::UnknownRpc, &[]);
}

#[test]
fn a_set_keeps_its_window_and_gives_each_call_its_own_time() {
    let sim = Sim::new();
    let (gate, mut calls) = (Gate::on(&sim.server), sim.client.call_set(2));
    for (key, rpc) in [("dead", GATED), ("slow", GATED), ("quick", ECHO), ("late", GATED)] {
        calls.push(key, sim.peer.call(rpc, &1).timeout(ms(10)));
    }
    let mut next = || {
        let ended =
            calls.next().now_or_never().or_else(|| (sim.settle(), calls.next().now_or_never()).1);
        ended.flatten().map(|(key, result)| (key, result.is_ok()))
    };
    assert_eq!((next(), gate.len()), (None, 2));
    sim.advance(ms(6));
    let mut held = gate.take();
    held.pop().unwrap().2.reply(&1);
    assert_eq!([next(), next(), next()], [Some(("slow", true)), Some(("quick", true)), None]);
    sim.advance(ms(4));
    assert_eq!([next(), next()], [Some(("dead", false)), None]);
    sim.advance(ms(6));
    assert_eq!(next(), Some(("late", false)));
    assert!(calls.wait_next().unwrap().is_none());
}

#[test]
fn misuse_of_the_attribute_or_of_exposed_memory_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
