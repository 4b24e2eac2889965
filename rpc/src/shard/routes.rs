//! Which handler serves which RPC. Each shard has its own copy, and so needs no other's lock.

use std::collections::BTreeMap;
use std::sync::Arc;

use caloris_fabric::__private::CatchDrop;

use super::{Meter, PendingReply, Shard};
use crate::node::ThreadPool;
use crate::wire::{Fingerprints, Input, Name, Options, Payload, Provider, RequestHeader, RpcId};
use crate::{Bytes, Error, ErrorKind, Result};

/// What was registered. All shards share it, and only read it.
pub(crate) struct Handler {
    pub name: Name,
    pub fingerprints: Fingerprints,
    /// Its types, for people.
    pub signature: String,
    pub is_evolving: bool,
    pub is_channel: bool,
    /// Those of its arguments and its reply, encoded, or why it has none.
    pub shapes: Result<(Bytes, Bytes), String>,
    pub pool: Option<ThreadPool>,
    /// Its requests only carry on a call that this side has in flight. So they are served during a
    /// shutdown, and no interceptor or hook sees them.
    pub is_continuation: bool,
    pub body: CatchDrop<Body>,
}

type InlineBody = dyn Fn(&Shard, Input<'_>) -> Result<Payload> + Send + Sync;
type DeferredBody = dyn Fn(Input<'_>, PendingReply) + Send + Sync;

pub(crate) enum Body {
    /// It returns its reply, and never has a pool.
    Inline(Box<InlineBody>),
    Deferred(Box<DeferredBody>),
}

/// A handler on one shard. Each request counts a reference to it, so it has its own cache lines.
#[repr(align(128))]
pub(crate) struct Route {
    pub handler: Arc<Handler>,
    pub meter: Arc<Meter>,
}

#[derive(Default)]
pub(super) struct Routes {
    by_id: foldhash::HashMap<RpcId, Arc<Route>>,
    /// How many each provider has, if any.
    counts: BTreeMap<Provider, usize>,
}

impl Handler {
    /// Whether both sides can read the other's types.
    pub(super) fn evolves_for(&self, request: &RequestHeader) -> bool {
        self.is_evolving && request.options.has(Options::EVOLVING)
    }
}

impl Routes {
    /// Returns the route that it replaces, whose counts go on. Drop that outside the lock.
    pub fn insert(&mut self, handler: &Arc<Handler>, is_metered: bool) -> Option<Arc<Route>> {
        let Name { id, .. } = &handler.name;
        let meter = match self.by_id.get(id) {
            Some(old) => Arc::clone(&old.meter),
            None => {
                *self.counts.entry(id.provider).or_default() += 1;
                Arc::new(Meter::new(&handler.name, is_metered))
            }
        };
        self.by_id.insert(*id, Arc::new(Route { handler: Arc::clone(handler), meter }))
    }

    pub fn remove(&mut self, id: RpcId) -> Option<Arc<Route>> {
        let route = self.by_id.remove(&id)?;
        match self.counts.get_mut(&id.provider) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&id.provider)),
        }
        Some(route)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.by_id.values()
    }

    #[inline(always)]
    pub fn get(&self, id: RpcId) -> Option<&Arc<Route>> {
        self.by_id.get(&id)
    }

    /// The route for a request, if there is one and the types agree or evolve.
    pub fn find(&self, request: &RequestHeader) -> Result<&Arc<Route>> {
        let route =
            self.by_id.get(&request.rpc).ok_or_else(|| self.unknown(request.rpc.provider))?;
        if request.options.has(Options::CHANNEL) && !route.handler.is_channel {
            return Err(Error::new(ErrorKind::TypeMismatch, "the peer's RPC is not a channel"));
        }
        if !route.handler.evolves_for(request) {
            check_types(&route.handler, request)?;
        }
        Ok(route)
    }

    #[cold]
    fn unknown(&self, provider: Provider) -> Error {
        match provider == Provider(0) || self.counts.contains_key(&provider) {
            true => Error::new(
                ErrorKind::UnknownRpc,
                format_args!("the peer has no handler for this RPC in provider {provider}"),
            ),
            false => Error::new(
                ErrorKind::UnknownProvider,
                format_args!("the peer has no provider {provider}"),
            ),
        }
    }
}

fn check_types(handler: &Handler, request: &RequestHeader) -> Result<()> {
    let (Some(part), types) =
        (handler.fingerprints.disagreement(request.fingerprints), &handler.signature)
    else {
        return Ok(());
    };
    let advice = match (handler.is_evolving, request.options.has(Options::EVOLVING)) {
        (true, false) => ", and would adapt if the caller too had marked the RPC as `evolving`",
        (false, true) => ", and has not marked the RPC as `evolving`",
        _ => "",
    };
    let why = format_args!(
        "the two sides differ in the type of the {part}; the server has `{types}`{advice}"
    );
    Err(Error::new(ErrorKind::TypeMismatch, why))
}
