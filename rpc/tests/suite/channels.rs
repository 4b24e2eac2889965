//! Channels of values.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use caloris::ErrorKind::*;
use caloris::{
    Bytes, Channel, Config, Engine, Error, Provider, Receiver, Request, Result, Retry, Rpc, Sender,
    Usage, simulate,
};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    many_values_arrive_in_order_in_both_directions,
    values_of_any_size_arrive_whole,
    a_service_has_channels_in_all_three_places,
);

const COUNT: Rpc<u64, Channel<(), u64>> = Rpc::new("count");
const MIRROR: Rpc<(), Channel<Bytes, Bytes>> = Rpc::new("mirror");
const KEEP: Rpc<(), Channel<u64, u64>> = Rpc::new("keep");

/// Returns how many values it has sent.
fn serve_count(engine: &Engine) -> Counter {
    let counter = Counter::default();
    let sent = counter.clone();
    let count = async move |_, end, mut numbers: Sender<u64>, _| {
        for number in 0..end {
            numbers.send(&number).await.map(|()| sent.bump())?;
        }
        Ok(())
    };
    engine.handle_channel(COUNT, count).map(|()| counter).unwrap()
}

fn serve_mirror(engine: &Engine) {
    let mirror = async |_, (), sender, receiver: Receiver<Bytes>| receiver.forward(sender).await;
    engine.handle_channel(MIRROR, mirror).unwrap();
}

type Halves = (Sender<u64>, Receiver<u64>);

/// The caller's halves, and the handler's, which has returned.
fn open_kept(sim: &Sim, timeout: Option<Duration>) -> (Halves, Halves) {
    let kept = Arc::new(Mutex::new(None));
    let slot = Arc::clone(&kept);
    let keep = async move |_, (), sender, receiver| {
        *slot.lock().unwrap() = Some((sender, receiver));
        Ok(())
    };
    sim.server.handle_channel(KEEP.replacing(), keep).unwrap();
    let callers = sim.finish(sim.peer.call(KEEP, &()).timeout(timeout).open()).unwrap();
    (callers, kept.lock().unwrap().take().unwrap())
}

fn assert_idle(sim: &Sim) {
    sim.settle();
    for engine in [&sim.client, &sim.server] {
        let mut usage = engine.statistics().usage;
        usage.connections = 0;
        assert_eq!(usage, Usage::default());
    }
}

fn many_values_arrive_in_order_in_both_directions(backend: Backend) {
    const SUM: Rpc<(), Channel<u64, u64>> = Rpc::new("sum");
    let server = Server::new(&backend);
    let len = if backend.address == "sm" { 1_000_000 } else { 50_000 };
    serve_count(&server);
    let sum = async |_, (), mut total: Sender<u64>, numbers: Receiver<u64>| {
        let fold = async |sum: u64, number| Ok(sum.wrapping_mul(3).wrapping_add(number));
        total.send(&numbers.try_fold(0, fold).await?).await
    };
    server.handle_channel(SUM, sum).unwrap();
    let (_, peer) = server.client();
    let (_, mut numbers) = peer.call(COUNT, &len).open().wait().unwrap();
    let (mut upload, mut total) = peer.call(SUM, &()).open().wait().unwrap();
    drop(peer);
    // Both halves are `Send`, and keep their engine open.
    let moved = move || {
        assert!(std::iter::from_fn(|| numbers.wait_recv().unwrap()).eq(0..len));
        (0..50_000).for_each(|number| upload.wait_send(&number).unwrap());
        upload.finish();
    };
    std::thread::spawn(moved).join().unwrap();
    let expected = (0..50_000).fold(0u64, |sum, number| sum.wrapping_mul(3).wrapping_add(number));
    assert_eq!([(); 2].map(|()| total.wait_recv().unwrap()), [Some(expected), None]);
}

fn values_of_any_size_arrive_whole(backend: Backend) {
    let server = Server::with(&backend, Config::default().max_value_bytes(4 << 20));
    serve_mirror(&server);
    let (_, peer) = server.client();
    let (mut sender, mut receiver) = peer.call(MIRROR, &()).open().wait().unwrap();
    for len in [0, 1, 1008, 1009, 65_536, 300_000, 3 << 20, 5] {
        sender.wait_send(&noise(len)[..]).unwrap();
        assert!(receiver.wait_recv().unwrap().unwrap()[..] == noise(len));
    }
    sender.wait_send(&noise(5 << 20)[..]).unwrap_err();
    fails(receiver.wait_recv(), Handler, &["`mirror`", "`max_value_bytes`"]);
}

