//! The objects on disk. Everything here blocks. docs/examples.md gives the format.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::service::{MAX_KEY, Outcome, StoreError};

const FORMAT: &str = "caloris-store 1\n";
/// Syncing as it goes keeps the last sync short, which the client sees as time without progress.
const SYNC_EVERY: usize = 64 << 20;

pub struct Directory {
    objects: PathBuf,
    incoming: PathBuf,
    /// Locked, since a second server would clear away this one's incoming files.
    _root: File,
}

/// An object that is being written. If it is dropped, it leaves nothing behind.
pub struct Draft {
    file: NamedTempFile,
    destination: PathBuf,
    unsynced: usize,
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Leaves the file at the start of the object's bytes.
fn read_key(file: &mut File) -> io::Result<String> {
    let mut len = [0; 2];
    file.read_exact(&mut len)?;
    io::read_to_string(file.take(u16::from_le_bytes(len).into()))
}

impl Directory {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(root)?;
        let (lock, format) = (File::open(root)?, root.join("FORMAT"));
        lock.try_lock().context("another server uses it")?;
        let [objects, incoming] = ["objects", "incoming"].map(|name| root.join(name));
        // An empty file is what a crash just here leaves.
        if !format.exists() || format.metadata()?.len() == 0 {
            ensure!(
                !objects.exists() && !incoming.exists(),
                "it holds `objects` or `incoming`, but is not a store"
            );
            fs::write(&format, FORMAT)?;
            File::open(&format)?.sync_all()?;
            lock.sync_all()?;
        }
        let found = fs::read_to_string(format)?;
        ensure!(
            found == FORMAT,
            "its format is {:?}, and this program knows only {:?}",
            found.trim(),
            FORMAT.trim()
        );
        if incoming.exists() {
            fs::remove_dir_all(&incoming)?;
        }
        [&objects, &incoming].into_iter().try_for_each(fs::create_dir_all)?;
        lock.sync_all()?;
        sync_folder(&root.join(".."))?;
        Ok(Self { objects, incoming, _root: lock })
    }

    /// The name is a hash, so no key can reach outside the directory.
    fn path(&self, key: &str) -> Outcome<PathBuf> {
        match key.len() {
            ..=MAX_KEY => Ok(self.objects.join(format!("{:x}", Sha256::digest(key)))),
            len => Err(StoreError::KeyTooLong(len)),
        }
    }

    fn with_file<T>(&self, key: &str, act: impl FnOnce(PathBuf) -> io::Result<T>) -> Outcome<T> {
        act(self.path(key)?).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => StoreError::NotFound(key.into()),
            _ => error.into(),
        })
    }

    pub fn create(&self, key: &str) -> Outcome<Draft> {
        let mut draft = Draft {
            destination: self.path(key)?,
            file: NamedTempFile::new_in(&self.incoming)?,
            unsynced: 0,
        };
        draft.append(&[&(key.len() as u16).to_le_bytes(), key.as_bytes()].concat())?;
        Ok(draft)
    }

    /// The object's bytes and their number. A later `put` does not change them.
    pub fn read(&self, key: &str) -> Outcome<(File, u64)> {
        let mut file = self.with_file(key, File::open)?;
        let header = 2 + read_key(&mut file)?.len() as u64;
        let len = file.metadata()?.len() - header;
        Ok((file, len))
    }

    pub fn list(&self) -> Outcome<Vec<String>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(&self.objects)? {
            match File::open(entry?.path()) {
                Err(removed) if removed.kind() == io::ErrorKind::NotFound => {}
                file => keys.push(read_key(&mut file?)?),
            }
        }
        keys.sort_unstable();
        Ok(keys)
    }

    pub fn remove(&self, key: &str) -> Outcome<()> {
        self.with_file(key, fs::remove_file)?;
        Ok(sync_folder(&self.objects)?)
    }
}

impl Draft {
    pub fn append(&mut self, bytes: &[u8]) -> Outcome<()> {
        self.file.write_all(bytes)?;
        self.unsynced += bytes.len();
        if self.unsynced >= SYNC_EVERY {
            self.unsynced = 0;
            self.file.as_file().sync_data()?;
        }
        Ok(())
    }

    /// Replaces the old object in one step. Once it returns, the new one survives a loss of power.
    pub fn commit(self) -> Outcome<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(&self.destination).map_err(|failed| failed.error)?;
        Ok(sync_folder(&self.destination.with_file_name("."))?)
    }
}
