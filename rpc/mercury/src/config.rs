//! Starting an engine that behaves as Mercury's programs expect.

use std::time::Duration;

use caloris::{Config, Engine, Result, WaitStrategy};

/// Mercury has no time limits, and its programs may compute for long without driving.
const NEARLY_FOR_EVER: Duration = Duration::from_secs(24 * 3600);
/// Room for a barrier that holds 2,000 large requests of one client.
const WINDOW_BYTES: usize = 128 << 20;
/// How long Mercury waits for what is left at the end.
pub const GRACE: Duration = Duration::from_secs(5);

/// What a program has asked for.
#[derive(Default)]
pub struct Options<'a> {
    pub is_listening: bool,
    pub auto_sm: bool,
    pub never_sleeps: bool,
    pub ip_subnet: Option<&'a str>,
    pub auth_key: Option<&'a str>,
    pub eager: EagerBytes,
}

/// A bulk handle's bytes travel in a message if that stays so short. A receiver that keeps such a
/// handle sees no later change, so these must be no more than Mercury's.
#[derive(Clone, Copy)]
pub struct EagerBytes {
    pub request: usize,
    pub reply: usize,
}

impl Default for EagerBytes {
    fn default() -> Self {
        Self { request: 4096, reply: 4096 }
    }
}

/// The engine always listens, so that a third party can transfer with it.
pub fn start_engine(address: &str, options: &Options<'_>) -> Result<Engine> {
    let transport = address.split("://").next().unwrap_or_default().trim();
    let config = settings(transport, options)?;
    if options.is_listening {
        return Engine::listen_with(address, config);
    }
    // A client may name its own interface, or be given its server's whole address.
    let interface = match address.rsplit_once(':') {
        _ if transport.ends_with("sm") || transport.ends_with("shm") => transport,
        Some((host, port)) if port.trim().parse::<u16>().is_ok() => host,
        _ => address,
    };
    Engine::listen_with(interface, config.clone())
        .or_else(|_| Engine::listen_with(transport, config))
}

fn settings(transport: &str, options: &Options<'_>) -> Result<Config> {
    let mut config = Config::default()
        .call_timeout(None)
        .stall_timeout(NEARLY_FOR_EVER)
        .greeting_timeout(NEARLY_FOR_EVER)
        .shutdown_timeout(GRACE)
        .window_bytes(WINDOW_BYTES)
        .allow_info(options.is_listening)
        .auto_sm(options.auto_sm);
    // On `tcp` the kernel answers the probes of a process that computes.
    if transport != "tcp" {
        config = config.silence_timeout(NEARLY_FOR_EVER);
    }
    if options.never_sleeps {
        config = config.wait_strategy(WaitStrategy::Spin);
    }
    config = options.ip_subnet.into_iter().fold(config, Config::ip_subnet);
    config = options.auth_key.into_iter().fold(config, Config::auth_key);
    match std::env::var_os("CALORIS_MERCURY_CONFIG").filter(|path| !path.is_empty()) {
        Some(path) => config.overridden_by(path),
        None => Ok(config),
    }
}
