//! One of Margo's RPCs, by name and provider.

use std::fmt;
use std::marker::PhantomData;

use super::header::{decode_arguments, decode_reply, encode_arguments, encode_reply};
use super::{Call, id, raw_rpc};
use crate::raw::{self, Handler};
use crate::{Engine, Error, Peer, Provider, Request, Result, ThreadPool, Value};

/// `MARGO_DEFAULT_PROVIDER_ID`.
const DEFAULT_PROVIDER: Provider = Provider(u16::MAX);

/// What `MARGO_REGISTER` declares: a procedure that takes an `A` and returns an `R`.
pub struct Rpc<A, R> {
    name: &'static str,
    hash: u32,
    provider: Provider,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Rpc<A, R> {
    /// The procedure of that name, in Margo's default provider.
    pub const fn new(name: &'static str) -> Self {
        Self { name, hash: id::hash(name), provider: DEFAULT_PROVIDER, types: PhantomData }
    }

    /// The same procedure in another provider.
    #[must_use]
    pub const fn at(mut self, provider: Provider) -> Self {
        self.provider = provider;
        self
    }

    /// Its `hg_id_t`. [`raw_rpc`] of that is what the engine knows it by.
    pub const fn id(self) -> u64 {
        (self.hash as u64) << 32 | self.provider.0 as u64
    }

    fn register(self, engine: &Engine, handler: Handler) -> Result<()> {
        engine.handle_raw(&raw_rpc(self.id()), handler.signature(self.name))
    }
}

impl<A: Value, R: Value> Rpc<A, R> {
    /// Like [`Peer::call`].
    pub fn call<'a>(self, peer: &'a Peer, arguments: &A) -> Call<'a, R> {
        let raw = raw::Call::new(peer, raw_rpc(self.id()), encode_arguments(arguments));
        Call { raw, decode: decode_reply }
    }

    /// Like [`Peer::notify`], for an RPC whose response is disabled.
    pub fn notify<'a>(self, peer: &'a Peer, arguments: &A) -> Call<'a, ()> {
        Call { raw: self.call(peer, arguments).raw.one_way(), decode: |_| Ok(()) }
    }

    /// Like [`Engine::handle_async`]. For an error, a C caller gets `HG_OTHER_ERROR` and logs its text.
    pub fn handle_async<F>(
        self,
        engine: &Engine,
        handler: impl FnOnce(Request, A) -> F + Clone + Send + Sync + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let handler = Handler::future(move |request, bytes| {
            let (handler, arguments) = (handler.clone(), decode_arguments(bytes));
            async move {
                let reply = handler(request, arguments.map_err(Error::before_running)?).await?;
                encode_reply(&reply).map_err(Error::after_running)
            }
        });
        self.register(engine, handler)
    }

    /// Like [`Engine::handle_on`].
    pub fn handle_on(
        self,
        engine: &Engine,
        pool: &ThreadPool,
        handler: impl Fn(Request, A) -> Result<R> + Send + Sync + 'static,
    ) -> Result<()> {
        let handler = Handler::on(pool, move |request, bytes| {
            let reply = handler(request, decode_arguments(bytes).map_err(Error::before_running)?)?;
            encode_reply(&reply).map_err(Error::after_running)
        });
        self.register(engine, handler)
    }
}

impl<A, R> Clone for Rpc<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Rpc<A, R> {}

impl<A, R> fmt::Debug for Rpc<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rpc(`{}` of provider {})", self.name, self.provider)
    }
}
