//! The user's code that runs when a peer has gone, or when the engine ends.

use std::fmt;
use std::sync::{Arc, Weak};

use super::Engine;
use crate::PeerId;
use crate::node::{HookKey, Node};

/// A hook that has been added. It stays if this is dropped.
pub struct Hook {
    node: Weak<Node>,
    key: HookKey,
}

impl Hook {
    /// Takes the hook out again, as a provider that is removed early would.
    pub fn withdraw(self) {
        self.node.upgrade().inspect(|node| node.hooks.remove(self.key));
    }
}

impl Engine {
    /// Calls `hook` on the driving thread, once, when the last connection to a peer has ended.
    ///
    /// [`Request::caller_id`](crate::Request::caller_id) gives the same ids.
    pub fn on_peer_gone(&self, hook: impl Fn(PeerId) + Send + Sync + 'static) -> Hook {
        self.hook(self.node().hooks.on_peer_gone(hook))
    }

    /// Awaits `hook` during shutdown, after the running handlers have ended. It can still call out.
    ///
    /// These run one at a time, newest first, and together get another `shutdown_timeout`.
    pub fn on_shutdown<F>(&self, hook: impl FnOnce(Engine) -> F + Send + 'static) -> Hook
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let engine = Self::unowned(&self.shard);
        self.hook(self.node().hooks.on_shutdown(async { hook(engine).await }))
    }

    /// Calls `hook` last of all, newest first, whether the engine is shut down or dropped. On an
    /// engine that has closed, it runs at once.
    pub fn on_close(&self, hook: impl FnOnce() + Send + 'static) -> Hook {
        self.hook(self.node().hooks.on_close(hook))
    }

    fn hook(&self, key: HookKey) -> Hook {
        Hook { node: Arc::downgrade(&self.shard.node), key }
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hook").field(&self.key.0).finish()
    }
}
