//! The user's code that runs when a peer has gone, or when the engine ends.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};

use caloris_fabric::Time;
use futures_channel::oneshot;
use futures_util::future::select;
use parking_lot::Mutex;

use super::{Engine, Shared, Sleep};
use crate::PeerId;

type Chore = Pin<Box<dyn Future<Output = ()> + Send>>;

enum Action {
    PeerGone(Arc<dyn Fn(PeerId) + Send + Sync>),
    Shutdown(Box<dyn FnOnce(Engine) -> Chore + Send>),
    Close(Box<dyn FnOnce() + Send>),
}

/// `None` once the engine has closed.
pub(super) struct Hooks(Mutex<Option<List>>);

#[derive(Default)]
struct List {
    last: Key,
    actions: BTreeMap<Key, Action>,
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
        let _action = self
            .shared
            .upgrade()
            .and_then(|shared| shared.hooks.0.lock().as_mut()?.actions.remove(&self.key));
    }
}

impl Engine {
    /// Calls `hook` on the driving thread, once, when the last connection to a peer has ended.
    ///
    /// [`Request::caller_id`](crate::Request::caller_id) gives the same ids.
    pub fn on_peer_gone(&self, hook: impl Fn(PeerId) + Send + Sync + 'static) -> Hook {
        self.add_hook(Action::PeerGone(Arc::new(hook)))
    }

    /// Awaits `hook` during shutdown, after the running handlers have ended. It can still call out.
    ///
    /// These run one at a time, newest first, and together get another `shutdown_timeout`.
    pub fn on_shutdown<F>(&self, hook: impl FnOnce(Engine) -> F + Send + 'static) -> Hook
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.add_hook(Action::Shutdown(Box::new(|engine| Box::pin(async { hook(engine).await }))))
    }

    /// Calls `hook` last of all, newest first, whether the engine is shut down or dropped. On an
    /// engine that has closed, it runs at once.
    pub fn on_close(&self, hook: impl FnOnce() + Send + 'static) -> Hook {
        self.add_hook(Action::Close(Box::new(hook)))
    }

    fn add_hook(&self, action: Action) -> Hook {
        let mut hooks = self.shared.hooks.0.lock();
        let Some(List { last, actions }) = &mut *hooks else {
            drop(hooks);
            action.run_at_close();
            return Hook { shared: Weak::new(), key: Key::default() };
        };
        last.0 += 1;
        actions.insert(*last, action);
        Hook { shared: Arc::downgrade(&self.shared), key: *last }
    }
}

impl Action {
    fn run_at_close(self) {
        if let Self::Close(hook) = self {
            let _ = catch_unwind(AssertUnwindSafe(hook));
        }
    }
}

impl Shared {
    pub fn report_gone(&self, peer: PeerId) {
        let watcher = |action: &Action| {
            if let Action::PeerGone(hook) = action { Some(Arc::clone(hook)) } else { None }
        };
        let watchers: Vec<_> = self
            .hooks
            .0
            .lock()
            .iter()
            .flat_map(|list| list.actions.values())
            .filter_map(watcher)
            .collect();
        for hook in watchers {
            let _ = catch_unwind(AssertUnwindSafe(|| hook(peer)));
        }
    }

    /// Returns whether there were any.
    pub(super) async fn run_shutdown_hooks(self: &Arc<Self>, deadline: Time) -> bool {
        let newest = || {
            let mut hooks = self.hooks.0.lock();
            let actions = &mut hooks.as_mut()?.actions;
            let key = *actions.iter().rfind(|(_, action)| matches!(action, Action::Shutdown(_)))?.0;
            actions.remove(&key)
        };
        let mut has_run = false;
        while let Some(Action::Shutdown(hook)) = newest() {
            // A task of its own, so that a hook that panics or hangs cannot stop the shutdown.
            let ((running, ended), chore) = (oneshot::channel::<()>(), hook(Engine::unowned(self)));
            let task = async move {
                chore.await;
                drop(running);
            };
            self.tasks.spawn(task).schedule();
            select(ended, Sleep::until(self, deadline, None)).await;
            has_run = true;
        }
        has_run
    }

    pub(super) fn run_close_hooks(&self) {
        let hooks = self.hooks.0.lock().take();
        hooks
            .into_iter()
            .flat_map(|list| list.actions.into_values().rev())
            .for_each(Action::run_at_close);
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hook").field(&self.key.0).finish()
    }
}
