//! The ids that a class knows, with their functions and their data.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use caloris::{margo, raw};
use crossbeam::atomic::AtomicCell;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::abi::{HandlerFn, ProcFn, UserData};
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
    input: AtomicCell<Option<ProcFn>>,
    output: AtomicCell<Option<ProcFn>>,
    handler: AtomicCell<Option<HandlerFn>>,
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
        Functions {
            input: self.input.load(),
            output: self.output.load(),
            handler: self.handler.load(),
        }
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
        let registration = self.get(id).unwrap_or_else(|_| {
            let (input, output, handler, is_one_way, is_removed) = Default::default();
            let rpc = margo::raw_rpc(id);
            Arc::new(Registration { id, rpc, input, output, handler, is_one_way, is_removed })
        });
        registration.input.store(functions.input);
        registration.output.store(functions.output);
        registration.handler.store(functions.handler);
        let entry = || Entry { registration: Arc::clone(&registration), data: UserData::default() };
        self.entries.lock().entry(id).or_insert_with(entry);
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

    pub fn with_data<T>(&self, id: u64, visit: impl FnOnce(&UserData) -> T) -> Result<T> {
        self.with(id, |entry| visit(&entry.data))
    }

    fn with<T>(&self, id: u64, visit: impl FnOnce(&Entry) -> T) -> Result<T> {
        self.entries.lock().get(&id).map(visit).ok_or(Code::NOENTRY)
    }
}
