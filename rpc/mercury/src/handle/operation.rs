//! What a handle has in flight, and what it owes to a caller.
//!
//! | phase | from | until |
//! |---|---|---|
//! | `Idle` | the start, and just before each callback | a forward or a response |
//! | `Calling` | a forward | it is polled with its reply, or cancelled |
//! | `Notifying` | a one-way forward | the engine has taken its message, or it is cancelled |
//! | `Responding` | a response that its caller has to pull | it has been pulled, or is cancelled |
//! | `Flushing` | a message that waits for its peer to read others | a ping behind it ends, or it is cancelled |
//! | `Ended` | one of those, or a response that has left | its callback is taken |
//!
//! A callback tells the program that it may end. So none comes while this process still has the message.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker, ready};

use caloris::builtin::PING;
use caloris::raw::{self, Payload};
use caloris::{Bytes, Peer, PendingCall, Request};

use crate::abi::Callback;
use crate::code::{Code, Result};
use crate::message::LONGEST_INLINE;
use crate::proc::Proc;

#[derive(Default)]
pub struct Operation {
    phase: Phase,
    /// A one-way request needs no response, but counts against the budget until its handle goes.
    unanswered: Option<(Request, raw::Responder)>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Calling(Callback, raw::PendingCall),
    Notifying(Callback, raw::PendingCall, Peer),
    Flushing(Callback, PendingCall<u64>),
    /// The flag is set once the reply has been pulled, or its caller has gone.
    Responding(Callback, Arc<AtomicBool>),
    Ended(Callback, Code),
}

/// A long reply, which tells its handle when the engine lets go of it.
struct LongReply {
    bytes: Vec<u8>,
    is_gone: Arc<AtomicBool>,
    waker: Waker,
}

impl Operation {
    pub fn of_request(request: Request, responder: raw::Responder) -> Self {
        Self { phase: Phase::Idle, unanswered: Some((request, responder)) }
    }

    pub fn check_idle(&self) -> Result {
        match self.phase {
            Phase::Idle => Ok(()),
            _ => Err(Code::BUSY.because("the handle's last operation has not had its callback")),
        }
    }

    /// It must be idle.
    #[inline(always)]
    pub fn call(&mut self, callback: Callback, call: raw::Call<'_>) {
        self.phase = Phase::Calling(callback, call.into_future());
    }

    /// It must be idle.
    pub fn notify(&mut self, callback: Callback, call: raw::Call<'_>, peer: &Peer) {
        self.phase = Phase::Notifying(callback, call.one_way().into_future(), peer.clone());
    }

    pub fn respond(&mut self, callback: Callback, reply: &mut Proc<'_>, waker: &Waker) -> Result {
        self.check_idle()?;
        let Some((request, responder)) = self.unanswered.take_if(|(it, _)| !it.is_one_way()) else {
            return Err(match self.unanswered {
                Some(_) => Code::OPNOTSUPPORTED.because("the caller wants no response"),
                None => Code::INVALID_ARG.because("the handle has no request to answer"),
            });
        };
        if reply.encoded().len() > LONGEST_INLINE.min(responder.max_value_bytes()) {
            self.phase = send_long(responder, callback, reply.take_encoded(), waker.clone());
            return Ok(());
        }
        responder.send(Ok(reply.encoded().into()));
        self.phase = match request.unsent_bytes() {
            0 => Phase::Ended(callback, Code::SUCCESS),
            _ => flush(callback, &request.caller()),
        };
        Ok(())
    }

    /// Returns whether it has ended. If not, `waker` is woken when that may have changed.
    #[inline(always)]
    pub fn poll(&mut self, waker: &Waker, output: impl FnOnce(raw::Reply)) -> bool {
        let cx = &mut Context::from_waker(waker);
        match &mut self.phase {
            Phase::Calling(callback, call) => {
                let Poll::Ready(reply) = Pin::new(call).poll(cx) else { return false };
                self.phase =
                    Phase::Ended(*callback, Code::of(reply.map(output).map_err(Code::from)));
                true
            }
            Phase::Ended(..) => true,
            _ => self.poll_delivery(cx).is_ready(),
        }
    }

    #[inline(never)]
    fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Notifying(callback, call, peer) => match ready!(Pin::new(call).poll(cx)) {
                    Ok(_) if peer.unsent_bytes() > 0 => flush(*callback, peer),
                    sent => Phase::Ended(*callback, Code::of(sent.map(drop).map_err(Code::from))),
                },
                // A peer that has gone wants nothing more.
                Phase::Flushing(callback, ping) => {
                    let _ = ready!(Pin::new(ping).poll(cx));
                    Phase::Ended(*callback, Code::SUCCESS)
                }
                Phase::Responding(callback, is_gone) if is_gone.load(Acquire) => {
                    Phase::Ended(*callback, Code::SUCCESS)
                }
                Phase::Ended(..) => return Poll::Ready(()),
                _ => return Poll::Pending,
            };
        }
    }

    pub fn cancel(&mut self) {
        if let Phase::Calling(callback, _)
        | Phase::Notifying(callback, ..)
        | Phase::Flushing(callback, _)
        | Phase::Responding(callback, _) = self.phase
        {
            self.phase = Phase::Ended(callback, Code::CANCELED);
        }
    }

    pub fn take_end(&mut self) -> Option<(Callback, Code)> {
        let Phase::Ended(callback, code) = self.phase else { return None };
        self.phase = Phase::Idle;
        Some((callback, code))
    }

    /// Ends a request that has had no response.
    pub fn abandon(&mut self) {
        if let Some((request, responder)) = self.unanswered.take() {
            responder.send(match request.is_one_way() {
                true => Ok(Payload::default()),
                false => Err(caloris::Error::handler("it destroyed its handle without responding")),
            });
        }
    }
}

#[cold]
fn flush(callback: Callback, peer: &Peer) -> Phase {
    Phase::Flushing(callback, peer.call(PING, &0).timeout(None).into_future())
}

#[cold]
fn send_long(responder: raw::Responder, callback: Callback, bytes: Vec<u8>, waker: Waker) -> Phase {
    let (len, max, is_gone) =
        (bytes.len(), responder.max_value_bytes(), Arc::<AtomicBool>::default());
    let reply = LongReply { bytes, is_gone: Arc::clone(&is_gone), waker };
    responder.send(Ok(Bytes::from(bytes::Bytes::from_owner(reply)).into()));
    if len > max {
        let why = format_args!("a reply of {len} bytes is over `max_value_bytes`, {max}");
        return Phase::Ended(callback, Code::MSGSIZE.because(why));
    }
    Phase::Responding(callback, is_gone)
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl AsRef<[u8]> for LongReply {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for LongReply {
    fn drop(&mut self) {
        self.is_gone.store(true, Release);
        self.waker.wake_by_ref();
    }
}
