//! Metadata, interceptors, hooks and errors with a kind.

use std::sync::{Arc, Mutex};

use caloris::ErrorKind::{self, *};
use caloris::builtin::{INFO, PING};
use caloris::{
    Borrowed, Bytes, Channel, Config, Engine, Error, PeerId, Provider, RemoteStream, Request,
    Result, Retry, Rpc,
};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(metadata_travels_with_arguments_of_any_size_and_is_passed_on);

const TELL: Rpc<Bytes, (usize, String)> = Rpc::new("tell");

fn all_metadata(request: &Request) -> String {
    let mut all = Vec::from_iter(request.all_metadata().map(|(key, it)| format!("{key}={it}")));
    all.sort();
    all.join(" ")
}

fn check_token(request: &Request) -> Result<String> {
    let token = request.metadata("token").ok_or(Error::refused(Denied, "it needs a token"))?;
    assert!(token != "panic", "as it was asked to");
    Ok(format!("{token} for {} of {}", request.rpc(), request.provider()))
}

fn metadata_travels_with_arguments_of_any_size_and_is_passed_on(backend: Backend) {
    const RELAY: Rpc<(), String> = Rpc::new("relay");
    let server = Server::new(&backend);
    let tell = |request: Request, bytes: Bytes| {
        assert!(bytes[..] == noise(bytes.len()));
        Ok((bytes.len(), all_metadata(&request)))
    };
    server.handle_on(&server.thread_pool("disk", 1).unwrap(), TELL, tell).unwrap();
    let relay = async |request: Request, ()| {
        let myself = request.engine().peer(request.engine().address().unwrap())?;
        let myself = myself.with_metadata("a", "relay");
        Ok(request.call(&myself, TELL, &[][..]).metadata("c", "").await?.1)
    };
    server.handle_async(RELAY, relay).unwrap();
    let (_, plain) = server.client();
    let peer = plain.with_metadata("a", "1").with_metadata("b", "2");
    for len in [0, 65_500, 65_528, 65_529, 1 << 20] {
        let told = peer.call(TELL, &noise(len)[..]).metadata("b", "é").wait().unwrap();
        assert_eq!(told, (len, "a=1 b=é".into()));
    }
    assert_eq!(peer.call(RELAY, &()).wait().unwrap(), "a=relay b=2 c=");
    assert_eq!(plain.call(TELL, &[][..]).wait().unwrap().1, "");
    let long = peer.call(ECHO, &1).metadata("long", &"x".repeat(4096)).wait();
    assert!(!fails(long, TooLarge, &["metadata"]).may_have_run());
}

#[caloris::service]
trait Door {
    fn enter(&self, request: Request) -> String;
    fn fail(&self, kind: ErrorKind, has_run: bool) -> Result<PeerId>;
}

impl Door for () {
    fn enter(&self, request: Request) -> String {
        assert!(request.attachment::<u8>().is_none());
        request.attachment::<String>().unwrap().clone()
    }

    fn fail(&self, kind: ErrorKind, has_run: bool) -> Result<PeerId> {
        Err(if has_run { Error::failed(kind, "half done") } else { Error::refused(kind, "no") })
    }
}

#[test]
fn an_interceptor_refuses_any_rpc_or_attaches_a_value() {
    let sim = Sim::new();
    let hook = sim.server.intercept(check_token);
    sim.server.intercept(|request| Ok(request.attachment::<String>().map(String::len)));
    Arc::new(()).register(&sim.server, Provider(4)).unwrap();
    let door = DoorClient::new(sim.peer.with_metadata("token", "t")).at(Provider(4));
    assert_eq!(sim.finish(door.enter()).unwrap(), "t for Door.enter of 4");
    assert!(!fails(sim.finish(sim.peer.call(ECHO, &1)), Denied, &["a token"]).may_have_run());
    fails(sim.finish(sim.peer.call(INFO, &())), Denied, &["a token"]);
    let panicked = sim.finish(door.enter().metadata("token", "panic"));
    assert!(!fails(panicked, Handler, &["an interceptor panicked"]).may_have_run());
    hook.withdraw();
    assert_eq!(sim.finish(sim.peer.call(PING, &1)).unwrap(), 1);
}

