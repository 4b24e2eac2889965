//! One program for all the targets. `TARGET` chooses which.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("TARGET").as_deref() {
    Ok("address") => caloris_fabric::fuzz::address,
    Ok("greeting") => caloris_fabric::fuzz::greeting,
    Ok("frames") => caloris_fabric::fuzz::frames,
    Ok("packets") => caloris_fabric::fuzz::packets,
    Ok("ring") => caloris_fabric::fuzz::ring,
    Ok("config") => caloris::fuzz::config,
    Ok("codec") => caloris::fuzz::codec,
    Ok("shapes") => caloris::fuzz::shapes,
    Ok("descriptor") => caloris::fuzz::descriptor,
    Ok("messages") => caloris::fuzz::messages,
    _ => panic!("set TARGET to the name of a folder in the corpus"),
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| TARGET(data));
