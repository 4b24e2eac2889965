//! Anything that Python can block on or await.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_util::future::Either;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::jobs::{Job, Jobs};
use crate::waiting::block;

/// What makes the result, once the thread has the GIL again.
type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn Future<Output = Finish> + Send>>;

/// It has begun. Dropping it gives it up.
#[pyclass(frozen)]
pub struct Operation(Mutex<Option<Work>>);

impl Operation {
    pub fn new<T: Send + 'static>(
        future: impl Future<Output = caloris::Result<T>> + Send + 'static,
        convert: fn(Python<'_>, T) -> PyResult<Py<PyAny>>,
    ) -> Self {
        let work = async move {
            let outcome = future.await;
            Box::new(move |py: Python<'_>| convert(py, outcome.or_raise(py)?)) as Finish
        };
        Self(Mutex::new(Some(Box::pin(work))))
    }

    /// One whose result is `None`.
    pub fn unit(future: impl Future<Output = caloris::Result<()>> + Send + 'static) -> Self {
        Self::new(future, |py, ()| Ok(py.None()))
    }

    fn take(&self) -> PyResult<Work> {
        self.0.lock().take().ok_or_else(|| PyRuntimeError::new_err("the operation has ended"))
    }

    /// Blocks until it ends. Meanwhile it hands the plain ones of `jobs` to `serve`.
    pub fn wait(
        &self,
        py: Python<'_>,
        engine: &caloris::Engine,
        jobs: Option<&Jobs>,
        serve: impl Fn(Job) -> PyResult<()>,
    ) -> PyResult<Py<PyAny>> {
        let mut work = self.take()?;
        // A channel's next value is often there already, which is not worth giving the GIL up for.
        if let Poll::Ready(finish) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return finish(py);
        }
        loop {
            let next = block(py, engine, |cx| match (work.as_mut().poll(cx), jobs) {
                (Poll::Pending, Some(jobs)) => jobs.poll_plain(cx).map(Either::Right),
                (ended, _) => ended.map(Either::Left),
            });
            match next? {
                Either::Left(finish) => return finish(py),
                Either::Right(job) => serve(job)?,
            }
        }
    }

    /// Its result, unless it has to wait for `waker`.
    pub fn poll(&self, py: Python<'_>, waker: &Waker) -> PyResult<Option<Py<PyAny>>> {
        let mut work = self.take()?;
        match work.as_mut().poll(&mut Context::from_waker(waker)) {
            Poll::Ready(finish) => return finish(py).map(Some),
            Poll::Pending => *self.0.lock() = Some(work),
        }
        Ok(None)
    }
}

#[pymethods]
impl Operation {
    fn cancel(&self) {
        drop(self.take());
    }
}
