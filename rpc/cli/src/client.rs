//! The commands that call a server.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use caloris::builtin::{DESCRIBE, INFO, PING, SHUTDOWN};
use caloris::raw::Description;
use caloris::{Config, Engine, ErrorKind, Info, Peer};

#[derive(clap::Args)]
pub struct Server {
    /// The server's address
    address: String,
    /// How long each call may take
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Send this with each call; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    metadata: Vec<(String, String)>,
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it has no `=`")
}

/// The peer's RPCs of that name, or all.
pub fn describe(peer: &Peer, name: Option<&str>) -> Result<Vec<Description>> {
    match peer.call(DESCRIBE, &name.map(String::from)).wait() {
        Err(why) if why.kind() == ErrorKind::UnknownRpc => {
            bail!("{peer} runs caloris 0.1.0, which does not tell its types")
        }
        outcome => Ok(outcome?),
    }
}

impl Server {
    pub fn peer(&self) -> Result<Peer> {
        let engine = Engine::new_with(&self.address, Config::default().call_timeout(self.timeout))?;
        let with = |peer: Peer, (key, value): &(String, String)| peer.with_metadata(key, value);
        Ok(self.metadata.iter().fold(engine.peer(&self.address)?, with))
    }

    pub fn ping(&self, count: u32) -> Result<String> {
        let peer = self.peer()?;
        let round_trip = |value: u32| {
            let started = Instant::now();
            ensure!(
                peer.call(PING, &u64::from(value)).wait()? == u64::from(value),
                "{peer} answered with another number"
            );
            Ok(started.elapsed())
        };
        let connecting = round_trip(0)?;
        let mut times = (1..=count).map(round_trip).collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        let [min, p50, p99, max] =
            [0, 50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        Ok(format!(
            "{peer}: connected in {connecting:.1?}\n{count} round trips: min {min:.1?}, p50 {p50:.1?}, p99 {p99:.1?}, max {max:.1?}\n"
        ))
    }

    pub fn info(&self) -> Result<Info> {
        Ok(Info::from_json(&self.peer()?.call(INFO, &()).wait()?)?)
    }

    pub fn shutdown(&self) -> Result<String> {
        let peer = self.peer()?;
        peer.call(SHUTDOWN, &()).wait()?;
        Ok(format!("{peer} is shutting down\n"))
    }
}
