//! Many calls from one thread, with a bounded number in flight.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::stream::{FuturesUnordered, StreamExt};

use super::peer::PeerOnShard;
use super::raw;
use crate::{Call, Engine, PendingCall, Result, Value};

/// Calls whose results are taken as they arrive. `K` tells them apart. Dropping it cancels them.
///
/// A call is sent, and its time starts to run, when it gets a place in the window.
#[must_use = "nothing is sent before `next` or `wait_next`"]
pub struct CallSet<K, R> {
    engine: Engine,
    window: usize,
    waiting: VecDeque<(K, Box<dyn FnOnce() -> raw::PendingCall + Send>)>,
    in_flight: FuturesUnordered<Keyed<K, R>>,
}

struct Keyed<K, R>(Option<K>, PendingCall<R>);

impl<K, R> Unpin for Keyed<K, R> {}

impl<K, R: Value> Future for Keyed<K, R> {
    /// The peer comes with a failure.
    type Output = (K, Result<R>, Option<Arc<PeerOnShard>>);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.1).poll(cx));
        let peer = result.is_err().then(|| Arc::clone(self.1.raw.callee()));
        Poll::Ready((self.0.take().expect("a call ends once"), result, peer))
    }
}

impl Engine {
    /// An empty set that keeps up to `window` calls in flight.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// let mut calls = engine.call_set(8);
    /// (0..100).for_each(|number| calls.push(number, peer.call(caloris::builtin::PING, &number)));
    /// while let Some((number, reply)) = calls.wait_next()? {
    ///     assert_eq!(reply?, number);
    /// }
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn call_set<K, R>(&self, window: usize) -> CallSet<K, R> {
        CallSet {
            engine: self.clone(),
            window: window.max(1),
            waiting: VecDeque::new(),
            in_flight: FuturesUnordered::new(),
        }
    }
}

impl<K, R: Value> CallSet<K, R> {
    /// Adds a call. More can be added at any time.
    ///
    /// If its peer belongs to another engine, something else has to drive that one.
    pub fn push(&mut self, key: K, call: Call<'_, R>) {
        self.waiting.push_back((key, Box::new(call.raw.postpone())));
    }

    /// The next call to end, or `None` if none is left.
    pub async fn next(&mut self) -> Option<(K, Result<R>)> {
        self.next_with_peer().await.map(|(key, result, _)| (key, result))
    }

    async fn next_with_peer(&mut self) -> Option<<Keyed<K, R> as Future>::Output> {
        self.engine.batch(|| {
            let room = (self.window - self.in_flight.len()).min(self.waiting.len());
            self.in_flight.extend(
                self.waiting
                    .drain(..room)
                    .map(|(key, send)| Keyed(Some(key), PendingCall::of(send()))),
            );
        });
        poll_fn(|cx| self.in_flight.poll_next_unpin(cx)).await
    }

    /// Like [`next`](Self::next), but it blocks as [`PendingCall::wait`] does.
    pub fn wait_next(&mut self) -> Result<Option<(K, Result<R>)>> {
        let ended = self.engine.clone().block_on(self.next_with_peer())?;
        Ok(ended.map(|(key, result, peer)| {
            peer.iter().for_each(|peer| peer.resolve_if_unconnected());
            (key, result)
        }))
    }
}

impl<K, R> fmt::Debug for CallSet<K, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallSet")
            .field("in_flight", &self.in_flight.len())
            .field("waiting", &self.waiting.len())
            .finish()
    }
}
