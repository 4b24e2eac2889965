//! Arbitrary packets for one connection.

use super::connection::Connection;
use super::libfabric::PeerIndex;
use super::packet::{self, ConnectionId};
use super::slot_cache::SlotCache;
use crate::Time;

/// Each packet has a byte in front that gives its length. Nothing panics, and no bytes are made up.
pub fn packets(mut data: &[u8]) {
    let (mut connection, mut unread) =
        (Connection::new(ConnectionId(0), PeerIndex(0), Time::ZERO), 0);
    let mut cache = SlotCache::default();
    while let Some(bytes) =
        data.split_off_first().and_then(|len| data.split_off(..usize::from(*len)))
    {
        let Some((header, body)) = packet::decode(bytes) else { continue };
        connection.on_packet(header, body);
        if let packet::Body::Page(number, at) = body {
            cache.set_page(number.into(), at);
        }
        connection.on_posted(connection.room().min(bytes.len() << 12));
        unread += bytes.len() - packet::HEADER;
        let read = connection.read(&mut [0; 16]).unwrap_or(0);
        assert!(read <= unread);
        unread -= read;
    }
}

#[test]
fn mutated_packets_cause_no_panic() {
    use packet::{Body, Header};
    let (mut sample, mut bytes, at) =
        (Vec::new(), [0; 64], crate::memory::DeviceKey { key: 1, address: 2 });
    for (offset, body) in [
        (0, Body::Probe(b"name")),
        (3, Body::Data(b"late")),
        (0, Body::Data(b"not")),
        (7, Body::Page(1, at)),
        (7, Body::Home(1, b"name")),
        (7, Body::Close),
    ] {
        let len = packet::encode(
            Header { to: ConnectionId(0), offset, consumed: offset },
            body,
            &mut bytes,
        );
        sample.push(len as u8);
        sample.extend(&bytes[..len]);
    }
    crate::fuzz::mutate::run("packets", packets, &[sample], 20_000);
}
