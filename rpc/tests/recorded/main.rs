//! What every later release has to go on speaking and offering. None of it may be changed to make
//! a test pass; the listing of the API may only grow.

mod api;
mod shared_memory;
mod stream;
mod unlisted;

/// Pairs of hexadecimal digits; white space is ignored.
fn bytes(hex: &str) -> Vec<u8> {
    let digits: Vec<_> =
        hex.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_digit(16).unwrap() as u8).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

const PREAMBLE: &str = "63616c6f72697300 0100 0100";
/// A dialler with the id 7, no address, a window of 1 MiB, and values of up to 1 MiB.
const HELLO: &str = "01 1d0000  00 0700000000000000 0000 1000 0000100000000000 0000100000000000";
/// Call 5 of `caloris.ping`, with no deadline and the value 42.
const PING: &str = "03 280000  01 00 0000 05000000
    64f64005db08777c ebb5b873 ebb5b873 ffffffffffffffff 2a00000000000000";
const PONG: &str = "03 100000  02 00 0000 05000000 2a00000000000000";
