//! The greeting, frames, messages and descriptors, spoken over a bare socket.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use caloris::{
    Bytes, Config, Engine, Error, ErrorKind, Receiver, RemoteBulk, Request, Rpc, Sender,
};

use crate::{HELLO, PING, PONG, PREAMBLE, bytes, hex};

struct Stranger {
    socket: TcpStream,
    engine: Engine,
}

impl Stranger {
    fn connect(config: Config) -> Self {
        let engine =
            Engine::listen_with("tcp://127.0.0.1", config.shutdown_timeout(Duration::ZERO))
                .unwrap();
        engine.start_progress_thread().unwrap();
        let socket = TcpStream::connect(&engine.address().unwrap()["tcp://".len()..]).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self { socket, engine }
    }

    fn greeted() -> Self {
        let mut it = Self::connect(Config::default());
        let (id, address) = (it.id(), it.engine.address().unwrap().to_owned());
        it.send(&[PREAMBLE, HELLO].concat());
        let (frame_len, len, address) =
            (29 + address.len(), address.len(), hex(address.as_bytes()));
        it.expect(&format!("{PREAMBLE} 01 {frame_len:02x}0000 01 {id} {len:02x}00 {address}"));
        it.expect("1000 0000200000000000 0000001000000000");
        it
    }

    /// It announces every bit, and the engine answers with those that it knows.
    fn greet_with_all_features(&mut self) {
        let limits = "1000 0000200000000000 0000001000000000";
        self.send(&format!(
            "{PREAMBLE} 01 250000 00 0700000000000000 0000 {limits} ffffffffffffffff"
        ));
        self.expect(PREAMBLE);
        let known = hex(&bytes(&format!("{limits} 0f00000000000000")));
        assert!(self.expect_frame("01", "01").ends_with(&known));
    }

    fn id(&self) -> String {
        hex(&self.engine.id().to_bits().to_le_bytes())
    }

    fn send(&mut self, hex: &str) {
        self.socket.write_all(&bytes(hex)).unwrap();
    }

    fn take(&mut self, len: usize) -> String {
        let mut bytes = vec![0; len];
        self.socket.read_exact(&mut bytes).unwrap();
        hex(&bytes)
    }

    #[track_caller]
    fn expect(&mut self, expected: &str) {
        assert_eq!(self.take(bytes(expected).len()), hex(&bytes(expected)));
    }

    /// A frame of that kind, of which only the start of the body is fixed. Returns the rest.
    #[track_caller]
    fn expect_frame(&mut self, kind: &str, start: &str) -> String {
        self.expect(kind);
        let len = bytes(&self.take(3)).iter().rfold(0, |len, byte| len << 8 | usize::from(*byte));
        self.expect(start);
        self.take(len - bytes(start).len())
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.engine.shutdown();
    }
}

const NO_DEADLINE: &str = "ffffffffffffffff";

#[test]
fn a_call_a_failure_and_a_cancellation() {
    let mut it = Stranger::greeted();
    it.send(PING);
    it.expect(PONG);
    it.send(&format!(
        "03 200000  01 00 0300 06000000 a0ea272cf6a4815e 0000000000000000 {NO_DEADLINE}"
    ));
    it.expect_frame("03", "03 00 0300 06000000");

    let wait = async |request: caloris::Request, ()| request.sleep(Duration::from_secs(60)).await;
    it.engine.handle_async(Rpc::new("wait"), wait).unwrap();
    it.send(&format!(
        "03 200000  01 00 0000 06000000 a0ea272cf6a4815e 0000000000000000 {NO_DEADLINE} {PING}"
    ));
    it.expect(PONG);
    it.send("03 080000  04 00 0000 06000000");
    it.expect_frame("03", "03 01 0100 06000000");
}

#[test]
fn a_descriptor_and_transfers_that_the_peer_starts() {
    let mut it = Stranger::greeted();
    let exposed = it.engine.expose_mut(vec![1u8, 2, 3, 4]).unwrap();
    let remote = exposed.remote().slice(1..).unwrap();
    it.engine.handle(Rpc::<(), RemoteBulk>::new("lend"), move |()| remote.clone()).unwrap();
    it.send(&format!(
        "03 200000  01 00 0000 01000000 f854eda1ad709524 0000000000000000 {NO_DEADLINE}"
    ));
    let descriptor = it.expect_frame("03", &format!("02 00 0000 01000000 {}", it.id()));
    let (key, rest) = descriptor.split_at(24);
    let address = it.engine.address().unwrap();
    let expected = format!(
        "0100000000000000 0300000000000000 01 {:02x}00000000000000 {} 0000000000000000 0000000000000000",
        address.len(),
        hex(address.as_bytes())
    );
    assert_eq!(bytes(rest), bytes(&expected));

    let (place, two) = (format!("{key} 0100000000000000"), "0200000000000000");
    it.send(&format!("04 240000 0100000000000000 {place} {two}"));
    it.expect("08 0d0000 0100000000000000 01 02000000  0203  09 0a0000 0100000000000000 01 00");
    it.send(&format!("05 240000 0200000000000000 {place} {two}"));
    it.send("08 0d0000 0200000000000000 00 02000000  0808  09 0a0000 0200000000000000 00 00");
    it.expect("09 0a0000 0200000000000000 01 00");
    it.send(&format!("06 380000 0300000000000000 {key} {two} {two} {place}  0b 000000"));
    it.expect(&format!("07 100000 0300000000000000 {two}"));
    it.send("08 0d0000 0300000000000000 00 02000000  0909  09 0a0000 0300000000000000 00 00");
    it.expect("09 0a0000 0300000000000000 01 00");

    assert_eq!(exposed.take_back().unwrap(), [1, 8, 9, 9]);
    it.send(&format!("05 240000 0400000000000000 {place} {two}"));
    it.expect("0a 090000 0400000000000000 01");
    it.send("09 0a0000 0400000000000000 00 05");
    it.expect("09 0a0000 0400000000000000 01 01");
}

