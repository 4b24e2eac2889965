//! What the client and the server agree on.

use std::io;
use std::time::Duration;

use caloris::{RemoteStream, Request, Result};
use serde::{Deserialize, Serialize};

pub const MAX_KEY: usize = 1024;

/// The inner result is the store's own answer; the outer one fails only if the call does.
pub type Outcome<T> = Result<T, StoreError>;

#[caloris::service(evolving)]
pub trait Store {
    async fn put(&self, request: Request, key: String, data: RemoteStream) -> Result<Outcome<()>>;
    async fn get(&self, request: Request, key: String, data: RemoteStream) -> Result<Outcome<()>>;
    #[on(metadata)]
    fn size(&self, key: String) -> Result<Outcome<u64>>;
    #[on(metadata)]
    fn list(&self) -> Result<Outcome<Vec<String>>>;
    #[on(metadata)]
    fn remove(&self, key: String) -> Result<Outcome<()>>;
    /// Puts the object to the server at `to`.
    #[on(copies)]
    fn send(
        &self,
        request: Request,
        key: String,
        to: String,
        timeout: Duration,
    ) -> Result<Outcome<()>>;
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum StoreError {
    #[error("there is no object with the key {0:?}")]
    NotFound(String),
    #[error("a key has at most {MAX_KEY} bytes, and this one has {0}")]
    KeyTooLong(usize),
    #[error("the server's disk is full")]
    DiskFull,
    #[error("the server's disk failed: {0}")]
    Disk(String),
    #[error("the transfer failed: {0}")]
    Transfer(String),
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => Self::Disk(error.to_string()),
        }
    }
}

impl From<caloris::Error> for StoreError {
    fn from(error: caloris::Error) -> Self {
        Self::Transfer(error.to_string())
    }
}
