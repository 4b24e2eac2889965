//! `hg_addr_t`, and which callers a class serves.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use caloris::{Engine, Peer, PeerId, Request, Result};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

pub struct Address {
    pub peer: Peer,
    pub text: String,
    /// Whether it is that of its own class.
    pub is_own: bool,
    /// Whether it is among [`Addresses::called`].
    is_called: AtomicBool,
}

/// Those of one class.
pub struct Addresses {
    pub own: Arc<Address>,
    /// One for each connected peer that has been served, so that a request allocates none.
    callers: Mutex<HashMap<PeerId, Arc<Address>>>,
    /// A class that does not listen serves only these.
    called: Option<Mutex<HashSet<Peer>>>,
}

impl Address {
    fn new(peer: Peer, text: String, is_own: bool) -> Arc<Self> {
        Arc::new(Self { peer, text, is_own, is_called: AtomicBool::new(false) })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.peer == other.peer || self.peer.id().is_some_and(|id| other.peer.id() == Some(id))
    }
}

/// Mercury's spelling, which programs look for.
fn spell(peer: &Peer) -> String {
    let text = peer.to_string();
    if text.starts_with("sm://") { format!("na+{text}") } else { text }
}

impl Addresses {
    pub fn new(engine: &Engine, is_listening: bool) -> Result<Self> {
        let own = engine.peer(engine.address().unwrap_or_default())?;
        let (text, called) = (spell(&own), (!is_listening).then(Mutex::default));
        Ok(Self { own: Address::new(own, text, true), callers: Mutex::default(), called })
    }

    pub fn look_up(&self, text: &str) -> Result<Arc<Address>> {
        Ok(self.address_of(self.own.peer.engine().peer(text)?, text.into()))
    }

    fn address_of(&self, peer: Peer, text: String) -> Arc<Address> {
        let is_own = peer == self.own.peer;
        Address::new(peer, text, is_own)
    }

    pub fn note_call(&self, callee: &Address) {
        if let Some(called) = self.called.as_ref().filter(|_| !callee.is_called.load(Acquire)) {
            called.lock().insert(callee.peer.clone());
            callee.is_called.store(true, Release);
        }
    }

    /// The caller, if it may be served.
    pub fn admit(&self, request: &Request) -> Option<Arc<Address>> {
        let known = self.callers.lock().get(&request.caller_id()).cloned();
        known.or_else(|| self.admit_new(request.caller_id(), request.caller()))
    }

    #[cold]
    fn admit_new(&self, id: PeerId, peer: Peer) -> Option<Arc<Address>> {
        if let Some(called) = &self.called {
            let called = Vec::from_iter(called.lock().iter().cloned());
            // It may have been called under another name than it gives itself.
            called.iter().find(|callee| **callee == peer || callee.id() == Some(id))?;
        }
        let address = self.address_of(peer.clone(), spell(&peer));
        self.callers.lock().insert(id, Arc::clone(&address));
        Some(address)
    }

    pub fn forget(&self, caller: PeerId) {
        let _address = self.callers.lock().remove(&caller);
    }
}
