//! One end of a channel.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use caloris::raw::{self, Shape};
use caloris::{Error, ErrorKind};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::operation::Operation;
use crate::values::{encode, to_python};

#[pyclass(frozen)]
pub struct Channel {
    sender: Arc<Half<raw::Sender>>,
    receiver: Arc<Half<raw::Receiver>>,
    max_value_bytes: usize,
}

/// Several threads or tasks may use it, and one may close it while another waits.
struct Half<T> {
    /// `None` once it is closed.
    half: Mutex<Option<T>>,
    shape: Shape,
    turn: futures_util::lock::Mutex<()>,
    waiter: AtomicWaker,
}

impl<T> Half<T> {
    fn new(half: T, shape: &Shape) -> Arc<Self> {
        let (turn, waiter) = Default::default();
        Arc::new(Self { half: Mutex::new(Some(half)), shape: shape.clone(), turn, waiter })
    }

    async fn with<R>(
        &self,
        mut poll: impl FnMut(&mut T, &mut Context<'_>) -> Poll<caloris::Result<R>>,
    ) -> caloris::Result<R> {
        let _turn = self.turn.lock().await;
        poll_fn(|cx| {
            self.waiter.register(cx.waker());
            let closed =
                || Err(Error::failed(ErrorKind::Cancelled, "the channel is closed")).into();
            self.half.lock().as_mut().map_or_else(closed, |half| poll(half, cx))
        })
        .await
    }

    fn close(&self) -> Option<T> {
        let half = self.half.lock().take();
        self.waiter.wake();
        half
    }
}

impl Channel {
    pub fn new(
        (sender, receiver): (raw::Sender, raw::Receiver),
        both: &Shape,
        is_caller: bool,
    ) -> caloris::Result<Self> {
        let malformed = || Error::failed(ErrorKind::TypeMismatch, "its shape is not a channel's");
        let (up, down) = both.channel_parts().ok_or_else(malformed)?;
        let (sent, received) = if is_caller { (up, down) } else { (down, up) };
        let max_value_bytes = sender.max_value_bytes();
        Ok(Self {
            sender: Half::new(sender, sent),
            receiver: Half::new(receiver, received),
            max_value_bytes,
        })
    }
}

#[pymethods]
impl Channel {
    fn send(&self, value: Bound<'_, PyAny>) -> PyResult<Operation> {
        let value =
            encode(&self.sender.shape, &value, self.max_value_bytes).or_raise(value.py())?;
        let (sender, mut value) = (Arc::clone(&self.sender), Some(value));
        let send = move |half: &mut raw::Sender, cx: &mut Context<'_>| {
            value.take().map_or(Ok(()), |value| half.enqueue(value))?;
            half.poll_flush(cx)
        };
        Ok(Operation::unit(async move { sender.with(send).await }))
    }

    /// Its result is the next value in a tuple, or `None` at the end.
    fn receive(&self) -> Operation {
        let receiver = Arc::clone(&self.receiver);
        let next = async move {
            let decode = |item: raw::Item<'_>| item.decode_dynamic(&receiver.shape);
            receiver.with(|half, cx| half.poll_recv(cx).map(|it| it?.map(decode).transpose())).await
        };
        Operation::new(next, |py, value| {
            value.map(|it| to_python(py, it)).transpose()?.map(|it| (it,)).into_py_any(py)
        })
    }

    fn finish(&self) {
        self.sender.close().iter_mut().for_each(raw::Sender::finish);
    }

    fn close(&self) {
        drop((self.sender.close(), self.receiver.close()));
    }
}
