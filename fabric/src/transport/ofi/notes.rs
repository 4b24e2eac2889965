//! What a user should know of the provider that has been opened.

use super::io::Tag;
use super::libfabric::{Attributes, Port};
use crate::TransportInfo;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

/// The spellings that libfabric takes.
fn is_true(setting: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| setting.eq_ignore_ascii_case(word))
}

/// How many peers the provider has sized its queue for, if that matters.
pub(super) fn universe_size(attrs: &Attributes) -> Option<usize> {
    attrs.provider.ends_with("rxm").then(|| setting("FI_UNIVERSE_SIZE").parse().unwrap_or(1024))
}

/// What to set in the environment, unless that has been done.
fn advice(core: &str) -> Vec<&'static str> {
    let is_cache_on =
        setting("FI_MR_CACHE_MAX_COUNT") != "0" && setting("FI_MR_CACHE_MONITOR") != "disabled";
    let unless_set = |name, note| setting(name).is_empty().then_some(note);
    let notes = match core {
        "verbs" => vec![is_cache_on.then_some(
            "its own registration cache patches libc or starts a thread, and may make keys writable; FI_MR_CACHE_MAX_COUNT=0 stops that at no cost",
        )],
        "cxi" => vec![
            (!is_cache_on).then_some(
                "with its registration cache off it pins memory for every operation; unset FI_MR_CACHE_MAX_COUNT and FI_MR_CACHE_MONITOR",
            ),
            unless_set(
                "FI_CXI_RX_MATCH_MODE",
                "a burst of messages can disable its endpoint; FI_CXI_RX_MATCH_MODE=hybrid avoids that",
            ),
        ],
        "efa" => vec![
            Some("its fabrics `efa` and `efa-direct` cannot talk, so all nodes need the same libfabric"),
            unless_set(
                "FI_EFA_MR_CACHE_ENABLE",
                "its own registration cache may patch libc or start a thread; FI_EFA_MR_CACHE_ENABLE=0 stops that",
            ),
        ],
        "opx" => vec![unless_set("FI_OPX_UUID", "two jobs can talk only if they set the same FI_OPX_UUID")],
        "psm2" | "psm3" => vec![Some(
            "it blocks, and then aborts the process, if a peer is not driven when it is first contacted",
        )],
        _ => Vec::new(),
    };
    notes.into_iter().flatten().collect()
}

pub(super) fn describe(port: &Port<Tag>, version: u32, threads: usize) -> TransportInfo {
    let attrs = port.attrs();
    let mut notes =
        vec![format!("libfabric {}.{}, domain {}", version >> 16, version & 0xffff, attrs.domain)];
    notes.push(format!("injects {} bytes", attrs.inject_size));
    notes.extend(attrs.refused.iter().map(|what| format!("it refuses {what}")));
    notes.extend(attrs.why_one_shard().map(|why| format!("it serves one shard, since {why}")));
    notes
        .extend(universe_size(attrs).map(|it| format!("FI_UNIVERSE_SIZE sizes it for {it} peers")));
    if attrs.quirks.is_fragile {
        notes.push("it crashes if it is restarted on a port that its old peers still send to; pick a new one".into());
    }
    if attrs.quirks.crashes_on_unread_packets && !is_true(&setting("FI_OFI_RXM_USE_SRX")) {
        let note = "it can crash if a message arrives as a connection closes; FI_OFI_RXM_USE_SRX=1 stops that";
        tracing::warn!(provider = attrs.provider, "{note}");
        notes.push(note.into());
    }
    notes.extend(advice(attrs.core()).into_iter().map(String::from));
    if threads > 0 {
        notes.push("it starts threads even under manual progress".into());
        tracing::warn!(
            provider = attrs.provider,
            threads,
            ?notes,
            "the provider has started threads"
        );
    }
    let (name, can_sleep) = (format!("ofi+{}", attrs.provider), port.wait_fd().is_some());
    TransportInfo { name, threads, can_sleep, notes }
}
