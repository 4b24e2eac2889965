//! Which handler serves which RPC.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RequestHeader;
use crate::handler::Handler;
use crate::rpc::{Name, RpcId};
use crate::{Error, ErrorKind, Provider, Result};

#[derive(Default)]
pub(crate) struct Registry {
    handlers: foldhash::HashMap<RpcId, Arc<Handler>>,
    /// The names in each provider that has any, by their hashes.
    providers: BTreeMap<Provider, BTreeMap<u64, Name>>,
}

impl Registry {
    /// Borrows the handler, so that a refused one is not dropped under the lock.
    pub fn add(&mut self, handler: &Arc<Handler>) -> Result<()> {
        let name = handler.name;
        if let Some(first) = self.handlers.get(&name.id) {
            let message = match first.name.text == name.text {
                true => format!("{name} has a handler already"),
                false => format!("{name} has the same hash as {}; rename one of them", first.name),
            };
            return Err(Error::new(ErrorKind::AlreadyRegistered, message));
        }
        self.handlers.insert(name.id, Arc::clone(handler));
        self.providers.entry(name.id.provider).or_default().insert(name.id.hash, name);
        Ok(())
    }

    pub fn remove(&mut self, name: Name) -> Option<Arc<Handler>> {
        self.handlers.get(&name.id).filter(|handler| handler.name.text == name.text)?;
        let names = self.providers.get_mut(&name.id.provider)?;
        names.remove(&name.id.hash);
        if names.is_empty() {
            self.providers.remove(&name.id.provider);
        }
        self.handlers.remove(&name.id)
    }

    pub fn names_in(&self, provider: Provider) -> Vec<Name> {
        self.providers.get(&provider).into_iter().flat_map(BTreeMap::values).copied().collect()
    }

    pub fn all(&self) -> Vec<Arc<Handler>> {
        self.handlers.values().cloned().collect()
    }

    /// The handler for a request, if there is one and the types agree.
    #[inline]
    pub fn route(&self, request: &RequestHeader) -> Result<&Arc<Handler>> {
        let handler =
            self.handlers.get(&request.rpc).ok_or_else(|| self.unknown(request.rpc.provider))?;
        match handler.fingerprints.disagreement(request.fingerprints) {
            None => Ok(handler),
            Some(part) => Err(Error::new(
                ErrorKind::TypeMismatch,
                format_args!(
                    "the two sides differ in the type of the {part}; the server has `{}`",
                    handler.signature
                ),
            )),
        }
    }

    #[cold]
    fn unknown(&self, provider: Provider) -> Error {
        match provider == Provider(0) || self.providers.contains_key(&provider) {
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