#[caloris::service(evolving)]
trait Feed {
    #[channel]
    async fn double(&self, numbers: Receiver<u8>, doubled: Sender<u16>) -> Result<()>;
    #[channel]
    #[on(disk)]
    fn spell(&self, word: String, letters: Sender<char>) -> Result<()>;
    #[channel]
    fn watch(&self, request: Request, events: Sender<String>) -> Result<()>;
}

impl Feed for Mutex<Vec<(String, Sender<String>)>> {
    async fn double(&self, mut numbers: Receiver<u8>, mut doubled: Sender<u16>) -> Result<()> {
        while let Some(number) = numbers.recv().await? {
            doubled.send(&(u16::from(number) * 2)).await?;
        }
        Ok(())
    }

    fn spell(&self, word: String, mut letters: Sender<char>) -> Result<()> {
        word.chars().try_for_each(|letter| letters.wait_send(&letter))
    }

    fn watch(&self, request: Request, events: Sender<String>) -> Result<()> {
        self.lock().unwrap().push((request.metadata("topic").unwrap().into(), events));
        Ok(())
    }
}

fn a_service_has_channels_in_all_three_places(backend: Backend) {
    let (server, watchers) = (Server::new(&backend), Arc::new(Mutex::new(Vec::new())));
    let disk = server.thread_pool("disk", 1).unwrap();
    Arc::clone(&watchers).register(&server, Provider(0), &disk).unwrap();
    let (client, peer) = server.client();
    let feed = FeedClient::new(peer);
    let all = async {
        let (mut numbers, doubled) = feed.double().open().await?;
        numbers.send(&200).await?;
        numbers.finish();
        assert_eq!(doubled.try_collect::<Vec<_>>().await?, [400]);
        let word = "é".repeat(40_000);
        assert!(feed.spell(&word).open().await?.1.try_collect::<String>().await? == word);
        feed.watch().metadata("topic", "news").open().await
    };
    let (_, mut events) = client.block_on(all).unwrap().unwrap();
    eventually(|| !watchers.lock().unwrap().is_empty());
    let (topic, mut watcher) = watchers.lock().unwrap().pop().unwrap();
    watcher.wait_send(&topic).unwrap();
    assert_eq!(events.wait_recv().unwrap().unwrap(), "news");
    drop(events);
    drive_until(&client, || watcher.is_closed());
}

#[test]
fn each_value_leaves_at_once() {
    let sim = Sim::new();
    let tick = async |request: Request, end, mut numbers: Sender<u64>, _| {
        for number in 0..end {
            numbers.send(&number).await?;
            request.sleep(ms(300)).await?;
        }
        Ok(())
    };
    sim.server.handle_channel(COUNT, tick).unwrap();
    let began = sim.network.now();
    let times = async {
        let (_, numbers) = sim.peer.call(COUNT, &3).open().await.unwrap();
        numbers.map(|_| sim.network.now() - began).collect::<Vec<_>>().await
    };
    assert_eq!(simulate(&sim.network, times).unwrap(), [0, 300, 600].map(ms));
    assert_idle(&sim);
}

#[test]
fn a_slow_reader_slows_only_its_own_channel() {
    let sim = Sim::new();
    let sent = serve_count(&sim.server);
    let (_, slow) = sim.finish(sim.peer.call(COUNT, &u64::MAX).open()).unwrap();
    assert_eq!(sent.get(), (256 << 10) / 16);
    let quick = async { sim.peer.call(COUNT, &100_000).open().await.unwrap().1.count().await };
    assert_eq!(simulate(&sim.network, quick).unwrap(), 100_000);
    assert_eq!(sim.finish(sim.peer.call(ECHO, &1)).unwrap(), 1);
    assert_eq!(sent.get(), (256 << 10) / 16 + 100_000);
    drop(slow);
    assert_idle(&sim);
}

