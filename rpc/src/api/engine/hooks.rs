//! The user's code that runs for each call, when a peer has gone, or when the engine ends.

use std::fmt;
use std::sync::{Arc, Weak};

use caloris_fabric::__private::CatchDrop;

use super::Engine;
use crate::node::HookKey;
use crate::shard::{Attachment, Observers, Shard};
use crate::{CallEnd, PeerId, Request, Result};

/// A hook that has been added. It stays if this is dropped.
pub struct Hook {
    shard: Weak<Shard>,
    key: HookKey,
}

impl Hook {
    /// Takes the hook out again, as a provider that is removed early would.
    pub fn withdraw(self) {
        if let Some(shard) = self.shard.upgrade() {
            shard.node.hooks.remove(self.key);
            Engine::unowned(&shard).change_observers(|observers, _| observers.remove(self.key));
        }
    }
}

impl Engine {
    /// Asks `interceptor` about each request from now on, built-in RPCs included, before its handler
    /// runs and before large arguments are pulled. It runs on the driving thread, so it must not block.
    ///
    /// An error refuses the request, and reaches the caller with its kind; see [`Error::refused`]. Any other
    /// value becomes the request's [attachment](Request::attachment). Interceptors run oldest first.
    ///
    /// [`Error::refused`]: crate::Error::refused
    pub fn intercept<T: Send + Sync + 'static>(
        &self,
        interceptor: impl Fn(&Request) -> Result<T> + Send + Sync + 'static,
    ) -> Hook {
        let erased = move |shard: &_, state: &_| {
            interceptor(&Request::new(shard, state)).map(|value| Box::new(value) as Attachment)
        };
        let erased = Arc::new(CatchDrop::new(Box::new(erased) as _));
        self.change_observers(|observers, key| {
            observers.interceptors.push((key, Arc::clone(&erased)))
        })
    }

    /// Calls `hook` at the end of each call that this engine makes or serves from now on, on the thread
    /// that ends it. A call with retries ends once.
    ///
    /// It does not see a request that has no handler, has other types, or comes during a shutdown.
    pub fn on_call_end(&self, hook: impl Fn(&CallEnd<'_>) + Send + Sync + 'static) -> Hook {
        let hook = Arc::new(CatchDrop::new(Box::new(hook) as _));
        self.change_observers(|observers, key| observers.on_call_end.push((key, Arc::clone(&hook))))
    }

    fn change_observers(&self, change: impl FnOnce(&mut Observers, HookKey)) -> Hook {
        // With this lock all shards change alike, and none after it has closed.
        let registry = self.node().registry.lock();
        let key = self.node().hooks.new_key().filter(|_| !self.node().lifecycle.is_closing());
        let replaced = key.map(|key| {
            let old = self.shard.lock().incoming.observers();
            let mut new = old.as_deref().cloned().unwrap_or_default();
            change(&mut new, key);
            Vec::from_iter(self.shards().map(|shard| shard.set_observers(new.clone())))
        });
        drop((registry, replaced));
        self.hook(key.unwrap_or_default())
    }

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
        Hook { shard: Arc::downgrade(&self.shard), key }
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hook").field(&self.key.0).finish()
    }
}