#[test]
fn an_interceptor_runs_once_and_before_large_arguments_are_pulled() {
    let (sim, runs) = (Sim::new(), Counter::default());
    let counter = runs.clone();
    sim.server.intercept(move |request| (counter.bump(), check_token(request)).1);
    sim.server.handle(TELL, |bytes| (bytes.len(), String::new())).unwrap();
    let call = || sim.peer.call(TELL, &noise(1 << 20)[..]);
    fails(sim.finish(call()), Denied, &[]);
    assert_eq!(sim.server.statistics().traffic, Default::default());
    assert_eq!(sim.finish(call().metadata("token", "t")).unwrap().0, 1 << 20);
    assert_eq!(runs.get(), 2);
}

#[test]
fn a_streams_turns_need_no_token() {
    const PUT: Rpc<RemoteStream, usize> = Rpc::new("put");
    let engine = Engine::listen("sm").unwrap();
    let pool = engine.buffer_pool(&[(4, 1 << 20)]).unwrap();
    let put = async move |request: Request, stream| {
        Ok(request.pull_chunks(&stream, &pool).next().await?.map_or(0, |chunk| chunk.len()))
    };
    engine.handle_async(PUT, put).unwrap();
    let server = Server::serving(engine);
    let (client, peer) = server.client();
    client.intercept(|_| Err::<(), _>(Error::refused(Denied, "nobody may call a client")));
    let upload = client.upload(&b"abc"[..]).call(|it| peer.call(PUT, &it).metadata("token", "t"));
    assert_eq!(upload.unwrap(), 3);
}

#[test]
fn a_handler_chooses_a_kind_but_does_not_pass_a_nested_one_on() {
    let sim = Sim::new();
    Arc::new(()).register(&sim.server, Provider(0)).unwrap();
    let door = DoorClient::new(sim.peer.clone());
    assert!(
        !fails(sim.finish(door.fail(&Unavailable, &false)), Unavailable, &["no"]).may_have_run()
    );
    assert!(fails(sim.finish(door.fail(&Denied, &true)), Denied, &["half done"]).may_have_run());
    fails(sim.finish(door.fail(&Io, &true)), Other, &["half done"]);

    let nested = async |request: Request, _| {
        let door = DoorClient::new(request.engine().peer("sim://server")?);
        door.fail(&Unavailable, &false).within(&request).await.map(|_| 0)
    };
    sim.server.handle_async(GATED, nested).unwrap();
    assert!(fails(sim.finish(sim.peer.call(GATED, &0)), Handler, &["Door.fail"]).may_have_run());
}

#[test]
fn a_hook_sees_each_call_end_once_on_either_side() {
    const EMPTY: Rpc<(), Channel<(), ()>> = Rpc::new("empty");
    let (sim, seen) = (Sim::new(), Arc::new(Mutex::new(Vec::new())));
    let gate = Gate::on(&sim.server);
    sim.server.handle_channel(EMPTY, async |_, (), _, _| Ok(())).unwrap();
    for engine in [&sim.client, &sim.server] {
        let seen = Arc::clone(&seen);
        engine.on_call_end(move |call| {
            let (rpc, side) = (call.rpc, if call.is_incoming { "from" } else { "to" });
            let (kind, key) = (call.error.map(Error::kind), call.metadata("key").unwrap_or("-"));
            let line = format!("{rpc} {side} {} {kind:?} {:?} {key}", call.peer, call.duration);
            seen.lock().unwrap().push(line.replace("sim://", ""));
        });
    }
    sim.client.on_call_end(|_| panic!("as a hook may"));
    let take = || (sim.settle(), std::mem::take(&mut *seen.lock().unwrap())).1;

    let call = sim.peer.call(GATED, &1).metadata("key", "k").start().unwrap();
    sim.settle();
    sim.advance(ms(5));
    gate.open();
    assert_eq!(sim.finish(call).unwrap(), 1);
    assert_eq!(take(), ["gated from client None 5ms k", "gated to server None 5ms k"]);

    let call = sim.peer.call(GATED, &1).start().unwrap();
    assert!(take().is_empty());
    drop(call);
    assert_eq!(take(), ["gated to server Some(Cancelled) 0ns -"]);
    assert!(gate.take().pop().unwrap().0.is_cancelled());
    assert_eq!(take(), ["gated from client Some(Handler) 0ns -"]);

    sim.finish(sim.peer.call(EMPTY, &()).open()).unwrap();
    assert_eq!(take(), ["empty from client None 0ns -", "empty to server None 0ns -"]);
    let nobody = sim.client.peer("sim://nobody").unwrap();
    nobody.call(ECHO, &1).start().unwrap_err();
    assert_eq!(take(), ["echo to nobody Some(Unreachable) 0ns -"]);
    sim.finish(nobody.call(ECHO, &1).retry(Retry::new(2).others([sim.peer.clone()]))).unwrap();
    assert_eq!(take(), ["echo from client None 0ns -", "echo to server None 0ns -"]);
}