#[test]
fn a_stopped_caller_has_a_bounded_backlog_however_many_channels_it_has() {
    let sim = Sim::new();
    let sent = serve_count(&sim.server);
    let openings = Vec::from_iter((0..40).map(|_| sim.peer.call(COUNT, &10_000).open()));
    settle(&[&sim.server]);
    assert!(sent.get() * 24 < 3 << 20, "{}", sent.get());
    let read = |opening: caloris::Opening<_, _>| async { opening.await.unwrap().1.count().await };
    let counts = simulate(&sim.network, futures::future::join_all(openings.into_iter().map(read)));
    assert_eq!(counts.unwrap(), [10_000; 40]);
}

#[test]
fn a_handler_that_does_not_read_holds_only_a_kib() {
    let sim = Sim::new();
    let ((mut sender, _receiver), (_sender, mut receiver)) = open_kept(&sim, None);
    let mut flood = |from| {
        let sends =
            (from..).take_while(|number| sim.finish_if_ready(sender.send(number)).is_some());
        sends.count() as u64
    };
    assert_eq!(flood(0), 64);
    assert_eq!(sim.server.statistics().usage.buffered_bytes, 0);
    // The value whose send was given up still arrives, in its place.
    let read = async { (&mut receiver).take(64).count().await };
    assert_eq!(sim.finish(read), 64);
    assert!(sim.finish_if_ready(receiver.recv()).is_none());
    assert!(flood(65) > 16_000 && sim.server.statistics().usage.buffered_bytes > 0);
    assert_eq!([(); 2].map(|()| sim.finish(receiver.recv()).unwrap()), [Some(64), Some(65)]);
}

#[test]
fn dropping_any_half_tells_the_other_side() {
    let sim = Sim::new();
    let ((mut up, down), (mut to_caller, mut from_caller)) = open_kept(&sim, None);
    drop(down);
    sim.settle();
    fails(sim.finish(to_caller.send(&1)), Cancelled, &["dropped its receiver"]);
    sim.finish(up.send(&7)).unwrap();
    drop(up);
    assert_eq!(sim.finish(from_caller.recv()).unwrap(), Some(7));
    fails(sim.finish(from_caller.recv()), Cancelled, &[]);
    assert_idle(&sim);

    let ((up, _down), (_to_caller, mut from_caller)) = open_kept(&sim, None);
    drop(up);
    fails(sim.finish(from_caller.recv()), Cancelled, &["without calling `finish`"]);

    let ((mut up, mut down), (mut to_caller, from_caller)) = open_kept(&sim, None);
    drop(from_caller);
    sim.settle();
    fails(sim.finish(up.send(&1)), Cancelled, &["dropped its receiver"]);
    sim.finish(to_caller.send(&2)).unwrap();
    drop(to_caller);
    assert_eq!([(); 3].map(|()| sim.finish(down.recv()).unwrap()), [Some(2), None, None]);
}

#[test]
fn a_finished_upload_arrives_whole_even_if_its_caller_leaves_at_once() {
    let sim = Sim::new();
    let ((mut up, down), (_to_caller, from_caller)) = open_kept(&sim, None);
    up.send(&1).now_or_never().unwrap().unwrap();
    up.finish();
    drop(down);
    assert_eq!(sim.finish(from_caller.try_collect::<Vec<_>>()).unwrap(), [1]);
}

#[test]
fn a_deadline_a_shutdown_or_a_crash_tells_both_sides() {
    let ends: [(fn(&Sim), _, _); 4] = [
        (|sim| sim.advance(ms(1000)), TimedOut, TimedOut),
        (|sim| drop(sim.server.shutdown()), ShutDown, ShutDown),
        (|sim| sim.server.crash(), PeerLost, ShutDown),
        (|sim| sim.client.crash(), ShutDown, Cancelled),
    ];
    for (end, for_caller, for_handler) in ends {
        let sim = Sim::new();
        let ((mut up, mut down), (mut to_caller, mut from_caller)) =
            open_kept(&sim, Some(ms(1000)));
        sim.finish(to_caller.send(&1)).unwrap();
        sim.settle();
        end(&sim);
        assert_eq!(sim.finish(down.recv()).unwrap(), Some(1));
        fails(sim.finish(down.recv()), for_caller, &["`keep`"]);
        fails(sim.finish(up.send(&1)), for_caller, &[]);
        fails(sim.finish(from_caller.recv()), for_handler, &[]);
        fails(sim.finish(to_caller.send(&1)), for_handler, &[]);
    }
}

