//! The ids that a class knows, with their functions and their data.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use caloris::{margo, raw};
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::abi::{HandlerFn, Opaque, ProcFn, UserData};
use crate::code::{Code, Result};

#[derive(Clone, Copy)]
pub struct Functions {
    pub input: Option<ProcFn>,
    pub output: Option<ProcFn>,
    pub handler: Option<HandlerFn>,
}

/// Handles keep it after it has been removed.
pub struct Registration {
    pub id: u64,
    pub rpc: raw::Rpc,
    functions: Mutex<Functions>,
    is_one_way: AtomicBool,
    is_removed: AtomicBool,
}

#[derive(Default)]
pub struct Registry {
    entries: Mutex<HashMap<u64, Entry>>,
    /// Held while an id is added or removed, here and in the engine, so that the two agree.
    changing: Mutex<()>,
}

struct Entry {
    registration: Arc<Registration>,
    data: UserData,
}

impl Registration {
    pub fn functions(&self) -> Functions {
        *self.functions.lock()
    }

    pub fn is_one_way(&self) -> bool {
        self.is_one_way.load(Relaxed)
    }

    pub fn set_one_way(&self, is_one_way: bool) {
        self.is_one_way.store(is_one_way, Relaxed);
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }
}

impl Registry {
    /// `serve` gives it a handler in the engine.
    pub fn add(
        &self,
        id: u64,
        functions: Functions,
        serve: impl FnOnce(&Arc<Registration>) -> Result,
    ) -> Result {
        let _changing = self.changing.lock();
        let mut entries = self.entries.lock();
        let entry = entries.entry(id).or_insert_with(|| {
            let (rpc, functions) = (margo::raw_rpc(id), Mutex::new(functions));
            let (is_one_way, is_removed) = Default::default();
            let registration = Registration { id, rpc, functions, is_one_way, is_removed };
            Entry { registration: Arc::new(registration), data: UserData::NONE }
        });
        let registration = Arc::clone(&entry.registration);
        drop(entries);
        *registration.functions.lock() = functions;
        serve(&registration)
    }

    /// Returns its data, to be freed.
    pub fn remove(&self, id: u64, stop_serving: impl FnOnce(&raw::Rpc)) -> Result<UserData> {
        let _changing = self.changing.lock();
        let Entry { registration, data } = self.entries.lock().remove(&id).ok_or(Code::NOENTRY)?;
        registration.is_removed.store(true, Relaxed);
        stop_serving(&registration.rpc);
        Ok(data)
    }

    pub fn ids(&self) -> Vec<u64> {
        self.entries.lock().keys().copied().collect()
    }

    pub fn contains(&self, id: u64) -> bool {
        self.entries.lock().contains_key(&id)
    }

    pub fn get(&self, id: u64) -> Result<Arc<Registration>> {
        self.with(id, |entry| Arc::clone(&entry.registration))
    }

    pub fn data(&self, id: u64) -> Result<Opaque> {
        self.with(id, |entry| entry.data.pointer())
    }

    /// What it replaces is not freed.
    pub fn set_data(&self, id: u64, data: UserData) -> Result {
        self.with(id, |entry| entry.data = data)
    }

    fn with<T>(&self, id: u64, visit: impl FnOnce(&mut Entry) -> T) -> Result<T> {
        self.entries.lock().get_mut(&id).map(visit).ok_or(Code::NOENTRY)
    }
}
