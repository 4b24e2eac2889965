//! What `cargo fuzz` runs. The tests run the same on seeded mutations of each target's samples.

pub use crate::link::fuzz::{frames, greeting};
pub use crate::transport::ofi::fuzz::packets;
pub use crate::transport::sm::fuzz::ring;
use crate::{Address, Subnet};

/// Whatever parses is printed safely, and parses again to the same.
pub fn address(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let _ = (text.parse::<Subnet>(), Address::of_peer(&text));
    let printed = text.parse::<Address>().map_or_else(
        |error| error.to_string(),
        |address| {
            assert_eq!(address.to_string().parse::<Address>().ok(), Some(address.clone()));
            address.to_string()
        },
    );
    assert!(!printed.contains(char::is_control), "{printed:?}");
}

#[cfg(test)]
pub(crate) use caloris_testing::mutate;

#[test]
fn mutated_addresses_parse_or_fail_cleanly() {
    let samples = [
        "uid://host#sm://name#tcp://[::1]:7000",
        "sm:///run/a.sock#sim://x",
        "ofi+verbs;ofi_rxm://mlx5_0/ib0:5000#verbs",
        "ofi+cxi://0x01ab#na+sm#tcp://10.0.0.1",
        "10.1.0.0/16",
    ];
    mutate::run("address", address, &samples.map(Vec::from), 50_000);
}
