//! The user's code that runs when a peer has gone, or when the engine ends.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;

use caloris_fabric::__private::{CatchDrop, catch_panic};
use caloris_fabric::PeerId;
use parking_lot::Mutex;

type OnPeerGone = Arc<CatchDrop<Box<dyn Fn(PeerId) + Send + Sync>>>;
type OnShutdown = CatchDrop<Pin<Box<dyn Future<Output = ()> + Send>>>;
type OnClose = CatchDrop<Box<dyn FnOnce() + Send>>;

/// `None` once the engine has closed. No hook runs or is dropped under the lock.
pub(crate) struct Hooks(Mutex<Option<Lists>>);

#[derive(Default)]
struct Lists {
    last: HookKey,
    peer_gone: BTreeMap<HookKey, OnPeerGone>,
    shutdown: BTreeMap<HookKey, OnShutdown>,
    close: BTreeMap<HookKey, OnClose>,
}

/// A hook's place in the order in which they were added. The default one names no hook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HookKey(pub u64);

impl Default for Hooks {
    fn default() -> Self {
        Self(Mutex::new(Some(Lists::default())))
    }
}

impl Lists {
    fn new_key(&mut self) -> HookKey {
        self.last.0 += 1;
        self.last
    }
}

impl Hooks {
    pub fn on_peer_gone(&self, hook: impl Fn(PeerId) + Send + Sync + 'static) -> HookKey {
        let hook: OnPeerGone = Arc::new(CatchDrop::new(Box::new(hook)));
        self.add(|lists| &mut lists.peer_gone, hook, drop)
    }

    pub fn on_shutdown(&self, hook: impl Future<Output = ()> + Send + 'static) -> HookKey {
        self.add(|lists| &mut lists.shutdown, OnShutdown::new(Box::pin(hook)), drop)
    }

    pub fn on_close(&self, hook: impl FnOnce() + Send + 'static) -> HookKey {
        self.add(|lists| &mut lists.close, OnClose::new(Box::new(hook)), run_close_hook)
    }

    /// For a hook that is kept elsewhere. There is none once the engine has closed.
    pub fn new_key(&self) -> Option<HookKey> {
        self.0.lock().as_mut().map(Lists::new_key)
    }

    /// Drops all hooks, and runs none.
    pub fn discard(&self) {
        let _lists = self.0.lock().take();
    }

    fn add<T>(
        &self,
        list: fn(&mut Lists) -> &mut BTreeMap<HookKey, T>,
        hook: T,
        if_closed: fn(T),
    ) -> HookKey {
        let mut hooks = self.0.lock();
        let Some(lists) = &mut *hooks else {
            drop(hooks);
            if_closed(hook);
            return HookKey::default();
        };
        let key = lists.new_key();
        list(lists).insert(key, hook);
        key
    }

    pub fn remove(&self, key: HookKey) {
        let _hook = self.0.lock().as_mut().map(|Lists { peer_gone, shutdown, close, .. }| {
            (peer_gone.remove(&key), shutdown.remove(&key), close.remove(&key))
        });
    }

    pub fn report_gone(&self, peer: PeerId) {
        let hooks: Vec<_> =
            self.0.lock().iter().flat_map(|lists| lists.peer_gone.values()).cloned().collect();
        for hook in hooks {
            let _ = catch_panic("an `on_peer_gone` hook", || hook(peer));
        }
    }

    pub fn take_newest_shutdown_hook(&self) -> Option<OnShutdown> {
        self.0.lock().as_mut()?.shutdown.pop_last().map(|(_, hook)| hook)
    }

    /// Runs the `on_close` hooks, and drops all others.
    pub fn close(&self) {
        let lists = self.0.lock().take();
        lists.into_iter().flat_map(|it| it.close.into_values().rev()).for_each(run_close_hook);
    }
}

fn run_close_hook(hook: OnClose) {
    let _ = catch_panic("an `on_close` hook", hook.into_inner());
}
