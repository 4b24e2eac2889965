//! Memory that the server keeps between two calls.

use std::sync::Mutex;

use caloris::Error;

pub struct Slot<M>(Mutex<Option<M>>);

impl<M> Slot<M> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn put(&self, memory: M) {
        *self.0.lock().expect("nothing panics under this lock") = Some(memory);
    }

    pub fn take(&self) -> caloris::Result<M> {
        let memory = self.0.lock().expect("nothing panics under this lock").take();
        memory.ok_or_else(|| Error::handler("the server measures for one client at a time"))
    }
}