#[test]
fn a_peer_without_a_feature_gets_an_error_that_names_it_but_a_trace_id_is_left_out() {
    use caloris_fabric::{Endpoint, Event, Events, Settings};
    let sim = Sim::with(Config::default().spans(true));
    let mut settings = Settings::default();
    settings.hello = [1u64 << 20; 2].map(u64::to_le_bytes).concat();
    settings.network = Some(sim.network.clone());
    let mut old = Endpoint::listen(&"sim://old".parse().unwrap(), settings).unwrap();
    let peer = sim.client.peer("sim://old").unwrap();
    let with_token = peer.call(ECHO, &1).metadata("token", "t").start().unwrap();
    let opening = peer.call(Rpc::<(), Channel<(), ()>>::new("watch"), &()).open();
    let _traced = peer.call(ECHO, &1).start().unwrap();
    let (mut requests, events) = (Vec::new(), &mut Events::new());
    for _ in 0..5 {
        old.poll(sim.network.now(), events);
        requests.extend(events.iter().filter_map(|event| match event {
            Event::Message(_, bytes) => Some((bytes[1], bytes.len())),
            _ => None,
        }));
        sim.settle();
    }
    assert!(!fails(sim.finish(with_token), Unsupported, &["has no metadata"]).may_have_run());
    fails(sim.finish(opening), Unsupported, &["has no channels"]);
    assert_eq!(requests, [(0, 32 + 8)]);
}

#[test]
fn borrowed_parts_errors_and_ids_convert_and_bare_tuples_still_infer() {
    const WRITE: Rpc<(u64, Bytes), Bytes> = Rpc::new("write");
    const MIXED: Rpc<(String, Vec<u16>, ErrorKind), usize> = Rpc::new("mixed");
    let sim = Sim::new();
    sim.server.handle(WRITE, |(_, bytes)| bytes).unwrap();
    sim.server.handle(MIXED, |(text, numbers, _)| text.len() + numbers.len()).unwrap();
    assert_eq!(sim.finish(sim.peer.call(WRITE, &Borrowed((0, &b"ab"[..])))).unwrap()[..], *b"ab");
    assert_eq!(sim.finish(sim.peer.call(WRITE, &(0, "ab".into()))).unwrap()[..], *b"ab");
    assert_eq!(sim.finish(sim.peer.call(MIXED, &Borrowed(("a", &[1][..], &Io)))).unwrap(), 2);

    let in_io = || -> std::io::Result<u64> { Ok(sim.finish(sim.peer.call(GATED, &1))?) };
    sim.server.mark_ready();
    let error = in_io().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::Unsupported);
    assert_eq!(error.downcast::<Error>().unwrap().kind(), UnknownRpc);

    let json = serde_json::to_string(&(sim.server.id(), Unavailable, "Later")).unwrap();
    assert_eq!(serde_json::from_str(&json).ok(), Some((sim.server.id(), Unavailable, Other)));
}
