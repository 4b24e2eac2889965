//! Peers whose types differ.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use caloris::ErrorKind::{self, TypeMismatch};
use caloris::builtin::DESCRIBE;
use caloris::raw::{self, Dynamic, Member, Payload, Shape};
use caloris::{Bytes, Config, Engine, Provider, RemoteBulk, Result, Rpc, Value};
use serde::{Deserialize, Serialize};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    large_and_one_way_values_evolve_too,
    bytes_and_descriptors_keep_their_memory_and_their_leases,
    three_servers_are_upgraded_one_by_one_under_load,
);

macro_rules! types {
    ($($item:item)*) => {
        $(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)*
    };
}

mod old {
    use super::*;

    types! {
        pub struct Entry { pub name: String, pub size: u32, pub kind: Kind, pub dropped: Option<u8> }
        pub enum Kind { File, Link(String), #[serde(other)] Unknown }
        pub enum Fault { Missing }
    }

    pub fn entry() -> Entry {
        Entry { name: "a".into(), size: 7, kind: Kind::Link("b".into()), dropped: None }
    }

    #[caloris::service(evolving)]
    pub trait Files {
        fn stat(&self, name: String) -> Result<Entry, Fault>;
        fn count(&self) -> u8;
    }

    impl Files for () {
        fn stat(&self, name: String) -> Result<Entry, Fault> {
            Ok(Entry { name, ..entry() })
        }
        fn count(&self) -> u8 {
            1
        }
    }
}

mod new {
    use super::*;

