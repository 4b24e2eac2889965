//! `hg_class_t`, which is an engine, and `hg_context_t`, which is a part of its queue.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use caloris::raw;
use caloris::{Engine, Error, ErrorKind, Request};

use crate::abi::UserData;
use crate::address::Addresses;
use crate::code::{Code, Result};
use crate::config::{EagerBytes, Options, start_engine};
use crate::message::Message;
use crate::queue::{Arrival, Completion, ContextId, Entry, Queue};
use crate::registry::{Functions, Registration, Registry};

/// Its handlers hold it, so it lives until it is [closed](Class::close). After that, whatever the
/// program has leaked keeps only its memory.
pub struct Class {
    pub engine: Engine,
    pub is_listening: bool,
    pub eager: EagerBytes,
    pub addresses: Addresses,
    pub registry: Registry,
    pub queue: Queue,
    /// How many have not been destroyed.
    pub live_contexts: AtomicUsize,
}

/// Each of its handles and transfers holds it.
pub struct Context {
    pub class: Arc<Class>,
    pub id: ContextId,
}

impl Class {
    pub fn open(address: &str, options: &Options<'_>) -> Result<Arc<Self>> {
        let Options { is_listening, eager, .. } = *options;
        let engine = start_engine(address, options)?;
        let addresses = Addresses::new(&engine, is_listening)?;
        let (registry, queue, live_contexts) = Default::default();
        let class = Arc::new(Self {
            engine,
            is_listening,
            eager,
            addresses,
            registry,
            queue,
            live_contexts,
        });
        let held = Arc::clone(&class);
        class.engine.on_peer_gone(move |peer| held.addresses.forget(peer));
        Ok(class)
    }

    /// `label` describes it in the statistics.
    pub fn register(self: &Arc<Self>, id: u64, functions: Functions, label: String) -> Result {
        if id == 0 {
            return Err(Code::INVALID_ARG.because("an RPC's id cannot be 0"));
        }
        self.registry.add(id, functions, |registration| {
            let (class, held) = (Arc::clone(self), Arc::clone(registration));
            let handler = raw::Handler::budgeted(move |request, arguments, responder| {
                class.on_request(&held, request, arguments, responder);
            });
            let rpc = registration.rpc.clone().replacing();
            Ok(self.engine.handle_raw(&rpc, handler.signature(label))?)
        })
    }

    #[inline(never)]
    pub fn deregister(&self, id: u64) -> Result<UserData> {
        self.registry.remove(id, |rpc| _ = self.engine.remove_raw_handler(rpc))
    }

    fn on_request(
        &self,
        registration: &Arc<Registration>,
        request: Request,
        arguments: raw::Arguments<'_>,
        responder: raw::Responder,
    ) {
        let Some(caller) = self.addresses.admit(&request) else {
            let why = "the peer does not listen, so it serves only those that it has called";
            return responder.send(Err(Error::refused(ErrorKind::Denied, why)));
        };
        self.queue.push(Entry::Request(Arrival {
            registration: Arc::clone(registration),
            caller,
            arguments: Message::of_request(arguments),
            responder,
            request,
        }));
    }

    /// Sends what is on its way, and frees the address. Callbacks that are still due never run.
    #[inline(never)]
    pub fn close(&self) {
        let shutdown = self.engine.shutdown();
        self.drop_queued();
        if let Err(error) = shutdown.wait() {
            tracing::warn!(%error, "the class is left open");
        }
        self.drop_queued();
    }

    fn drop_queued(&self) {
        for entry in self.queue.take_all() {
            if let Entry::Request(arrival) = entry {
                arrival.refuse(shutting_down());
            }
        }
    }
}

pub fn shutting_down() -> Error {
    Error::refused(ErrorKind::ShutDown, "the peer is shutting down")
}

impl Context {
    pub fn new(class: Arc<Class>) -> Arc<Self> {
        class.live_contexts.fetch_add(1, Relaxed);
        Arc::new(Self { id: class.queue.add_context(), class })
    }

    pub fn push(&self, completion: Arc<dyn Completion>) {
        self.class.queue.push(Entry::Completion(self.id, completion));
    }
}
