//! The user's code that sees every call: interceptors, and hooks for a call's end.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use caloris_fabric::__private::{CatchDrop, catch_panic};

use super::{RequestState, Shard};
use crate::node::HookKey;
use crate::wire::Metadata;
use crate::{Error, Provider, Result};

/// What an interceptor leaves for the handler.
pub(crate) type Attachment = Box<dyn Any + Send + Sync>;
type Interceptor = dyn Fn(&Arc<Shard>, &Arc<RequestState>) -> Result<Attachment> + Send + Sync;
type OnCallEnd = dyn Fn(&CallEnd<'_>) + Send + Sync;

/// Each shard has a copy, which is replaced as a whole, and each request keeps the one that it met.
#[derive(Clone, Default)]
pub(crate) struct Observers {
    pub interceptors: Vec<(HookKey, Arc<CatchDrop<Box<Interceptor>>>)>,
    pub on_call_end: Vec<(HookKey, Arc<CatchDrop<Box<OnCallEnd>>>)>,
}

/// A call that has ended, as [`Engine::on_call_end`](crate::Engine::on_call_end) sees it.
#[non_exhaustive]
pub struct CallEnd<'a> {
    /// The name of its RPC.
    pub rpc: &'a str,
    /// The provider of that.
    pub provider: Provider,
    /// The other side: the caller, or the last peer that was tried.
    pub peer: &'a str,
    /// Whether this engine has served it, rather than made it.
    pub is_incoming: bool,
    /// The time since it was made, or since its request arrived.
    pub duration: Duration,
    /// Why it failed, if it did.
    pub error: Option<&'a Error>,
    pub(crate) metadata: &'a Metadata,
}

impl Observers {
    pub fn is_empty(&self) -> bool {
        self.interceptors.is_empty() && self.on_call_end.is_empty()
    }

    pub fn remove(&mut self, key: HookKey) {
        self.interceptors.retain(|(own, _)| *own != key);
        self.on_call_end.retain(|(own, _)| *own != key);
    }

    pub fn report(&self, call: &CallEnd<'_>) {
        for (_, hook) in &self.on_call_end {
            let _ = catch_panic("an `on_call_end` hook", || hook(call));
        }
    }
}

impl CallEnd<'_> {
    /// The value that its metadata has for `key`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key)
    }
}

/// It leaves the metadata out, which may hold secrets.
impl fmt::Debug for CallEnd<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut call = f.debug_struct("CallEnd");
        call.field("rpc", &self.rpc).field("peer", &self.peer).field("error", &self.error);
        call.finish_non_exhaustive()
    }
}
