//! The daemon. One thread drives the network; pools do everything that touches the disk.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use caloris::{BufferPool, Config, Engine, Provider, RemoteStream, Request, Result, ThreadPool};

use crate::directory::Directory;
use crate::service::{Outcome, Store, StoreClient};

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen, such as sm or tcp://HOST:PORT
    address: String,
    /// The directory that holds the objects
    #[arg(long)]
    dir: PathBuf,
    /// Write the address to this file once ready
    #[arg(long, value_name = "FILE")]
    address_file: Option<PathBuf>,
    /// caloris's settings as JSON; the pools are `metadata`, `disk` and `copies`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How many buffers of each size the transfers share
    #[arg(long, default_value_t = 32)]
    buffers: usize,
}

struct Server {
    directory: Arc<Directory>,
    buffers: BufferPool,
    disk: ThreadPool,
}

pub fn serve(options: &Options) -> anyhow::Result<()> {
    let directory = Directory::open(&options.dir)
        .with_context(|| format!("cannot use {}", options.dir.display()))?;
    // What is doubtful in the settings is a warning through `tracing`.
    let log = tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).finish();
    let config = tracing::subscriber::with_default(log, || {
        options.config.as_ref().map_or(Ok(Config::default()), Config::load)
    })?;
    let engine = Engine::listen_with(&options.address, config)?;
    let server = Server {
        directory: Arc::new(directory),
        buffers: engine
            .buffer_pool(&[(options.buffers, 32 << 10), (options.buffers, 512 << 10)])?,
        disk: engine.thread_pool("disk", 4)?,
    };
    let (copies, metadata) = (engine.thread_pool("copies", 4)?, engine.thread_pool("metadata", 2)?);
    Arc::new(server).register(&engine, Provider(0), &metadata, &copies)?;
    options.address_file.iter().try_for_each(|file| engine.publish_address(file))?;
    println!("{}", engine.address().unwrap_or_default());
    Ok(engine.serve()?)
}

impl Server {
    async fn pull(&self, request: &Request, key: String, data: &RemoteStream) -> Outcome<()> {
        let directory = Arc::clone(&self.directory);
        let mut draft = self.disk.run(move || directory.create(&key)).await??;
        let mut chunks = request.pull_chunks(data, &self.buffers);
        loop {
            // While the disk writes one chunk, the next ones arrive.
            match chunks.next().await {
                Ok(Some(chunk)) => {
                    draft = self.disk.run(move || draft.append(&chunk).map(|()| draft)).await??
                }
                Ok(None) => return self.disk.run(|| draft.commit()).await?,
                // Removing a long file takes time too.
                Err(error) => return self.disk.run(|| drop(draft)).await.and(Err(error))?,
            }
        }
    }

    async fn push(&self, request: &Request, key: String, data: &RemoteStream) -> Outcome<()> {
        let directory = Arc::clone(&self.directory);
        let (mut file, mut left) = self.disk.run(move || directory.read(&key)).await??;
        let mut chunks = request.push_chunks(data, &self.buffers);
        while left > 0 {
            let mut chunk = chunks.buffer(left).await?;
            left -= chunk.len() as u64;
            (file, chunk) = self
                .disk
                .run(move || file.read_exact(&mut chunk).map(|()| (file, chunk)))
                .await??;
            chunks.push(chunk).await?;
        }
        Ok(chunks.finish().await?)
    }
}

impl Store for Server {
    async fn put(&self, request: Request, key: String, data: RemoteStream) -> Result<Outcome<()>> {
        Ok(self.pull(&request, key, &data).await)
    }

    async fn get(&self, request: Request, key: String, data: RemoteStream) -> Result<Outcome<()>> {
        Ok(self.push(&request, key, &data).await)
    }

    fn size(&self, key: String) -> Result<Outcome<u64>> {
        Ok(self.directory.read(&key).map(|(_, len)| len))
    }

    fn list(&self) -> Result<Outcome<Vec<String>>> {
        Ok(self.directory.list())
    }

    fn remove(&self, key: String) -> Result<Outcome<()>> {
        Ok(self.directory.remove(&key))
    }

    fn send(
        &self,
        request: Request,
        key: String,
        to: String,
        timeout: Duration,
    ) -> Result<Outcome<()>> {
        let other = StoreClient::new(request.engine().peer(&to)?);
        match self.directory.read(&key) {
            Ok((file, _)) => request
                .engine()
                .upload(file)
                .timeout(timeout)
                .call(|data| other.put(&key, &data).within(&request)),
            Err(error) => Ok(Err(error)),
        }
    }
}
