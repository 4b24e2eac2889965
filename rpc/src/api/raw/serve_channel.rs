//! The handler's side of a channel's call, from its opening to its answer.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{Either, select};

use super::channel::Ends;
use super::{Arguments, Payload, Receiver, Sender};
use crate::shard::ChannelEnd;
use crate::{Error, ErrorKind, Request, Result};

/// Ends the channel even if its task is dropped, or panics.
struct Open(Arc<ChannelEnd>);

impl Drop for Open {
    fn drop(&mut self) {
        let why = match self.0.shard.node.lifecycle.is_closing() {
            true => Error::shut_down(),
            false => Error::new(ErrorKind::Cancelled, "the handler has failed"),
        };
        let _ = self.0.finish(Err(why));
    }
}

/// A handler that fails at once opens nothing, so that its caller can turn to another peer. Its future
/// is dropped at the end of this, and with it the halves that it still holds.
async fn run_announced(handler: impl Future<Output = Result<()>>, end: &ChannelEnd) -> Result<()> {
    let mut handler = pin!(handler);
    let first = poll_fn(|cx| Poll::Ready(handler.as_mut().poll(cx))).await?;
    end.announce();
    if first.is_pending() { handler.await } else { Ok(()) }
}

/// Runs `prepare` on the arguments. Unless that fails, it runs the handler with the channel's halves.
pub(super) fn serve<H, F, P>(
    request: Request,
    arguments: Arguments<'_>,
    prepare: &P,
) -> impl Future<Output = Result<Payload>> + Send + use<H, F, P>
where
    P: Fn(Request, Arguments<'_>) -> Result<H>,
    H: FnOnce(Sender, Receiver) -> F + Send,
    F: Future<Output = Result<()>> + Send,
{
    let handler = match request.state.context.as_ref().is_some_and(|it| it.is_channel) {
        true => prepare(request.clone(), arguments),
        false => {
            Err(Error::refused(ErrorKind::TypeMismatch, "it is a channel, so `open` its call"))
        }
    };
    async move {
        let (handler, engine) = (handler?, request.engine());
        let open = Open(ChannelEnd::accept(&engine.shard, &request.state));
        let (Ends(sender, receiver), end) = (Ends::new(&open.0), &open.0);
        let work = async {
            run_announced(handler(sender, receiver), end).await?;
            // Halves that the handler has handed on would otherwise hold a shutdown up.
            let (unused, ending) = (poll_fn(|cx| end.poll_unused(cx)), engine.shutting_down());
            let outcome = match select(unused, pin!(ending)).await {
                Either::Left(_) if end.is_cut_short() => {
                    Err(Error::handler("the handler has dropped its sender with values unsent"))
                }
                Either::Left(_) => Ok(()),
                _ => Err(Error::failed(ErrorKind::ShutDown, "the peer is shutting down")),
            };
            end.finish(outcome).map(|()| Payload::default())
        };
        let watch = async {
            request.cancelled().await;
            let is_late = request.time_left().is_some_and(|left| left.is_zero());
            let _ = end.finish(Err(if is_late { Error::timed_out() } else { Error::cancelled() }));
            pending().await
        };
        select(pin!(work), pin!(watch)).await.factor_first().0
    }
}
