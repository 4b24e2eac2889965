//! Settings as JSON, and Margo's converted.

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
        (r#"{"pin": true,}"#, "trailing comma"),
        ("{\n// fast\n}", "line 2 column 1; JSON has no comments"),
        ("", "it is empty"),
        ("[]", "JSON object"),
        (r#"{"rpc_thread_count": 8}"#, "caloris config --from-margo"),
    ] {
        fails(Config::from_json(text), ErrorKind::InvalidConfig, &[says]);
    }
}

/// The settings that differ from the defaults, and what was left out.
fn converted(margo: Value) -> (Value, Vec<String>) {
    let (converted, defaults) =
        (Config::from_margo(&margo.to_string()).unwrap(), value(&Config::default()));
    let mut changed = value(&converted.config);
    changed.as_object_mut().unwrap().retain(|key, value| defaults[key] != *value);
    (changed, converted.left_out)
}

#[test]
fn margos_keys_carry_over_or_are_listed() {
    let pool =
        |threads, cpus: &[usize]| json!({ "threads": threads, "cpus": cpus, "max_queued": null });
    let daemon = json!({ "use_progress_thread": true, "rpc_thread_count": 8, "mercury": { "auto_sm": true, "ip_subnet": "10.1", "stats": true } });
    let expected = json!({ "progress_thread": true, "auto_sm": true, "ip_subnet": "10.1", "thread_pools": { "rpc": pool(8, &[]) } });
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

#[test]
fn the_manual_lists_every_setting_with_its_default() {
    let manual = include_str!("../../../docs/configuration.md");
    for (key, default) in value(&Config::default()).as_object().unwrap() {
        assert!(manual.contains(&format!("| `{key}` | `{default}` |")), "{key} is {default}");
    }
}
