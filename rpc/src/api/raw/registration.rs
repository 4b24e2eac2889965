//! Adding handlers to all of an engine's shards, and removing them.

use std::sync::Arc;

use caloris_fabric::__private::CatchDrop;

use super::{Handler, Mode, Rpc};
use crate::api::builtin::{STREAM_TURN, is_reserved};
use crate::wire::{Name, Options};
use crate::{Engine, Error, ErrorKind, Provider, Result, shard};

impl Engine {
    /// Serves `rpc` with a handler that takes and gives bytes; see [`raw`](crate::raw).
    ///
    /// Fails as [`AlreadyRegistered`](ErrorKind::AlreadyRegistered) if the name is reserved, or has a
    /// handler and `rpc` is not [`replacing`](Rpc::replacing).
    pub fn handle_raw(&self, rpc: &Rpc, handler: Handler) -> Result<()> {
        let (node, Handler { body, pool, is_channel, signature, shapes }) = (self.node(), handler);
        let handler = Arc::new(shard::Handler {
            name: rpc.name.clone(),
            fingerprints: rpc.fingerprints,
            signature,
            is_evolving: rpc.options.has(Options::EVOLVING),
            is_channel,
            shapes,
            pool,
            is_continuation: rpc.name() == STREAM_TURN,
            body: CatchDrop::new(body),
        });
        node.check_process()?;
        if is_reserved(rpc.name()) && rpc.mode != Mode::BuiltIn {
            let why = format_args!("{}: names that begin with `caloris.` are reserved", rpc.name);
            return Err(Error::new(ErrorKind::AlreadyRegistered, why));
        }
        let (now, mut registry) = (node.now(), node.registry.lock());
        if node.lifecycle.is_closing() {
            return Err(Error::shut_down());
        }
        registry.add(&rpc.name, rpc.mode == Mode::Replace)?;
        let replaced: Vec<_> = self.shards().map(|it| it.lock().add_route(&handler, now)).collect();
        drop((registry, replaced));
        Ok(())
    }

    /// Like [`Engine::remove_handler`].
    pub fn remove_raw_handler(&self, rpc: &Rpc) -> bool {
        self.remove_handlers(|_| vec![rpc.name.clone()]) == 1
    }

    /// Removes all the handlers of a provider at once, and returns how many there were. Its own
    /// handlers may do so. Requests that it has accepted still run.
    pub fn remove_provider(&self, provider: Provider) -> usize {
        self.remove_handlers(|registry| registry.names_in(provider).cloned().collect())
    }

    fn remove_handlers(&self, choose: impl FnOnce(&crate::node::Registry) -> Vec<Name>) -> usize {
        let mut registry = self.node().registry.lock();
        let mut names = choose(&registry);
        names.retain(|name| !is_reserved(&name.text) && registry.remove(name));
        let mut removed = Vec::new();
        for shard in self.shards() {
            let mut locked = shard.lock();
            removed.extend(names.iter().map(|name| locked.incoming.remove_route(name.id)));
        }
        // The handlers are dropped after the locks.
        drop((registry, removed));
        names.len()
    }
}