#[test]
fn a_handler_learns_of_a_shutdown_and_its_failure_follows_its_values() {
    let sim = Sim::new();
    let watch = async |request: Request, panics, mut numbers: Sender<u64>, _| {
        numbers.send(&1).await?;
        assert!(panics == 0, "as it was asked to");
        request.engine().shutting_down().await;
        numbers.send(&2).await?;
        Err(Error::failed(Unavailable, "try another"))
    };
    sim.server.handle_channel(COUNT, watch).unwrap();
    let open = |panics| sim.finish(sim.peer.call(COUNT, &panics).open()).unwrap().1;
    let (panicked, watching) = (open(1), open(0));
    assert!(!sim.server.is_shutting_down());
    sim.server.shutdown();
    let kinds = |all: Receiver<u64>| sim.finish(all.map_err(|why| why.kind()).collect::<Vec<_>>());
    assert_eq!(kinds(panicked), [Ok(1), Err(Handler)]);
    assert_eq!(kinds(watching), [Ok(1), Ok(2), Err(Unavailable)]);
    sim.advance(ms(1));
    assert!(sim.server.is_closed());
}

#[test]
fn a_channel_and_a_plain_call_are_not_taken_for_each_other() {
    let sim = Sim::new();
    serve_count(&sim.server);
    fails(sim.finish(sim.peer.call(COUNT, &1)), TypeMismatch, &["`open` its call"]);
    let echo = Rpc::<u64, Channel<(), ()>>::new("echo");
    fails(sim.finish(sim.peer.call(echo, &1).open()), TypeMismatch, &["not a channel"]);
    let other = Rpc::<u64, Channel<(), String>>::new("count");
    fails(sim.finish(sim.peer.call(other, &1).open()), TypeMismatch, &["differ in the type"]);
    assert_idle(&sim);
}

#[test]
fn the_values_of_a_channel_evolve() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Old {
        size: u8,
    }
    #[derive(Serialize, Deserialize)]
    struct New {
        name: Option<String>,
        size: u64,
    }
    let sim = Sim::new();
    let square = async |_, (), mut sizes: Sender<New>, mut all: Receiver<Option<New>>| {
        while let Some(Some(New { size, .. })) = all.recv().await? {
            sizes.send(&New { name: Some("new".into()), size: size * size }).await?;
        }
        Ok(())
    };
    sim.server.handle_channel(Rpc::new("square").evolving(), square).unwrap();
    let old = Rpc::<(), Channel<Old, Old>>::new("square").evolving();
    let (mut sender, mut receiver) = sim.finish(sim.peer.call(old, &()).open()).unwrap();
    [100, 3].into_iter().for_each(|size| sim.finish(sender.send(&Old { size })).unwrap());
    fails(sim.finish(receiver.recv()), TypeMismatch, &["`size`"]);
    assert_eq!(sim.finish(receiver.recv()).unwrap(), Some(Old { size: 9 }));
}

#[test]
fn opening_is_retried_and_only_it_has_the_attempts_time() {
    let sim = Sim::new();
    let silent = Engine::listen_with("sim://silent", Config::default().network(&sim.network));
    sim.network.partition(sim.client.id(), silent.as_ref().unwrap().id());
    serve_mirror(&sim.server);
    let policy = Retry::new(2).others([sim.peer.clone()]).attempt_timeout(ms(100));
    let either = sim.client.peer("sim://silent").unwrap().with_retry(policy);
    let echo = pin!(async {
        let (mut sender, mut receiver) = either.call(MIRROR, &()).open().await?;
        sim.client.sleep(ms(5000)).await?;
        sender.send(&b"late"[..]).await?;
        receiver.recv().await
    });
    assert_eq!(simulate(&sim.network, echo).unwrap().unwrap().unwrap()[..], *b"late");
}

