//! The client's commands.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use caloris::{Config, Engine, Peer, builtin};
use futures::future::{Either, select};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::Output;
use crate::service::StoreClient;

pub struct Client {
    engine: Engine,
    server: Peer,
    store: StoreClient,
    timeout: Duration,
}

/// It shows only on a terminal.
fn progress_bar(len: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:40} {bytes}/{total_bytes} {bytes_per_sec}")?;
    Ok(ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear))
}

impl Client {
    pub fn new(address: &str, timeout: Duration) -> Result<Self> {
        // For a stream, the call's timeout limits the time without progress.
        let engine = Engine::new_with(address, Config::default().call_timeout(timeout))?;
        let server = engine.peer(address)?;
        Ok(Self { store: StoreClient::new(server.clone()), engine, server, timeout })
    }

    pub fn put(&self, key: &str, path: &Path) -> Result<()> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let bar = progress_bar(file.metadata()?.len())?;
        let upload = self.engine.upload(file).on_progress(|bytes| bar.set_position(bytes));
        Ok(upload.call(|data| self.store.put(key, &data))??)
    }

    pub fn get(&self, key: &str, path: &Path) -> Result<()> {
        let bar = progress_bar(self.store.size(key).wait()??)?;
        let cannot_write = || format!("cannot write {}", path.display());
        let output = Output::create(path).with_context(cannot_write)?;
        let download =
            self.engine.download(output.file()).on_progress(|bytes| bar.set_position(bytes));
        download.call(|data| self.store.get(key, &data))??;
        output.commit().with_context(cannot_write)
    }

    pub fn list(&self) -> Result<()> {
        let mut output = std::io::stdout().lock();
        for key in self.store.list().wait()?? {
            writeln!(output, "{}", caloris::Printable(key))?;
        }
        Ok(())
    }

    pub fn remove(&self, key: &str) -> Result<()> {
        Ok(self.store.remove(key).wait()??)
    }

    /// The sending server watches the transfer's progress, and this client watches that server.
    pub fn copy(&self, to: &str, key: &str) -> Result<()> {
        let mut sending = self.store.send(key, to, &self.timeout).timeout(None).start()?;
        self.engine.block_on(async {
            loop {
                match select(&mut sending, self.engine.sleep(self.timeout / 4)).await {
                    Either::Left((outcome, _)) => return Ok(outcome??),
                    Either::Right(_) => self.server.call(builtin::PING, &0).await?,
                };
            }
        })?
    }
}