    types! {
        pub struct Entry {
            pub kind: Kind,
            pub size: u64,
            #[serde(alias = "name")]
            pub path: String,
            #[serde(default)]
            pub tags: Vec<String>,
            pub owner: Option<u32>,
        }
        pub enum Kind { Device { major: u32 }, #[serde(alias = "Link")] Symlink(String), File }
        pub enum Fault { Full, Missing }
    }

    pub fn entry() -> Entry {
        let kind = Kind::Symlink("b".into());
        Entry { kind, size: 7, path: "a".into(), tags: vec![], owner: None }
    }

    #[caloris::service]
    pub trait Catalogue {
        #[evolving]
        #[name("Files.stat")]
        fn look_up(&self, path: String, #[serde(default)] more: u64) -> Result<Entry, Fault>;
        #[evolving]
        #[name("Files.count")]
        fn count(&self, least: Option<u8>) -> u32;
    }

    impl Catalogue for () {
        fn look_up(&self, path: String, more: u64) -> Result<Entry, Fault> {
            Ok(Entry { path, size: 7 + more, tags: vec!["new".into()], ..entry() })
        }
        fn count(&self, least: Option<u8>) -> u32 {
            least.map_or(2, u32::from)
        }
    }
}

fn rpc<A, R>() -> Rpc<A, R> {
    Rpc::new("evolving").evolving().replacing()
}

/// What a `W` arrives as for an `R`. It is the same in a reply and, but for the error, in arguments.
#[track_caller]
fn read_as<R, W>(written: W) -> Result<R>
where
    R: Value + PartialEq + Debug,
    W: Value + Clone + Sync,
{
    // Neither of these keeps shapes back.
    let sim = Sim::with(Config::default().allow_info(false).secrecy(true));
    let sent = written.clone();
    sim.server.handle(rpc(), move |()| vec![sent.clone()]).unwrap();
    let reply = sim.finish(sim.peer.call(rpc::<(), Vec<R>>(), &())).map(|mut all| all.remove(0));
    let runs = Counter::default();
    let counter = runs.clone();
    sim.server.handle(rpc(), move |all: Vec<R>| (counter.bump(), all).1).unwrap();
    match (sim.finish(sim.peer.call(rpc::<Vec<W>, Vec<R>>(), &vec![written])), &reply) {
        (Ok(echo), Ok(reply)) => assert_eq!(echo[0], *reply),
        (Err(early), Err(late)) => {
            assert!(!early.may_have_run() && runs.get() == 0 && late.may_have_run(), "{early}")
        }
        other => panic!("{other:?}"),
    }
    assert_eq!(sim.finish(sim.peer.call(ECHO, &1)).unwrap(), 1);
    reply
}

#[test]
fn fields_and_variants_match_by_name_in_both_directions() {
    assert_eq!(read_as::<new::Entry, _>(old::entry()).unwrap(), new::entry());
    let grown = new::Entry { tags: vec!["x".into()], owner: Some(1), ..new::entry() };
    assert_eq!(read_as::<old::Entry, _>(grown).unwrap(), old::entry());
    let nested = BTreeMap::from([(1u8, (Some(old::entry()), [0.5f32; 2]))]);
    let widened = BTreeMap::from([(1i64, (new::entry(), vec![0.5f64; 2]))]);
    assert_eq!(read_as::<BTreeMap<_, _>, _>(nested).unwrap(), widened);
}

#[test]
fn an_unknown_variant_fails_only_the_call_that_carries_it() {
    let missing = read_as::<Result<u8, old::Fault>, _>(Err::<u8, _>(new::Fault::Missing));
    assert_eq!(missing.unwrap(), Err(old::Fault::Missing));
    fails(read_as::<old::Fault, _>(new::Fault::Full), TypeMismatch, &["unknown variant `Full`"]);
    assert_eq!(
        read_as::<old::Kind, _>(new::Kind::Device { major: 8 }).unwrap(),
        old::Kind::Unknown
    );
}

#[test]
fn what_cannot_be_reconciled_names_the_field_and_both_types() {
    types! {
        struct Texts { name: String, size: String }
        struct Short { name: String }
    }
    let huge = new::Entry { size: 1 << 40, ..new::entry() };
    fails(read_as::<old::Entry, _>(huge), TypeMismatch, &["[0].size`", "`u64`", "`u32`"]);
    fails(read_as::<Texts, _>(old::entry()), TypeMismatch, &[".size`", "`u32`", "String`"]);
    fails(read_as::<Texts, _>(Short { name: "a".into() }), TypeMismatch, &["field `size`"]);
    fails(read_as::<u8, _>(None::<u8>), TypeMismatch, &["`None`"]);
    fails(read_as::<f32, _>(1e300), TypeMismatch, &["out of range"]);
    fails(read_as::<(u8, u8), _>((1u8, 2u8, 3u8)), TypeMismatch, &["3 elements"]);
}

#[test]
fn recursive_types_evolve() {
    types! {
        struct Before { children: Vec<Before>, size: u8 }
        struct After { size: u16, next: Option<Box<After>>, children: Vec<After> }
    }
    let tree = Before { children: vec![Before { children: vec![], size: 2 }], size: 1 };
    let after = read_as::<After, _>(tree.clone()).unwrap();
    assert_eq!((after.size, after.children[0].size), (1, 2));
    let longer = After { next: Some(after.clone().into()), ..after };
    assert_eq!(read_as::<Before, _>(longer).unwrap(), tree);
}

#[test]
fn parameters_grow_at_the_end_and_a_method_keeps_its_name() {
    let sim = Sim::new();
    old::Files::register(Arc::new(()), &sim.server, Provider(1)).unwrap();
    new::Catalogue::register(Arc::new(()), &sim.server, Provider(2)).unwrap();
    let old = old::FilesClient::new(sim.peer.clone()).at(Provider(2));
    assert_eq!(sim.finish(old.stat("a")).unwrap(), Ok(old::entry()));
    assert_eq!(sim.finish(old.count()).unwrap(), 2);
    let new = new::CatalogueClient::new(sim.peer.clone()).at(Provider(1));
    assert_eq!(sim.finish(new.look_up("a", &5)).unwrap(), Ok(new::entry()));
    assert_eq!(sim.finish(new.count(&Some(9))).unwrap(), 1);
    assert_eq!(sim.finish(new.at(Provider(2)).look_up("a", &5)).unwrap().unwrap().size, 12);

    sim.server.handle(rpc(), |(pair, third): ((u8, u8), Option<u8>)| (pair, third)).unwrap();
    let grown = sim.peer.call(rpc::<(u8, u8), ((u8, u8), Option<u8>)>(), &(1, 2));
    assert_eq!(sim.finish(grown).unwrap(), ((1, 2), None));
    sim.server.handle(rpc(), |(_, _): (u8, u8)| ()).unwrap();
    let short = sim.finish(sim.peer.call(rpc::<u8, ()>(), &1));
    fails(short, TypeMismatch, &["no parameter 2", "#[serde(default)]"]);
}

#[test]
fn both_sides_have_to_be_marked_unless_their_types_are_equal() {
    let (sim, plain) = (Sim::new(), Rpc::<u8, u8>::new("evolving"));
    sim.server.handle(rpc(), |value: u8| value).unwrap();
    assert_eq!(sim.finish(sim.peer.call(plain, &1)).unwrap(), 1);
    let other = sim.peer.call(Rpc::<u16, u8>::new("evolving"), &1);
    fails(sim.finish(other), TypeMismatch, &["if the caller too had marked"]);
    sim.server.handle(plain.replacing(), |value| value).unwrap();
    assert_eq!(sim.finish(sim.peer.call(rpc::<u8, u8>(), &1)).unwrap(), 1);
    fails(sim.finish(sim.peer.call(rpc::<u16, u8>(), &1)), TypeMismatch, &["has not marked"]);
}

#[test]
fn a_type_without_a_shape_fails_at_registration_and_says_what_to_change() {
    types! {
        #[serde(untagged)]
        enum Either { Number(u8), Text(String) }
        struct Holder { either: Either }
    }
    let sim = Sim::new();
    let registered = sim.server.handle(rpc(), |_: Holder| ());
    fails(registered, TypeMismatch, &["cannot evolve", "Either`", "use a plain struct"]);
    let call = sim.peer.call(rpc::<(), Holder>(), &());
    assert!(!fails(sim.finish(call), TypeMismatch, &["has no shape"]).may_have_run());
}

#[test]
fn a_shape_is_sent_once_and_only_if_the_types_differ() {
    /// The rounds of messages that a call takes.
    fn trips<A: Value, R: Value>(sim: &Sim, arguments: &A) -> usize {
        let call = sim.peer.call(rpc::<A, R>(), arguments).start().unwrap();
        let round = || [&sim.server, &sim.client].map(|engine| settle(&[engine]));
        let trips = (1..9).find(|_| (round(), call.has_ended()).1).unwrap();
        call.wait().map(|_| trips).unwrap()
    }
    let sim = Sim::new();
    sim.server.handle(rpc(), |entry: new::Entry| entry).unwrap();
    assert_eq!(trips::<_, new::Entry>(&sim, &new::entry()), 1);
    for _ in 0..2 {
        assert_eq!([(); 3].map(|()| trips::<_, old::Entry>(&sim, &old::entry())), [2, 1, 1]);
        sim.peer.disconnect();
        sim.settle();
        sim.finish(sim.peer.call(ECHO, &0)).unwrap();
    }
}

#[test]
fn a_request_that_waits_for_a_shape_can_be_cancelled_or_lose_its_caller() {
    for disconnects in [false, true] {
        let sim = Sim::new();
        sim.server.handle(rpc(), |_: new::Entry| -> u8 { panic!("it ran") }).unwrap();
        let call = sim.peer.call(rpc::<_, u8>(), &old::entry()).start().unwrap();
        settle(&[&sim.server]);
        assert_eq!(sim.server.statistics().usage.requests, 1);
        if disconnects {
            sim.peer.disconnect()
        } else {
            drop(call)
        }
        sim.settle();
        assert_eq!(sim.server.statistics().usage.requests, 0);
    }
}

#[test]
fn a_peer_may_send_only_so_many_shapes() {
    let sim = Sim::new();
    sim.server.handle(rpc(), |_: Option<old::Entry>| ()).unwrap();
    let call = |number: usize| {
        let field = Member::new(format!("field {number}"), Shape::U8);
        let shape = Shape::Option(Shape::Struct(vec![field]).into());
        let rpc = raw::Rpc::new("evolving").evolving(&shape, &Shape::Unit).unwrap();
        sim.finish(sim.peer.call_raw(&rpc, &[0][..]))
    };
    (0..1024).for_each(|number| drop(call(number).unwrap()));
    fails(call(1024), TypeMismatch, &["over 1024 types"]);
    call(5).unwrap();

    let deep = (0..400).fold(Shape::U8, |inner, _| Shape::Option(inner.into()));
    let wide = Shape::Struct(vec![Member::new("n".repeat(70_000), Shape::U8)]);
    for shape in [deep, wide] {
        fails(raw::Rpc::new("any").evolving(&shape, &Shape::Unit), TypeMismatch, &["64 KiB"]);
    }
}

fn large_and_one_way_values_evolve_too(backend: Backend) {
    let (server, notes) = (Server::new(&backend), Counter::default());
    let (client, peer) = server.client();
    let (disk, counter) = (server.thread_pool("disk", 1).unwrap(), notes.clone());
    server.handle_on(&disk, rpc(), |_, all: Vec<new::Entry>| Ok(all)).unwrap();
    let many = vec![old::entry(); 20_000];
    assert_eq!(peer.call(rpc::<Vec<_>, Vec<old::Entry>>(), &many).wait().unwrap(), many);
    let note = move |all: Vec<new::Entry>| all.iter().for_each(|_| counter.bump());
    server.handle(rpc(), note).unwrap();
    for len in [1, 20_000] {
        peer.notify(rpc::<Vec<Option<_>>, ()>(), &vec![Some(old::entry()); len]).wait().unwrap();
    }
    client.shutdown().wait().unwrap();
    assert_eq!(notes.get(), 20_001);
}

fn bytes_and_descriptors_keep_their_memory_and_their_leases(backend: Backend) {
    #[derive(Serialize, Deserialize)]
    struct Before {
        first: Bytes,
        second: Bytes,
        lent: RemoteBulk,
    }
    #[derive(Serialize, Deserialize)]
    struct After {
        lent: Option<RemoteBulk>,
        second: Bytes,
        first: Bytes,
    }
    let (server, token) = (Server::new(&backend), Arc::new(()));
    let kept = Arc::downgrade(&token);
    let lend = async move |request: caloris::Request, ()| {
        let exposed = request.engine().expose(noise(100_000))?;
        let (lent, bytes) = (exposed.remote(), Bytes::from(noise(1 << 20)));
        request.keep((exposed, kept.upgrade()));
        Ok(Before { first: bytes.clone(), second: bytes, lent })
    };
    server.handle_async(rpc(), lend).unwrap();
    let (client, peer) = server.client();
    let After { lent, first, second } = peer.call(rpc(), &()).wait().unwrap();
    // Both still lie in the buffer that the reply was pulled into.
    assert_eq!(second.as_ptr().addr(), first.as_ptr().addr() + first.len() + 8);
    assert!(first[..] == noise(1 << 20));
    peer.call(ECHO, &0).wait().unwrap();
    let pulled = client.pull(lent.as_ref().unwrap(), vec![0u8; 100_000]).wait().unwrap();
    assert!(pulled == noise(100_000) && Arc::strong_count(&token) == 2);
    drop(lent);
    drive_until(&client, || Arc::strong_count(&token) == 1);
}

fn three_servers_are_upgraded_one_by_one_under_load(backend: Backend) {
    if !backend.can_choose_address() {
        return;
    }
    let start = |address: &str, is_new: bool| {
        let engine = Engine::listen(address).unwrap();
        match is_new {
            true => new::Catalogue::register(Arc::new(()), &engine, Provider(0)).unwrap(),
            false => old::Files::register(Arc::new(()), &engine, Provider(0)).unwrap(),
        }
        Server::serving(engine)
    };
    let servers = [(); 3].map(|()| start(&backend.address, false));
    let addresses = servers.each_ref().map(|server| server.address().unwrap().to_owned());
    let (is_done, served) = (AtomicBool::new(false), [(); 6].map(|()| Counter::default()));
    let load = |is_new: bool| {
        let engine = Engine::new(&addresses[0]).unwrap();
        let peers = addresses.each_ref().map(|address| engine.peer(address).unwrap());
        for (index, peer) in peers.iter().enumerate().cycle().take_while(|_| !is_done.load(SeqCst))
        {
            let (old, new) = (old::FilesClient::new, new::CatalogueClient::new);
            let name = match is_new {
                true => new(peer.clone()).look_up("x", &0).wait().map(|it| it.unwrap().path),
                false => old(peer.clone()).stat("x").wait().map(|it| it.unwrap().name),
            };
            match name {
                Ok(name) => (assert_eq!(name, "x"), served[index * 2 + is_new as usize].bump()).0,
                Err(why) => {
                    use ErrorKind::{PeerLost, ShutDown, Unreachable};
                    assert!(matches!(why.kind(), PeerLost | ShutDown | Unreachable), "{why:?}")
                }
            }
        }
    };
    std::thread::scope(|scope| {
        let clients = [false, true].map(|is_new| scope.spawn(move || load(is_new)));
        let all_are_served = || {
            let before = served.each_ref().map(Counter::get);
            let has_grown = || served.iter().zip(before).all(|(now, then)| now.get() > then + 20);
            eventually(|| has_grown() || clients.iter().any(|client| client.is_finished()));
        };
        all_are_served();
        let upgraded = servers.map(|server| {
            let address = server.address().unwrap().to_owned();
            drop(server);
            let server = start(&address, true);
            all_are_served();
            server
        });
        is_done.store(true, SeqCst);
        clients.into_iter().for_each(|client| client.join().unwrap());
        drop(upgraded);
    });
}

#[test]
fn a_program_without_the_types_describes_calls_and_serves() {
    let sim = Sim::new();
    old::Files::register(Arc::new(()), &sim.server, Provider(3)).unwrap();
    let all = sim.finish(sim.peer.call(DESCRIBE, &Some("Files.stat".into()))).unwrap();
    let ([stat], name) = (&all[..], Dynamic::Str("a".into())) else { panic!("{all:?}") };
    let (takes, returns) = stat.shapes().unwrap();
    let arguments = Payload::encode_dynamic(&takes, name, 100, |_, part| Ok(part)).unwrap();
    let reply = sim.finish(sim.peer.call_raw(&stat.rpc(), arguments)).unwrap();
    let (tree, own) = (reply.decode_dynamic(&returns).unwrap(), returns.clone());
    assert!(matches!(&tree, Dynamic::Variant(name, Some(_)) if name == "Ok"));

    let answer = move |_: raw::Arguments<'_>| {
        Payload::encode_dynamic(&own, tree.clone(), 100, |_, part| Ok(part))
    };
    let rpc = raw::Rpc::new("Files.stat").evolving(&takes, &returns).unwrap();
    sim.server.handle_raw(&rpc, raw::Handler::inline(answer)).unwrap();
    let new = new::CatalogueClient::new(sim.peer.clone());
    assert_eq!(sim.finish(new.look_up("a", &0)).unwrap(), Ok(new::entry()));

    for (config, says) in [
        (Config::default().allow_info(false), "`allow_info`"),
        (Config::default().secrecy(true), "`secrecy`"),
    ] {
        let sim = Sim::with(config);
        fails(sim.finish(sim.peer.call(DESCRIBE, &None)), ErrorKind::Denied, &[says]);
    }
}

#[test]
fn a_parameter_can_depend_on_the_build() {
    #[caloris::service(evolving)]
    trait Sums {
        fn add(&self, a: u8, #[cfg(test)] b: u8, #[cfg(not(test))] c: u8) -> u8 {
            a + b
        }
    }
    impl Sums for () {}

    let sim = Sim::new();
    Sums::register(std::sync::Arc::new(()), &sim.server, caloris::Provider(0)).unwrap();
    assert_eq!(sim.finish(SumsClient::new(sim.peer.clone()).add(&2, &3)).unwrap(), 5);
}

#[test]
fn a_request_that_outlives_its_link_disturbs_no_other_links_shapes() {
    let network = caloris::sim::Network::new(1);
    let open = |address| Engine::listen_with(address, Config::default().network(&network)).unwrap();
    let server = open("sim://server");
    server.handle(Rpc::new("served").evolving(), |number: u64| number).unwrap();
    let call = |client: &Engine, name| {
        let peer = client.peer("sim://server").unwrap();
        let call = peer.call(Rpc::<u8, u64>::new(name).evolving(), &7).start().unwrap();
        turn(&server, client);
        call
    };
    // Unlike `progress`, waiting does not say that the server is ready.
    fn turn(server: &Engine, client: &Engine) {
        for engine in [client, server].repeat(20) {
            engine.block_on(engine.sleep(ms(1))).unwrap().unwrap();
        }
    }
    let gone = open("sim://gone");
    gone.peer("sim://server")
        .unwrap()
        .notify(Rpc::<u8, ()>::new("late").evolving(), &1)
        .start()
        .unwrap()
        .has_ended();
    turn(&server, &gone);
    drop(gone);
    let client = open("sim://client");
    turn(&server, &client);
    assert!(call(&client, "served").has_ended());
    server.handle(Rpc::new("late").evolving(), |_: u64| ()).unwrap();
    turn(&server, &client);
    assert!(call(&client, "served").has_ended());
}

#[test]
fn a_made_up_shape_costs_its_receiver_little() {
    let sim = Sim::new();
    let call = |shape: Shape, bytes: Vec<u8>| {
        let rpc = raw::Rpc::new("caloris.describe").evolving(&shape, &Shape::Unit)?;
        sim.finish(sim.peer.call_raw(&rpc, bytes))
    };
    let named = |len, parts| {
        Shape::Named("\x7f".repeat(len), Shape::Seq(Shape::Tuple(parts).into()).into())
    };
    fails(call(named(257, vec![]), vec![]), TypeMismatch, &["over 256 bytes"]);
    let repeating = named(256, [vec![Shape::Unit], vec![Shape::Recursion(0); 4000]].concat());
    assert!(fails(call(repeating, vec![1; 8]), TypeMismatch, &["…"]).to_string().len() < 1000);
    let extra =
        Shape::Tuple(vec![Shape::Option(Shape::Str.into()), Shape::Seq(Shape::Unit.into())]);
    let count = [&[0][..], &100_000u64.to_le_bytes()].concat();
    fails(call(extra, count), TypeMismatch, &["far more elements"]);
}

#[test]
fn a_dynamic_value_keeps_nested_options_and_cannot_loop_or_swell() {
    let encode =
        |shape: &Shape, value| Payload::encode_dynamic(shape, value, 1 << 28, |_, it| Ok(it));
    let (sim, rpc) = (Sim::new(), Rpc::<Option<Option<()>>, Option<Option<()>>>::new("same"));
    let shape = Shape::of::<Option<Option<()>>>().unwrap();
    let same = move |bytes: raw::Arguments<'_>| encode(shape, bytes.decode_dynamic(shape)?);
    sim.server.handle_raw(&rpc.into(), raw::Handler::inline(same)).unwrap();
    for value in [None, Some(None), Some(Some(()))] {
        assert_eq!(sim.finish(sim.peer.call(rpc, &value)).unwrap(), value);
    }
    let list = Shape::Named("List".into(), Shape::Option(Shape::Recursion(0).into()).into());
    fails(encode(&list, Dynamic::Int(1)), TypeMismatch, &["too deeply"]);
    let bytes = Dynamic::Numbers(Shape::U8, vec![0; 1 << 30].into());
    fails(encode(Shape::of::<[u8; 4]>().unwrap(), bytes), TypeMismatch, &["1073741824 bytes"]);
}
