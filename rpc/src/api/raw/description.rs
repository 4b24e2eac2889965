//! What an engine tells of its RPCs' types.

use serde::{Deserialize, Serialize};

use super::{Rpc, Shape};
use crate::codec::shape_from_bytes;
use crate::wire::Fingerprints;
use crate::{Bytes, Engine, Error, ErrorKind, Provider, Result};

/// One RPC, as [`builtin::DESCRIBE`](crate::builtin::DESCRIBE) tells of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// Its name.
    pub name: String,
    /// Its provider.
    pub provider: Provider,
    /// Its types, as its server's source names them.
    pub signature: String,
    /// Whether its types may differ from a caller's.
    pub is_evolving: bool,
    /// Whether its call opens a channel. The shape of its reply then has [two parts](Shape::channel_parts).
    pub is_channel: bool,
    fingerprints: (u32, u32),
    /// Each is encoded apart, so that no RPC's types can make the others unreadable.
    shapes: Result<(Bytes, Bytes), String>,
}

impl Description {
    /// The shapes of its arguments and its reply. Fails if it has none, and says why.
    pub fn shapes(&self) -> Result<(Shape, Shape)> {
        let lacks = |why| {
            Error::new(
                ErrorKind::TypeMismatch,
                format_args!("`{}` has no shapes: {why}", self.name),
            )
        };
        let (arguments, reply) = self.shapes.as_ref().map_err(lacks)?;
        Ok((shape_from_bytes(arguments)?, shape_from_bytes(reply)?))
    }

    /// What to call. If the server's types have changed since, the call fails before it runs.
    pub fn rpc(&self) -> Rpc {
        let (arguments, reply) = self.fingerprints;
        Rpc::new(&self.name)
            .at(self.provider)
            .with_fingerprints(Fingerprints::new(arguments, reply))
    }
}

/// The engine's RPCs, or those of one name, by provider and name.
pub(crate) fn describe(engine: &Engine, name: Option<&str>) -> Vec<Description> {
    let routes: Vec<_> = engine.shard.lock().incoming.routes().cloned().collect();
    let handlers = routes.iter().map(|route| &route.handler);
    let wanted = handlers.filter(|handler| name.is_none_or(|name| *handler.name.text == *name));
    let mut all = Vec::from_iter(wanted.map(|handler| Description {
        name: handler.name.text.to_string(),
        provider: handler.name.id.provider,
        signature: handler.signature.clone(),
        is_evolving: handler.is_evolving,
        is_channel: handler.is_channel,
        fingerprints: (handler.fingerprints.arguments, handler.fingerprints.reply),
        shapes: handler.shapes.clone(),
    }));
    all.sort_by(|one, other| (one.provider, &one.name).cmp(&(other.provider, &other.name)));
    all
}
