//! Settings as JSON, and Margo's converted.

use std::collections::BTreeSet;

use caloris::{Config, Engine, ErrorKind, ThreadPoolConfig, WaitStrategy};
use serde_json::{Value, json};

use crate::support::*;

fn value(config: &Config) -> Value {
    serde_json::from_str(&config.to_json()).unwrap()
}

#[test]
fn the_effective_configuration_loads_again() {
    let config = Config::default()
        .call_timeout(None)
        .stall_timeout(ms(1500))
        .wait_strategy(WaitStrategy::Sleep)
        .thread_pool("disk", 0);
    let engine = Engine::listen_with("tcp", config.ip_subnet("127")).unwrap();
    assert!(engine.address().unwrap().starts_with("tcp://127.0.0.1:"));
    engine.thread_pool("meta", ThreadPoolConfig::new(1).max_queued(9)).unwrap();
    engine.start_progress_thread().unwrap();
    let effective = value(&engine.config());
    assert_eq!(
        effective["thread_pools"]["meta"],
        json!({ "threads": 1, "cpus": [], "max_queued": 9 })
    );
    assert_eq!(
        [&effective["stall_timeout"], &effective["call_timeout"], &effective["progress_thread"]],
        [&json!("1s 500ms"), &json!(null), &json!(true)]
    );
    let as_saved_on_windows =
        format!("\u{feff}{}\r\n", engine.config().to_json().replace('\n', "\r\n"));
    assert_eq!(value(&Config::from_json(&as_saved_on_windows).unwrap()), effective);
}