#[test]
fn large_arguments_and_a_large_reply() {
    let mut it = Stranger::greeted();
    it.engine.handle(Rpc::<u8, Bytes>::new("grow"), |byte| vec![byte; 70_000].into()).unwrap();
    let (key, zero) = ("010000000200000000000000", "0000000000000000");
    let descriptor =
        format!("0700000000000000 {key} {zero} 0100000000000000 00 {zero} {zero} {zero}");
    it.send(&format!(
        "03 5d0000  01 01 0000 02000000 9a62d74372ac4dfb {zero} {NO_DEADLINE} {descriptor}"
    ));
    it.expect(&format!("04 240000 0100000000000000 {key} {zero} 0100000000000000"));
    it.send("08 0d0000 0100000000000000 01 01000000  2a  09 0a0000 0100000000000000 01 00");
    it.expect("03 080000  05 00 0000 02000000");
    let reply = it.expect_frame("03", &format!("02 01 0000 02000000 {}", it.id()));
    assert_eq!(
        bytes(&reply[24..]),
        bytes(&format!("{zero} 7811010000000000 00 {zero} {zero} {zero}"))
    );
    it.send(&format!("03 080000  06 00 0000 02000000 {PING}"));
    it.expect(PONG);
    assert_eq!(it.engine.statistics().usage.exposures, 0);
}

#[test]
fn a_challenge_and_a_refusal() {
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "sixteen bytes or more").unwrap();
    let mut it = Stranger::connect(Config::default().key_file(key.path()));
    it.expect(PREAMBLE);
    assert_eq!(it.expect_frame("0c", "").len(), 64);
    it.send(&format!("{PREAMBLE} 0c 200000 {0} 0d 200000 {0}", "01".repeat(32)));
    it.expect_frame("02", &hex(b"the two sides have different keys"));
}

#[test]
fn features_a_notice_and_a_nested_call() {
    let mut it = Stranger::connect(Config::default());
    let pool = it.engine.buffer_pool(&[(1, 1)]).unwrap();
    let held = pool.try_get(1).unwrap();
    let wait = async move |request: caloris::Request, ()| {
        pool.get(1).await?;
        request.call(&request.caller(), Rpc::<(), ()>::new("wait"), &()).await
    };
    it.engine.handle_async(Rpc::new("wait"), wait).unwrap();
    it.greet_with_all_features();

    // It is nested at the first level, and has about four seconds.
    it.send("03 200000  01 0c 0000 06000000 a0ea272cf6a4815e 0000000000000000 0000000001000000");
    it.expect("03 080000  07 00 0200 06000000");
    drop(held);
    it.expect("03 080000  07 00 0000 06000000");
    it.expect_frame("03", "01 14 0000 00000000 a0ea272cf6a4815e");
}

#[test]
fn metadata_a_channel_and_a_kind_of_failure() {
    let mut it = Stranger::connect(Config::default());
    let relay = async |request: Request, (), mut down: Sender<u8>, mut up: Receiver<u8>| {
        while let Some(value) = up.recv().await? {
            down.send(&(value + 1)).await?;
        }
        drop(up);
        Err(Error::failed(ErrorKind::Unavailable, request.metadata("k").unwrap()))
    };
    it.engine.handle_channel(Rpc::new("wait"), relay).unwrap();
    it.greet_with_all_features();
    let metadata = "01000000 6b 02000000 6869 0b000000";
    it.send(&format!(
        "03 2f0000  01 c0 0000 06000000 a0ea272cf6a4815e 0000000000000000 {NO_DEADLINE} {metadata}"
    ));
    it.expect("03 080000  0a 00 0000 06000000");
    it.send("03 0c0000  0a 03 0000 06000000 01000000  03 0d0000  0a 03 0000 06000000 00000000 07");
    it.expect("03 110000  0a 02 0000 06000000 0100000000000000 08");
    it.send("03 080000  0a 05 0100 06000000  03 080000  0a 07 0100 06000000");
    it.expect("03 080000  0a 08 0000 06000000  03 0a0000  03 01 0c00 06000000 6869");
}

#[test]
fn shapes_in_both_directions() {
    let mut it = Stranger::greeted();
    it.engine.handle(Rpc::new("wait").evolving(), |value: u16| Some(value)).unwrap();
    let ours = 0xd340_a192_u32.to_le_bytes();
    it.send(&format!(
        "03 210000  01 20 0000 06000000 a0ea272cf6a4815e 11000000 22000000 {NO_DEADLINE} 07"
    ));
    it.expect(&format!("03 100000  09 00 0000 {} 10000000 05000000", hex(&ours)));
    it.expect("03 080000  08 00 0000 11000000");
    it.send("03 0c0000  09 00 0000 11000000 04000000");
    it.expect("03 0b0000  02 00 0100 06000000 01 0700");
}
