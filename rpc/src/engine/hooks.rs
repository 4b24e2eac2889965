//! The user's code that runs when a peer has gone, or when the engine ends.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};

use caloris_fabric::__private::{CatchDrop, catch_panic};
use caloris_fabric::Time;
use futures_channel::oneshot;
use futures_util::future::select;
use parking_lot::Mutex;

use super::{Engine, Shared, Sleep};
use crate::PeerId;

type Chore = Pin<Box<dyn Future<Output = ()> + Send>>;

type OnPeerGone = Arc<CatchDrop<Box<dyn Fn(PeerId) + Send + Sync>>>;
type OnShutdown = CatchDrop<Box<dyn FnOnce(Engine) -> Chore + Send>>;
type OnClose = CatchDrop<Box<dyn FnOnce() + Send>>;

/// `None` once the engine has closed.
pub(super) struct Hooks(Mutex<Option<List>>);

#[derive(Default)]
struct List {
    last: Key,
    peer_gone: BTreeMap<Key, OnPeerGone>,
    shutdown: BTreeMap<Key, OnShutdown>,
    close: BTreeMap<Key, OnClose>,
}

/// A hook's place in the order in which they were added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Key(u64);

impl Default for Hooks {
    fn default() -> Self {
        Self(Mutex::new(Some(Default::default())))
    }
}

/// A hook that has been added. It stays if this is dropped.
pub struct Hook {
    shared: Weak<Shared>,
    key: Key,
}

impl Hook {
    /// Takes the hook out again, as a provider that is removed early would.
    pub fn withdraw(self) {
        let Self { shared, key } = &self;
        let _hook = shared.upgrade().and_then(|shared| {
            let mut hooks = shared.hooks.0.lock();
            let List { peer_gone, shutdown, close, .. } = hooks.as_mut()?;
            Some((peer_gone.remove(key), shutdown.remove(key), close.remove(key)))
        });
    }
}

impl Engine {
    /// Calls `hook` on the driving thread, once, when the last connection to a peer has ended.
    ///
    /// [`Request::caller_id`](crate::Request::caller_id) gives the same ids.
    pub fn on_peer_gone(&self, hook: impl Fn(PeerId) + Send + Sync + 'static) -> Hook {
        let hook: OnPeerGone = Arc::new(CatchDrop::new(Box::new(hook)));
        self.add_hook(|list| &mut list.peer_gone, hook, drop)
    }

    /// Awaits `hook` during shutdown, after the running handlers have ended. It can still call out.
    ///
    /// These run one at a time, newest first, and together get another `shutdown_timeout`.
    pub fn on_shutdown<F>(&self, hook: impl FnOnce(Engine) -> F + Send + 'static) -> Hook
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let hook: OnShutdown =
            CatchDrop::new(Box::new(|engine| Box::pin(async { hook(engine).await })));
        self.add_hook(|list| &mut list.shutdown, hook, drop)
    }

    /// Calls `hook` last of all, newest first, whether the engine is shut down or dropped. On an
    /// engine that has closed, it runs at once.
    pub fn on_close(&self, hook: impl FnOnce() + Send + 'static) -> Hook {
        self.add_hook(|list| &mut list.close, OnClose::new(Box::new(hook)), run_close_hook)
    }

    fn add_hook<T>(
        &self,
        kind: fn(&mut List) -> &mut BTreeMap<Key, T>,
        hook: T,
        if_closed: fn(T),
    ) -> Hook {
        let mut hooks = self.shared.hooks.0.lock();
        let Some(list) = &mut *hooks else {
            drop(hooks);
            if_closed(hook);
            return Hook { shared: Weak::new(), key: Key::default() };
        };
        list.last.0 += 1;
        let key = list.last;
        kind(list).insert(key, hook);
        Hook { shared: Arc::downgrade(&self.shared), key }
    }
}

fn run_close_hook(hook: OnClose) {
    let _ = catch_panic("an `on_close` hook", hook.into_inner());
}

impl Shared {
    pub fn report_gone(&self, peer: PeerId) {
        let hooks: Vec<_> =
            self.hooks.0.lock().iter().flat_map(|list| list.peer_gone.values()).cloned().collect();
        for hook in hooks {
            let _ = catch_panic("an `on_peer_gone` hook", || hook(peer));
        }
    }

    /// Returns whether there were any.
    pub(super) async fn run_shutdown_hooks(self: &Arc<Self>, deadline: Time) -> bool {
        let newest = || self.hooks.0.lock().as_mut()?.shutdown.pop_last();
        let mut has_run = false;
        while let Some((_, hook)) = newest() {
            // A task of its own, so that a hook that panics or hangs cannot stop the shutdown.
            let (running, ended) = oneshot::channel::<()>();
            let chore = hook.into_inner()(Engine::unowned(self));
            self.tasks.spawn(async move {
                chore.await;
                drop(running);
            });
            select(ended, Sleep::until(self, deadline, None)).await;
            has_run = true;
        }
        has_run
    }

    pub(super) fn run_close_hooks(&self) {
        let hooks = self.hooks.0.lock().take();
        hooks.into_iter().flat_map(|list| list.close.into_values().rev()).for_each(run_close_hook);
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hook").field(&self.key.0).finish()
    }
}
