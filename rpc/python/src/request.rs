//! A request that a Python handler is serving.

use std::collections::BTreeMap;
use std::sync::Arc;

use caloris::Error;
use caloris::raw::{Dynamic, Payload, Shape};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::channel::Channel;
use crate::error::OrRaise;
use crate::jobs::{Answer, Job};
use crate::operation::Operation;
use crate::values::{encode, to_python};

#[pyclass(frozen)]
pub struct Request {
    #[pyo3(get)]
    handler: usize,
    pub raw: caloris::Request,
    returns: Arc<Shape>,
    /// Each is taken once.
    arguments: Mutex<Option<Dynamic>>,
    halves: Mutex<Option<(caloris::raw::Sender, caloris::raw::Receiver)>>,
    answer: Mutex<Option<Answer>>,
}

impl Answer {
    fn send(self, outcome: caloris::Result<Payload>) {
        match self {
            Self::Reply(responder) => responder.send(outcome),
            Self::End(task) => drop(task.send(outcome.map(drop))),
        }
    }
}

impl Request {
    pub fn of(Job { handler, request, arguments, returns, answer, halves }: Job) -> Self {
        let (arguments, answer) = (Mutex::new(Some(arguments)), Mutex::new(Some(answer)));
        Self { handler, raw: request, returns, arguments, halves: halves.into(), answer }
    }

    fn answer(&self, outcome: caloris::Result<Payload>) {
        let answer = self.answer.lock().take();
        if let Some(answer) = answer {
            answer.send(outcome);
        }
    }
}

#[pymethods]
impl Request {
    fn take_arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let arguments = self.arguments.lock().take();
        to_python(py, arguments.unwrap_or(Dynamic::Null))
    }

    fn take_channel(&self, py: Python<'_>) -> PyResult<Option<Channel>> {
        let halves = self.halves.lock().take();
        halves.map(|halves| Channel::new(halves, &self.returns, false)).transpose().or_raise(py)
    }

    /// Raises if the value does not fit, and then has not answered.
    fn reply(&self, value: Bound<'_, PyAny>) -> PyResult<()> {
        let is_channel = matches!(*self.answer.lock(), Some(Answer::End(_)));
        let shape = if is_channel { &Shape::Unit } else { &*self.returns };
        let reply = encode(shape, &value, self.raw.engine().max_value_bytes());
        self.answer(Ok(reply.or_raise(value.py())?));
        Ok(())
    }

    /// Without a `kind`, it is the handler's own failure.
    fn fail(&self, message: &str, kind: Option<&str>, may_have_run: bool) {
        let kind = kind.and_then(|name| serde_json::from_value(name.into()).ok());
        self.answer(Err(match kind {
            Some(kind) if may_have_run => Error::failed(kind, message),
            Some(kind) => Error::refused(kind, message),
            None => Error::handler(message),
        }));
    }

    fn keep(&self, thing: Py<PyAny>) {
        self.raw.keep(thing);
    }

    fn metadata(&self) -> BTreeMap<&str, &str> {
        self.raw.all_metadata().collect()
    }

    fn time_left(&self) -> Option<f64> {
        self.raw.time_left().map(|span| span.as_secs_f64())
    }

    fn is_cancelled(&self) -> bool {
        self.raw.is_cancelled()
    }

    fn cancelled(&self) -> Operation {
        let request = self.raw.clone();
        Operation::unit(async move {
            request.cancelled().await;
            Ok(())
        })
    }
}
