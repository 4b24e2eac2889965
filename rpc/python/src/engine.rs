//! An engine: its handlers, its memory, and its end.

use std::sync::Arc;

use caloris::raw::{Arguments, Handler, Shape};
use caloris::{Config, Error, ErrorKind, Memory, Transfer};
use futures_channel::oneshot;
use pyo3::prelude::*;

use crate::error::{OrRaise, limit};
use crate::event_loop::LoopState;
use crate::jobs::{Answer, Job, Jobs};
use crate::memory::{Buffer, Exposure, RemoteBulk, Source, destination};
use crate::operation::Operation;
use crate::peer::Peer;
use crate::request::Request;
use crate::rpc::Rpc;

#[pyclass(frozen)]
pub struct Engine {
    raw: caloris::Engine,
    jobs: Arc<Jobs>,
}

/// A transfer's timeout in seconds, and the request that it is made for.
type Options<'py> = (Option<f64>, Option<Bound<'py, Request>>);

fn start<'a, M: Memory>(
    py: Python<'_>,
    mut transfer: Transfer<'a, M>,
    (timeout, within): &'a Options<'_>,
) -> PyResult<Operation> {
    if let Some(request) = within {
        transfer = transfer.within(&request.get().raw);
    }
    let transfer = transfer.timeout(timeout.map(limit).transpose()?.flatten());
    // It may have to pin the memory.
    let transfer = py.detach(|| transfer.into_future());
    Ok(Operation::unit(async {
        let Err(failed) = transfer.await else { return Ok(()) };
        // Python has the memory, so a card has to be done with it before that hears of the failure.
        let error = failed.error().clone();
        failed.released().await;
        Err(error)
    }))
}

fn decode(arguments: Arguments<'_>, shape: &Shape) -> caloris::Result<caloris::raw::Dynamic> {
    arguments.decode_dynamic(shape).map_err(|why| Error::refused(ErrorKind::TypeMismatch, why))
}

#[pymethods]
impl Engine {
    /// `settings` is JSON.
    #[new]
    fn new(py: Python<'_>, address: &str, listens: bool, settings: &str) -> PyResult<Self> {
        let open = if listens { caloris::Engine::listen_with } else { caloris::Engine::new_with };
        let raw = py.detach(|| open(address, Config::from_json(settings)?)).or_raise(py)?;
        Ok(Self { raw, jobs: Arc::default() })
    }

    fn address(&self) -> Option<&str> {
        self.raw.address()
    }

    fn peer(&self, py: Python<'_>, address: &str) -> PyResult<Peer> {
        py.detach(|| self.raw.peer(address)).map(Peer).or_raise(py)
    }

    /// Has its requests queued for the handler of that number.
    fn handle(
        &self,
        py: Python<'_>,
        rpc: &Rpc,
        handler: usize,
        is_coroutine: bool,
    ) -> PyResult<()> {
        let (jobs, takes, returns) = (self.jobs.clone(), rpc.takes.clone(), rpc.returns.clone());
        let queue = Arc::new(move |request, arguments, answer, halves| {
            let job = Job { handler, request, arguments, returns: returns.clone(), answer, halves };
            jobs.push(job, is_coroutine);
        });
        let body = match rpc.is_channel {
            false => {
                Handler::budgeted(move |request, bytes, responder| match decode(bytes, &takes) {
                    Ok(arguments) => queue(request, arguments, Answer::Reply(responder), None),
                    Err(why) => responder.send(Err(why)),
                })
            }
            true => Handler::channel(move |request, bytes| {
                let (queue, arguments) = (Arc::clone(&queue), decode(bytes, &takes)?);
                Ok(async move |sender, receiver| {
                    let (answer, ended) = oneshot::channel();
                    queue(request, arguments, Answer::End(answer), Some((sender, receiver)));
                    ended.await.unwrap_or_else(|_| Err(Error::handler("it was interrupted")))
                })
            }),
        };
        let body = body.signature(rpc.signature()).shapes(&rpc.takes, &rpc.returns);
        self.raw.handle_raw(&rpc.raw, body).or_raise(py)
    }

    fn wait(
        &self,
        operation: &Operation,
        serve: Option<Bound<'_, PyAny>>,
        py: Python<'_>,
    ) -> PyResult<Py<PyAny>> {
        operation.wait(py, &self.raw, serve.as_ref().map(|_| &*self.jobs), |job| {
            serve.as_ref().map_or(Ok(()), |serve| serve.call1((Request::of(job),)).map(drop))
        })
    }

    fn loop_state(&self) -> PyResult<LoopState> {
        Ok(LoopState::new(self.raw.clone(), Arc::clone(&self.jobs))?)
    }

    /// Says that the handlers are registered, and ends when the engine has closed.
    fn serve(&self) -> Operation {
        let engine = self.raw.clone();
        engine.mark_ready();
        Operation::unit(async move {
            engine.shutting_down().await;
            engine.shutdown().await
        })
    }

    /// It goes on if the operation is dropped.
    fn shutdown(&self) -> Operation {
        Operation::unit(self.raw.shutdown())
    }

    fn is_shutting_down(&self) -> bool {
        self.raw.is_shutting_down()
    }

    fn buffer(&self, py: Python<'_>, len: usize) -> PyResult<Buffer> {
        py.detach(|| self.raw.buffer(len)).map(Buffer::new).or_raise(py)
    }

    fn expose(
        &self,
        py: Python<'_>,
        memory: Bound<'_, PyAny>,
        is_writable: bool,
    ) -> PyResult<Exposure> {
        let exposure = if is_writable {
            let memory = destination(&memory)?;
            py.detach(|| Exposure::writable(&self.raw, memory))
        } else {
            let memory = Source::of(&memory)?;
            py.detach(|| Exposure::readable(&self.raw, memory))
        };
        exposure.or_raise(py)
    }

    fn pull(
        &self,
        source: &RemoteBulk,
        into: Bound<'_, PyAny>,
        options: Options<'_>,
    ) -> PyResult<Operation> {
        start(into.py(), self.raw.pull(&source.0, destination(&into)?), &options)
    }

    fn push(
        &self,
        to: &RemoteBulk,
        source: Bound<'_, PyAny>,
        options: Options<'_>,
    ) -> PyResult<Operation> {
        match Source::of(&source)? {
            Source::Raw(memory) => start(source.py(), self.raw.push(&to.0, memory), &options),
            Source::Library(memory) => start(source.py(), self.raw.push(&to.0, memory), &options),
        }
    }

    fn metrics(&self) -> String {
        self.raw.statistics().to_prometheus()
    }
}