#[test]
fn a_handler_that_refuses_at_once_opens_nothing_and_its_caller_fails_over() {
    let sim = Sim::new();
    let config = Config::default().network(&sim.network);
    let primary = Engine::listen_with("sim://primary", config).unwrap();
    // Dropping the receiver does not count as using the channel.
    let refuse = |_, _, _, _| async { Err(Error::refused(Unavailable, "catching up")) };
    primary.handle_channel(COUNT, refuse).unwrap();
    serve_count(&sim.server);
    let peer = sim.client.peer("sim://primary").unwrap();
    let refused = simulate(&sim.network, peer.call(COUNT, &2).open()).unwrap();
    assert!(!fails(refused, Unavailable, &["catching up"]).may_have_run());

    let call = peer.call(COUNT, &2).retry(Retry::new(2).others([sim.peer.clone()]));
    let numbers = async { call.open().await?.1.try_collect::<Vec<_>>().await };
    assert_eq!(simulate(&sim.network, numbers).unwrap().unwrap(), [0, 1]);
}

#[test]
fn a_receiver_that_has_waited_in_vain_can_go_on() {
    let sim = Sim::new();
    let ((_, mut receiver), (mut sender, _)) = open_kept(&sim, None);
    sim.settle();
    let began = sim.network.now();
    fails(receiver.wait_recv_timeout(ms(300)), TimedOut, &["no value"]);
    assert_eq!(sim.network.now() - began, ms(300));
    sim.finish(sender.send(&7)).unwrap();
    sim.settle();
    assert_eq!(receiver.wait_recv_timeout(Duration::ZERO).unwrap(), Some(7));
}

#[test]
fn a_call_ends_with_its_handler_even_if_the_finished_future_holds_a_half() {
    let sim = Sim::new();
    let skip = |_, (), _, values: Receiver<u64>| values.try_for_each(async |_| Ok(()));
    sim.server.handle_channel(KEEP, skip).unwrap();
    let (sender, mut receiver) = sim.finish(sim.peer.call(KEEP, &()).open()).unwrap();
    sender.finish();
    assert_eq!(sim.finish(receiver.recv()).unwrap(), None);
}

#[test]
fn a_handler_that_leaves_a_value_unsent_fails_its_call() {
    let sim = Sim::new();
    let feed = async |_, _, mut numbers: Sender<u64>, _| numbers.feed(7).await;
    sim.server.handle_channel(COUNT, feed).unwrap();
    let (_, mut numbers) = sim.finish(sim.peer.call(COUNT, &1).open()).unwrap();
    fails(sim.finish(numbers.recv()), Handler, &["values unsent"]);
}

#[test]
fn a_long_value_is_charged_only_until_it_is_decoded() {
    let sim = Sim::new();
    serve_mirror(&sim.server);
    let (mut sender, mut receiver) = sim.finish(sim.peer.call(MIRROR, &()).open()).unwrap();
    let value = Bytes::from(noise(1 << 20));
    let both = futures::future::join(sender.send(&value), receiver.recv());
    assert!(simulate(&sim.network, both).unwrap().1.unwrap() == Some(value));
    assert_eq!(sim.client.statistics().usage.buffered_bytes, 0);
}

#[test]
fn a_channel_under_the_name_of_a_streams_turn_is_refused() {
    let (sim, rpc) = (Sim::new(), caloris::raw::Rpc::new("caloris.stream.turn"));
    assert!(sim.finish(sim.peer.call_raw(&rpc, vec![0; 64]).open()).is_err());
}

#[test]
fn a_long_value_that_has_arrived_comes_before_the_handlers_failure() {
    let sim = Sim::new();
    let fail = async |_, (), mut sender: Sender<Bytes>, _| {
        for len in [100_000, 300_000] {
            sender.send(&noise(len)[..]).await?;
        }
        Err(Error::handler("that is all"))
    };
    sim.server.handle_channel(MIRROR, fail).unwrap();
    let (_, mut receiver) = sim.finish(sim.peer.call(MIRROR, &()).open()).unwrap();
    for len in [100_000, 300_000] {
        assert_eq!(sim.finish(receiver.recv()).unwrap().unwrap().len(), len);
    }
    fails(sim.finish(receiver.recv()), Handler, &["that is all"]);
}
