//! What `cargo fuzz` runs. The tests run the same on seeded mutations of each target's samples.

use std::collections::BTreeMap;
use std::time::Duration;

use caloris_fabric::{Endpoint, Event, Events};
use serde::{Deserialize, Serialize};

use crate::codec::{self, Depth, Role, decode, encode};
use crate::sim::Network;
use crate::wire::Received;
use crate::{Bytes, Config, Engine, Error, RemoteBulk, Rpc, Usage};

const DEPTH: Depth = Depth(128);
const LIMIT: usize = usize::MAX;
const ECHO: Rpc<Bytes, Bytes> = Rpc::new("echo").unchecked();
const SLOW: Rpc<Bytes, RemoteBulk> = Rpc::new("slow").evolving();

fn assert_printable(error: &Error) {
    assert!(!error.to_string().contains(char::is_control), "{:?}", error.to_string());
}

/// Whatever loads, as caloris's settings or as Margo's, prints as something that loads to the same.
pub fn config(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    for loaded in
        [Config::from_json(&text), Config::from_margo(&text).map(|converted| converted.config)]
    {
        match loaded.map(|config| config.to_json()) {
            Ok(json) => assert_eq!(Config::from_json(&json).unwrap().to_json(), json),
            Err(error) => assert_printable(&error),
        }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Anything {
    Pair(Box<Self>, Box<Self>),
    Named { children: BTreeMap<String, Self> },
    List(Vec<Self>),
    Units(Vec<()>),
    Swollen(Vec<Option<[[u64; 32]; 32]>>),
    Plain(Option<(char, bool, Bytes, i128, Duration, std::net::IpAddr)>),
}

/// Decoding ends soon, within the stack and the memory, and what it gives survives a round trip.
pub fn codec(data: &[u8]) {
    match decode::<Anything>(data, DEPTH) {
        Ok(value) => assert_eq!(
            decode::<Anything>(
                &encode::<Anything>(&value, LIMIT).unwrap().into_pieces().concat(),
                DEPTH
            )
            .unwrap(),
            value
        ),
        Err(error) => assert_printable(&error),
    }
}

/// A shape, behind two bytes that give its length, and a value. Whatever the shape says, decoding ends
/// soon, and a tree that it gives encodes again or fails cleanly.
pub fn shapes(data: &[u8]) {
    let Some((len, rest)) = data.split_first_chunk() else { return };
    let Some((shape, value)) = rest.split_at_checked(u16::from_le_bytes(*len).into()) else {
        return;
    };
    let (Ok(shape), value) = (codec::shape_from_bytes(shape), Received::copy(value)) else {
        return;
    };
    assert!(!shape.to_string().contains(char::is_control) && shape.fingerprint() != 0);
    let encode = |tree| codec::encode_dynamic(&shape, tree, LIMIT, &mut |_, part| Ok(part));
    let written = Some(&shape);
    let errors = [
        codec::decode_received::<Anything>(&value, written, Role::Other, DEPTH).err(),
        codec::decode_received::<(Anything, Option<u8>)>(&value, written, Role::Arguments, DEPTH)
            .err(),
        codec::decode_dynamic(&value, &shape, DEPTH).and_then(encode).err(),
    ];
    errors.iter().flatten().for_each(assert_printable);
}

fn on_sim(network: &Network, address: &str) -> Engine {
    let config =
        Config::default().network(network).max_value_bytes(1 << 20).max_buffered_bytes(4 << 20);
    Engine::listen_with(address, config).unwrap()
}

fn settle(engines: &[&Engine]) {
    let round = || engines.iter().filter(|engine| engine.progress(Duration::ZERO).unwrap()).count();
    assert!((0..10_000).any(|_| round() + round() == 0), "the engines never come to rest");
}

/// A descriptor, however forged, reaches only exposed bytes, and writes only to writable ones.
pub fn descriptor(data: &[u8]) {
    let Ok(remote) = decode::<RemoteBulk>(data, DEPTH) else { return };
    let network = Network::new(1);
    let [owner, holder] = ["sim://owner", "sim://holder"].map(|name| on_sim(&network, name));
    let read_only = owner.expose(vec![1u8; 5000]).unwrap();
    let _writable = owner.expose_mut(vec![2u8; 100]).unwrap();
    let part = remote.slice(remote.len() / 3..).unwrap();
    let len = part.len().min(80) as usize;
    let pull = holder.pull(&part, vec![0u8; len]).len(len).start();
    let push = holder.push(&remote, vec![2u8; len]).start();
    settle(&[&owner, &holder]);
    if let Ok(pulled) = pull.and_then(|pull| pull.wait()) {
        let is_carried = data.windows(len.max(1)).any(|window| window == pulled);
        assert!(is_carried || pulled == vec![1; len] || pulled == vec![2; len]);
    }
    push.and_then(|push| push.wait())
        .err()
        .into_iter()
        .for_each(|error| assert_printable(error.error()));
    assert!(read_only.take_back() == [1; 5000]);
}

/// Each message has a byte in front that gives its length. When their sender goes, nothing is left.
pub fn messages(mut data: &[u8]) {
    let (network, events) = (Network::new(1), &mut Events::new());
    let engine = on_sim(&network, "sim://engine");
    engine.handle(ECHO, |bytes| bytes).unwrap();
    let lend = async |request: crate::Request, _| {
        request.sleep(Duration::from_millis(1)).await?;
        let exposed = request.engine().expose(vec![0u8; 10])?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok(remote)
    };
    engine.handle_async(SLOW, lend).unwrap();
    let settings = engine.config().for_fabric().unwrap();
    let mut vandal = Endpoint::listen(&"sim://vandal".parse().unwrap(), settings).unwrap();
    let (peer, large) = (engine.peer("sim://vandal").unwrap(), vec![0; 70_000]);
    let calls = [&large[..1], &large[..]].map(|bytes| peer.call(ECHO, bytes).start().unwrap());
    let one_way = peer.notify(Rpc::<Bytes, ()>::new("note"), &large[..]).start().unwrap();
    let mut link = None;
    loop {
        vandal.poll(network.now(), events);
        link = link.or(events
            .iter()
            .find_map(|event| if let Event::Opened(link, _) = event { Some(link) } else { None }));
        settle(&[&engine]);
        let Some(link) = link else { continue };
        let Some(message) =
            data.split_off_first().and_then(|len| data.split_off(..usize::from(*len)))
        else {
            break;
        };
        let _ = vandal.send(link, &[message]);
        network.advance(Duration::from_micros(400));
    }
    drop(vandal);
    for _ in 0..2 {
        network.advance(Duration::from_secs(1));
        settle(&[&engine]);
    }
    calls
        .into_iter()
        .filter_map(|call| call.wait().err())
        .for_each(|error| assert_printable(&error));
    drop(one_way);
    assert_eq!(engine.statistics().usage, Usage::default());
}

#[cfg(test)]
use caloris_testing::mutate;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Time;
    use crate::wire::{
        CallId, Message, Nesting, Options, ReplyFlags, RequestHeader, Resource, ShapeNumber,
        TimeLeft,
    };
    use crate::{ErrorKind, ThreadPoolConfig};

    #[test]
    fn mutated_settings_load_or_fail_cleanly() {
        let own = Config::default()
            .thread_pool("disk", ThreadPoolConfig::new(2).cpus([0]).max_queued(3))
            .to_json();
        let margo = r#"{"use_progress_thread":true,"rpc_thread_count":4,"progress_timeout_ub_msec":0,
            "rpc_pool":"a","progress_pool":1,"mercury":{"auto_sm":true,"ip_subnet":"10.1","na_no_block":true},
            "argobots":{"pools":[{"name":"a"},{"name":"b"}],"xstreams":[{"affinity":[0],"cpubind":0,"scheduler":{"pools":[0,"b"]}}]}}"#;
        mutate::run(
            "config",
            config,
            &[own.into(), margo.into(), br#"{"call_timeout":"1h 5ms"}"#.into()],
            10_000,
        );
    }

    fn value() -> Vec<u8> {
        use Anything::*;
        let plain =
            Plain(Some(('é', true, "bytes".into(), -1, Duration::MAX, [10, 0, 0, 1].into())));
        let named =
            Named { children: [("a".into(), plain), ("b".into(), Units(vec![(); 3]))].into() };
        let value = Pair(named.into(), List(vec![Swollen(vec![None; 2])]).into());
        encode::<Anything>(&value, LIMIT).unwrap().tail().to_vec()
    }

    #[test]
    fn mutated_values_decode_or_fail_cleanly() {
        mutate::run("codec", codec, &[value()], 3000);
    }

    #[test]
    fn mutated_shapes_decode_their_values_or_fail_cleanly() {
        let sample = |shape: crate::Result<_>, value: &[u8]| {
            let shape = codec::shape_to_bytes(shape.unwrap()).unwrap();
            [&(shape.len() as u16).to_le_bytes(), &shape[..], value].concat()
        };
        let samples = [
            sample(codec::shape_of::<Anything>(), &value()),
            sample(codec::shape_of::<(RemoteBulk, ())>(), &descriptors()[2]),
        ];
        mutate::run("shapes", shapes, &samples, 10_000);
    }

    fn descriptors() -> [Vec<u8>; 3] {
        let owner = on_sim(&Network::new(1), "sim://owner");
        let (read_only, writable) =
            (owner.expose(vec![1u8; 5000]).unwrap(), owner.expose_mut(vec![2u8; 100]).unwrap());
        [read_only.remote(), writable.remote(), owner.expose(vec![3u8; 9]).unwrap().remote()]
            .map(|remote| encode::<RemoteBulk>(&remote, LIMIT).unwrap().tail().to_vec())
    }

    #[test]
    fn mutated_descriptors_gain_nothing() {
        mutate::run("descriptor", descriptor, &descriptors(), 5000);
    }

    #[test]
    fn mutated_messages_cost_only_their_connection() {
        let ([descriptor, _, carried], value) =
            (descriptors(), encode::<Bytes>(&b"value"[..], LIMIT).unwrap().tail().to_vec());
        let request = |call, rpc, is_large, is_one_way| RequestHeader {
            call: CallId(call),
            rpc,
            fingerprints: Default::default(),
            time_left: TimeLeft::until(Time::ZERO + Duration::from_millis(3), Time::ZERO),
            is_one_way,
            nesting: if is_one_way { Nesting::LAST } else { Nesting::NONE },
            is_large,
            options: Options::EVOLVING,
        };
        let shape = codec::shape_to_bytes(codec::shape_of::<String>().unwrap()).unwrap();
        let mut sample = Vec::new();
        for message in [
            Message::Request(request(0, ECHO.untyped().name.id, false, true), &value),
            Message::Request(request(1, SLOW.untyped().name.id, false, false), &value),
            Message::Request(request(2, SLOW.untyped().name.id, true, false), &descriptor),
            Message::Shape(0, &shape),
            Message::ShapeWanted(codec::publish_type::<Bytes>().unwrap()),
            Message::Cancel(CallId(2)),
            Message::Waiting(CallId(1), Some(Resource::Budget)),
            Message::Fetched(CallId(1)),
            Message::Reply(
                CallId(0),
                ReplyFlags { is_large: true, lends: true, shape: ShapeNumber(1) },
                &carried,
            ),
            Message::Failure {
                call: CallId(1),
                kind: ErrorKind::Handler,
                may_have_run: true,
                text: b"\x1b",
            },
            Message::Release(CallId(1)),
            Message::Reply(CallId(2), ReplyFlags::default(), &[]),
        ] {
            let bytes = message.encode(|parts| parts.concat());
            sample.push(bytes.len() as u8);
            sample.extend(bytes);
        }
        mutate::run("messages", messages, &[sample], 5000);
    }
}
