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

/// The name is a hash, so no key can reach outside the directory.
fn file_name(key: &str) -> String {
    format!("{:x}", Sha256::digest(key))
}

/// An object's key, and its file at the start of its bytes. `None` if the file is not an object.
fn open_object(path: &Path) -> io::Result<Option<(String, File)>> {
    // Opening a named pipe would block.
    if !path.metadata()?.is_file() {
        return Ok(None);
    }
    let (mut file, mut len) = (File::open(path)?, [0; 2]);
    match file.read_exact(&mut len) {
        Err(short) if short.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        result => result?,
    }
    let mut key = Vec::new();
    (&file).take(u16::from_le_bytes(len).into()).read_to_end(&mut key)?;
    let key = String::from_utf8(key).ok().filter(|key| path.ends_with(file_name(key)));
    Ok(key.map(|key| (key, file)))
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

    fn path(&self, key: &str) -> Outcome<PathBuf> {
        match key.len() {
            ..=MAX_KEY => Ok(self.objects.join(file_name(key))),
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
        let damaged = || StoreError::Disk(format!("the object with the key {key:?} is damaged"));
        let (_, file) = self.with_file(key, |path| open_object(&path))?.ok_or_else(damaged)?;
        let len = file.metadata()?.len() - (2 + key.len() as u64);
        Ok((file, len))
    }

    /// People and their tools leave other files among the objects, and those are passed over.
    pub fn list(&self) -> Outcome<Vec<String>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(&self.objects)? {
            let entry = entry?;
            // Such a file may not even be readable, so it is told by its name first.
            let name = entry.file_name().into_encoded_bytes();
            if name.len() != 64 || !name.iter().all(u8::is_ascii_hexdigit) {
                continue;
            }
            match open_object(&entry.path()) {
                Err(removed) if removed.kind() == io::ErrorKind::NotFound => {}
                object => keys.extend(object?.map(|(key, _)| key)),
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
