//! `caloris serve`.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use caloris::{Config, Engine};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGINT, SIGTERM};

/// The engine waits in its own way, which is faster, until it has been idle for this long.
const BUSY: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen, such as sm or tcp://HOST:PORT
    address: String,
    /// A JSON file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Write the address to this file once ready, and remove it at the end
    #[arg(long, value_name = "FILE")]
    address_file: Option<PathBuf>,
    /// Let peers shut the server down
    #[arg(long)]
    allow_shutdown: bool,
}

pub fn serve(options: &Options) -> Result<()> {
    let config = options.config.as_deref().map_or(Ok(Config::default()), crate::config::load)?;
    // The flag is for a busy server, and the socket wakes an idle one.
    let (is_signalled, (signals, handler_end)) =
        (Arc::new(AtomicBool::new(false)), UnixStream::pair()?);
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&is_signalled))?;
        signal_hook::low_level::pipe::register(signal, handler_end.try_clone()?)?;
    }
    let engine = Engine::listen_with(
        &options.address,
        if options.allow_shutdown { config.allow_shutdown(true) } else { config },
    )?;
    crate::check::service::offer(&engine)?;
    if let Some(path) = options.address_file.clone() {
        engine.publish_address(&path)?;
        engine.on_close(|| drop(std::fs::remove_file(path)));
    }
    writeln!(
        std::io::stdout(),
        "{}",
        engine.address().context("a listening engine has an address")?
    )?;

    let (has_ended, ends) = UnixStream::pair()?;
    engine.on_close(|| drop(ends));
    engine.mark_ready();
    let drives = !engine.info().progress_thread;
    while !is_signalled.load(Relaxed) && !engine.is_closed() {
        let mut watched =
            vec![PollFd::new(&signals, PollFlags::IN), PollFd::new(&has_ended, PollFlags::IN)];
        if !drives {
            let _ = poll(&mut watched, None);
        } else if !engine.progress(BUSY)? {
            watched.push(PollFd::new(&engine, PollFlags::IN));
            let _ = poll(
                &mut watched,
                engine.prepare_wait().and_then(|span| Timespec::try_from(span).ok()).as_ref(),
            );
            engine.finish_wait();
        }
    }
    Ok(engine.shutdown().wait()?)
}
