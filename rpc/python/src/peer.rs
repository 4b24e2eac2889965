//! Calling a peer.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;

use caloris::builtin::DESCRIBE;
use caloris::raw;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::channel::Channel;
use crate::error::{OrRaise, exception, limit};
use crate::operation::Operation;
use crate::request::Request;
use crate::rpc::{Origin, Rpc};
use crate::values::{encode, to_python};

#[pyclass(frozen)]
pub struct Peer(pub caloris::Peer);

/// A call's timeout in seconds, its metadata, and the request that it is made for.
type Options<'py> = (Option<f64>, Option<BTreeMap<String, String>>, Option<Bound<'py, Request>>);

impl Peer {
    fn prepare<'a>(
        &'a self,
        rpc: raw::Rpc,
        arguments: caloris::Result<raw::Payload>,
        (timeout, metadata, within): &'a Options<'_>,
    ) -> PyResult<raw::Call<'a>> {
        let mut call = raw::Call::new(&self.0, rpc, arguments);
        if let Some(seconds) = timeout {
            call = call.timeout(limit(*seconds)?);
        }
        if let Some(request) = within {
            call = call.within(&request.get().raw);
        }
        Ok(metadata.iter().flatten().fold(call, |call, (key, value)| call.metadata(key, value)))
    }

    fn typed<'a>(
        &'a self,
        rpc: &Rpc,
        value: &Bound<'_, PyAny>,
        options: &'a Options<'_>,
    ) -> PyResult<raw::Call<'a>> {
        let arguments = encode(&rpc.takes, value, self.0.engine().max_value_bytes());
        if arguments.is_err() {
            // Such a call is refused at once, with an error that names it.
            let refusal = raw::Call::new(&self.0, rpc.raw.clone(), arguments).start().err();
            return Err(exception(value.py(), refusal.expect("it has no arguments")));
        }
        self.prepare(rpc.raw.clone(), arguments, options)
    }
}

#[pymethods]
impl Peer {
    #[staticmethod]
    fn of(request: &Request) -> Self {
        Self(request.raw.caller())
    }

    /// Its result lists each one's name, provider, `is_channel` and `Rpc`, or an exception for that.
    fn describe(&self, name: Option<String>, options: Options<'_>) -> PyResult<Operation> {
        let arguments = raw::Payload::encode::<Option<String>>(&name, usize::MAX);
        let (call, peer) = (self.prepare(DESCRIBE.into(), arguments, &options)?, self.0.clone());
        let mut call = call.into_future();
        let all = poll_fn(move |cx| {
            call.poll_and(cx, |reply| Ok((reply.decode::<Vec<raw::Description>>()?, peer.id())))
        });
        Ok(Operation::new(all, |py, (all, id)| {
            let entry = |it: &raw::Description| {
                let rpc = Rpc::described(it, id).or_raise(py).and_then(|rpc| rpc.into_py_any(py));
                (
                    it.name.clone(),
                    it.provider.0,
                    it.is_channel,
                    rpc.unwrap_or_else(|why| why.into_value(py).into()),
                )
            };
            Vec::from_iter(all.iter().map(entry)).into_py_any(py)
        }))
    }

    /// False if the peer may have restarted, with other types, since it described `rpc`.
    fn still_has(&self, rpc: &Rpc) -> bool {
        match rpc.origin {
            Origin::Annotations => true,
            Origin::Peer(id) => id.is_some() && id == self.0.id(),
        }
    }

    fn call(
        &self,
        rpc: &Rpc,
        value: Bound<'_, PyAny>,
        options: Options<'_>,
    ) -> PyResult<Operation> {
        let mut call = self.typed(rpc, &value, &options)?.into_future();
        let returns = Arc::clone(&rpc.returns);
        let reply = poll_fn(move |cx| call.poll_and(cx, |reply| reply.decode_dynamic(&returns)));
        Ok(Operation::new(reply, |py, reply| to_python(py, reply).map(Bound::unbind)))
    }

    fn notify(
        &self,
        rpc: &Rpc,
        value: Bound<'_, PyAny>,
        options: Options<'_>,
    ) -> PyResult<Operation> {
        let call = self.typed(rpc, &value, &options)?.one_way().into_future();
        Ok(Operation::unit(async { call.await.map(drop) }))
    }

    fn open(
        &self,
        rpc: &Rpc,
        value: Bound<'_, PyAny>,
        options: Options<'_>,
    ) -> PyResult<Operation> {
        let (opening, both) = (self.typed(rpc, &value, &options)?.open(), Arc::clone(&rpc.returns));
        let channel = async move { Channel::new(opening.await?, &both, true) };
        Ok(Operation::new(channel, |py, channel| channel.into_py_any(py)))
    }

    fn with_metadata(&self, key: &str, value: &str) -> Self {
        Self(self.0.with_metadata(key, value))
    }

    fn is_connected(&self) -> bool {
        self.0.is_connected()
    }

    /// If that fails, the peer keeps the address that it had.
    fn resolve_again(&self, py: Python<'_>) {
        let _ = py.detach(|| self.0.resolve_again());
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