#[test]
fn a_mistake_is_named_with_its_remedy() {
    for (text, says) in [
        (r#"{"call_timout": "1s"}"#, "did you mean `call_timeout`?"),
        (
            r#"{"thread_pools": {"disk": {"thread": 2}}}"#,
            "`thread_pools.disk.thread`; did you mean `threads`?",
        ),
        (
            r#"{"thread_pools": {"disk": {"threads": -2}}}"#,
            "`thread_pools.disk.threads`: invalid value",
        ),
        (
            r#"{"thread_pools": {"disk": {"max_queued": 9}}}"#,
            "`thread_pools.disk`: missing field `threads`",
        ),
        (r#"{"stall_timeout": 5}"#, "`stall_timeout`: invalid type"),
        (
            r#"{"wait_strategy": "busy"}"#,
            "`wait_strategy`: unknown variant `busy`, expected one of",
        ),
        (r#"{"window_bytes": 5}"#, "`window_bytes` must be at least"),
        (r#"{"ip_subnet": "10.300"}"#, "`ip_subnet` must be"),
        (r#"{"pin": true, "pin": false}"#, "duplicate field `pin`"),
        (r#"{"pin": true "secrecy": true}"#, "comma on line 1 column 13"),
        ("{\n# fast\n}", "line 2 column 1; a comment starts with `//`"),
        ("{/* é */ “pin”: true}", "line 1 column 10; JSON needs plain double quotes"),
        ("// Slow.\n{\n  \"pin\": 1}", "expected a boolean on line 3 column 10"),
        (r#"{"cache_bytes": "4 MiBs"}"#, r#"`cache_bytes`: invalid value: string "4 MiBs""#),
        (r#"{"cache_bytes": "99EiB"}"#, r#"expected a size, such as 4096 or "4MiB""#),
        (r#"{"cache_bytes": -1}"#, "`cache_bytes`: invalid value: integer `-1`"),
        (r#"{"margo": {}}"#, "caloris config --from-margo"),
        (&"[".repeat(100_000), "nesting depth"),
        ("", "it is empty"),
        ("[]", "JSON object"),
        (r#"{"rpc_thread_count": 8}"#, "caloris config --from-margo"),
    ] {
        fails(Config::from_json(text), ErrorKind::InvalidConfig, &[says]);
    }
}

#[test]
fn a_file_may_have_comments_and_trailing_commas() {
    let text = "// Ours.\n{ /* or not */ \"key_file\": \"a//b\", \"progress_cpus\": [0,], } // End";
    let expected = Config::default().key_file("a//b").progress_cpus([0]);
    assert_eq!(value(&Config::from_json(text).unwrap()), value(&expected));
    let margo = Config::from_margo("{ // Two.\n 'rpc_thread_count': 2, }").unwrap();
    assert_eq!(value(&margo.config), value(&Config::default().thread_pool("rpc", 2)));
    assert_eq!(value(&Config::from_margo("").unwrap().config), value(&Config::default()));
}

#[test]
fn every_size_may_have_a_unit() {
    let defaults = value(&Config::default());
    for key in defaults.as_object().unwrap().keys().filter(|key| key.ends_with("_bytes")) {
        for (size, bytes) in [("512MiB", 512 << 20), ("0.5 gib", 512 << 20), ("300MB", 300_000_000)]
        {
            let config = Config::from_json(&json!({ key: size }).to_string()).unwrap();
            assert_eq!(value(&config)[key], bytes);
        }
    }
}

#[test]
fn settings_travel_through_other_formats() {
    let config = Config::default().cache_bytes(5).thread_pool("disk", 2);
    let binary: Config = bincode::deserialize(&bincode::serialize(&config).unwrap()).unwrap();
    let json: Config = serde_json::from_value(value(&config)).unwrap();
    assert_eq!([value(&binary), value(&json)], [value(&config), value(&config)]);
}

/// The settings that differ from the defaults, and what was left out.
fn converted(margo: Value) -> (Value, Vec<String>) {
    let (converted, defaults) =
        (Config::from_margo(&margo.to_string()).unwrap(), value(&Config::default()));
    let mut changed = value(&converted.config);
    changed.as_object_mut().unwrap().retain(|key, value| defaults[key] != *value);
    (changed, converted.left_out)
}

fn pool(threads: usize, cpus: &[usize]) -> Value {
    json!({ "threads": threads, "cpus": cpus, "max_queued": null })
}

#[test]
fn margos_keys_carry_over_or_are_listed() {
    let daemon = json!({ "use_progress_thread": true, "rpc_thread_count": 8, "mercury": { "auto_sm": true, "ip_subnet": "10.1", "auth_key": "0:0:1", "stats": true } });
    let expected = json!({ "progress_thread": true, "auto_sm": true, "ip_subnet": "10.1", "auth_key": "0:0:1", "thread_pools": { "rpc": pool(8, &[]) } });
    assert_eq!(converted(daemon), (expected, vec!["mercury.stats".into()]));
    assert_eq!(
        converted(json!({ "rpc_thread_count": -1, "mercury": { "na_no_block": true } })),
        (json!({ "wait_strategy": "spin" }), vec![])
    );

    let xstream = |pool: Value| json!({ "scheduler": { "pools": [pool] } });
    let xstreams = json!([{ "name": "m0", "cpubind": 0, "scheduler": { "pools": ["meta"] } }, xstream(json!("disk")), xstream(json!(1)), xstream(json!("net"))]);
    let pools =
        json!([{ "name": "meta" }, { "name": "disk", "kind": "prio_wait" }, { "name": "net" }]);
    let apart = json!({ "progress_pool": "net", "rpc_pool": "meta", "argobots": { "pools": pools, "xstreams": xstreams } });
    let expected = json!({ "progress_thread": true, "thread_pools": { "meta": pool(1, &[0]), "disk": pool(2, &[]) } });
    assert_eq!(
        converted(apart),
        (expected, vec!["rpc_pool".into(), "argobots.pools.1.kind".into()])
    );
    fails(
        Config::from_margo(r#"{"rpc_pool": "none"}"#),
        ErrorKind::InvalidConfig,
        &["`rpc_pool`: there is no pool"],
    );
    fails(
        Config::from_margo(r#"{"mercury": {"auto_sm": 1}}"#),
        ErrorKind::InvalidConfig,
        &["`mercury.auto_sm`"],
    );
}

/// Converts `margo` with the pools `a` and `b` and these xstreams.
#[track_caller]
fn converts(mut margo: Value, xstreams: &[Value], expected: Value, left_out: &[&str]) {
    margo["argobots"] =
        json!({ "pools": [{ "name": "a" }, { "name": "b" }], "xstreams": xstreams });
    let (changed, listed) = converted(margo);
    // The order of an object's keys depends on which features of serde_json a build has.
    let listed: BTreeSet<_> =
        listed.iter().map(|key| key.trim_start_matches("argobots.")).collect();
    assert_eq!((changed, listed), (expected, left_out.iter().copied().collect()));
}

fn serving(pools: &[&str]) -> Value {
    json!({ "scheduler": { "pools": pools } })
}

fn with(mut xstream: Value, key: &str, value: impl Into<Value>) -> Value {
    xstream[key] = value.into();
    xstream
}

#[test]
fn no_converted_pool_is_without_threads() {
    converts(
        json!({ "rpc_pool": "b" }),
        &[serving(&["a", "b"]), serving(&["a"])],
        json!({ "thread_pools": { "a": pool(2, &[]), "b": pool(1, &[]) } }),
        &["rpc_pool", "xstreams.0.scheduler.pools"],
    );
    // Only the main thread serves the one, and nothing serves the other.
    converts(
        json!({}),
        &[with(serving(&["__primary__", "a"]), "name", "__primary__")],
        json!({ "thread_pools": { "a": pool(1, &[]) } }),
        &["pools.1", "xstreams.0.scheduler.pools"],
    );
    converts(
        json!({ "progress_pool": "a", "rpc_pool": "b" }),
        &[serving(&["a", "b"])],
        json!({ "progress_thread": true, "thread_pools": { "b": pool(1, &[]) } }),
        &["rpc_pool", "xstreams.0.scheduler.pools"],
    );
}

#[test]
fn every_thread_of_margos_is_converted_or_listed() {
    converts(
        json!({ "progress_pool": "a", "rpc_thread_count": -1 }),
        &[serving(&["a"]), serving(&["a"]), serving(&["a"]), serving(&["__primary__"]), json!({})],
        json!({ "progress_thread": true, "thread_pools": { "a": pool(2, &[]), "__primary__": pool(1, &[]) } }),
        &["pools.1", "xstreams.4"],
    );
    // The names that the conversion gives are taken already.
    let pools = json!([{ "name": "rpc" }, {}, { "name": "pool1" }]);
    let xstreams = [0, 1, 2].map(|pool| json!({ "scheduler": { "pools": [pool] } }));
    let margo =
        json!({ "rpc_thread_count": 4, "argobots": { "pools": pools, "xstreams": xstreams } });
    let pools = json!({ "rpc": pool(5, &[]), "pool1": pool(1, &[]), "pool1_": pool(1, &[]) });
    assert_eq!(converted(margo), (json!({ "thread_pools": pools }), vec![]));
}

#[test]
fn no_thread_is_started_for_a_key_that_margo_ignores() {
    converts(
        json!({ "progress_pool": "a", "use_progress_thread": true, "rpc_pool": "b", "rpc_thread_count": 4 }),
        &[with(serving(&["a"]), "name", "__primary__"), serving(&["b"])],
        json!({ "thread_pools": { "b": pool(1, &[]) } }),
        &["rpc_pool", "rpc_thread_count", "use_progress_thread"],
    );
}

#[test]
fn threads_keep_their_cpus_and_free_ones_stay_free() {
    let bound = |pool, cpu| with(serving(&[pool]), "cpubind", cpu);
    converts(
        json!({}),
        &[
            with(bound("a", 0), "affinity", [0, 1]),
            with(bound("a", -1), "affinity", [3, 0]),
            bound("b", 0),
            bound("b", -1),
        ],
        json!({ "thread_pools": { "a": pool(2, &[0, 3]), "b": pool(2, &[]) } }),
        &["xstreams.0.affinity.0", "xstreams.0.affinity.1", "xstreams.2.cpubind"],
    );
}

#[test]
fn cpus_that_this_host_lacks_stop_only_an_engine() {
    let xstream = with(serving(&["a"]), "cpubind", 5000);
    let argobots = json!({ "pools": [{ "name": "a" }], "xstreams": [xstream] });
    for (margo, key) in [
        (json!({ "argobots": argobots }), "`thread_pools.a.cpus`"),
        (json!({ "argobots": argobots, "progress_pool": 0 }), "`progress_cpus`"),
    ] {
        let saved = Config::from_margo(&margo.to_string()).unwrap().config.to_json();
        let engine = Engine::new_with("sm", Config::from_json(&saved).unwrap());
        fails(engine, ErrorKind::InvalidConfig, &[key, "this host has"]);
    }
}

#[test]
fn bedrocks_margo_section_is_converted() {
    let margo = json!({ "rpc_thread_count": 2, "mercury": { "stats": true } });
    let providers = json!([{ "name": "one" }, { "name": "two" }]);
    for (bedrock, left_out) in [
        (
            json!({ "margo": margo, "providers": providers }),
            &["margo.mercury.stats", "providers"][..],
        ),
        (json!({ "margo": [margo] }), &["margo.0.mercury.stats"]),
        (json!([{ "margo": margo }]), &["0.margo.mercury.stats"]),
        (
            json!({ "margo.rpc_thread_count": 2, "margo": { "mercury.stats": true } }),
            &["margo.mercury.stats"],
        ),
    ] {
        let (changed, listed) = converted(bedrock);
        assert_eq!(changed, json!({ "thread_pools": { "rpc": pool(2, &[]) } }));
        assert_eq!(listed, left_out);
    }
    for (text, says) in [
        (
            r#"{"margo": [{}, {"mercury": {"address": "tcp"}}]}"#,
            "0 is `margo.0`, 1 is `margo.1` (tcp)",
        ),
        (r#"[{"margo": {}}, {"margo": {}}]"#, "1 is `1.margo`"),
        (r#"{"margo": "margo.json"}"#, "`margo`: the settings have to be a JSON object"),
        (r#"{"margo": {"rpc_thread_count": "2"}}"#, "`margo.rpc_thread_count`: invalid type"),
    ] {
        fails(Config::from_margo(text), ErrorKind::InvalidConfig, &[says]);
    }
}

#[test]
fn the_manual_lists_every_setting_with_its_default() {
    let manual = include_str!("../../../docs/configuration.md");
    for (key, default) in value(&Config::default()).as_object().unwrap() {
        assert!(manual.contains(&format!("| `{key}` | `{default}` |")), "{key} is {default}");
    }
}

#[test]
fn a_file_overrides_only_the_keys_that_it_has() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let over = |text: &str| {
        std::fs::write(&file, text).unwrap();
        Config::default().shards(3).auto_sm(true).max_value_bytes(1000).overridden_by(&file)
    };
    let merged = over(
        "\u{feff}{ \"auto_sm\": false, // back to its default\r\n \"max_buffered_bytes\": \"2kB\", }",
    );
    let expected = Config::default().shards(3).max_value_bytes(1000).max_buffered_bytes(2000);
    assert_eq!(value(&merged.unwrap()), value(&expected));
    let name = file.path().to_str().unwrap();
    fails(over(r#"{"max_buffered_bytes": 999}"#), ErrorKind::InvalidConfig, &[name, "at least"]);
    fails(over(r#"{"shard": 1}"#), ErrorKind::InvalidConfig, &[name, "`shards`"]);
}
