//! What a handle has in flight, and what it owes to a caller.
//!
//! | phase | from | until |
//! |---|---|---|
//! | `Idle` | the start, and just before each callback | a forward or a response |
//! | `Calling` | a forward | it is polled with its reply, or cancelled |
//! | `Responding` | a response that its caller has to pull | it has been pulled, or is cancelled |
//! | `Ended` | one of those, or a short response | its callback is taken |

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};

use caloris::Bytes;
use caloris::raw::{self, Failure, Payload};

use crate::abi::Callback;
use crate::code::{Code, Result};
use crate::message::LONGEST_INLINE;
use crate::proc::Proc;

#[derive(Default)]
pub struct Operation {
    phase: Phase,
    responder: Option<raw::Responder>,
    /// Such a request needs no response, but counts against the budget until its handle goes.
    is_one_way: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Calling(Callback, raw::PendingCall),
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
    pub fn of_request(responder: raw::Responder, is_one_way: bool) -> Self {
        Self { phase: Phase::Idle, responder: Some(responder), is_one_way }
    }

    pub fn check_idle(&self) -> Result {
        match self.phase {
            Phase::Idle => Ok(()),
            _ => Err(Code::BUSY.because("the handle's last operation has not had its callback")),
        }
    }

    /// It must be idle.
    pub fn call(&mut self, callback: Callback, call: raw::PendingCall) {
        self.phase = Phase::Calling(callback, call);
    }

    pub fn respond(&mut self, callback: Callback, reply: &mut Proc<'_>, waker: &Waker) -> Result {
        self.check_idle()?;
        let Some(responder) = self.responder.take_if(|_| !self.is_one_way) else {
            return Err(match self.responder {
                Some(_) => Code::OPNOTSUPPORTED.because("the caller wants no response"),
                None => Code::INVALID_ARG.because("the handle has no request to answer"),
            });
        };
        self.phase = if reply.passed().len() <= LONGEST_INLINE.min(responder.max_bytes()) {
            responder.send(Ok(reply.passed().into()));
            Phase::Ended(callback, Code::SUCCESS)
        } else {
            send_long(responder, callback, reply.take_passed(), waker.clone())
        };
        Ok(())
    }

    /// Returns whether it has ended. If not, `waker` is woken when that may have changed.
    #[inline(always)]
    pub fn poll(&mut self, waker: &Waker, output: impl FnOnce(raw::Reply)) -> bool {
        let (callback, code) = match &mut self.phase {
            Phase::Calling(callback, call) => {
                match Pin::new(call).poll(&mut Context::from_waker(waker)) {
                    Poll::Ready(reply) => {
                        (*callback, Code::of(reply.map(output).map_err(Code::from)))
                    }
                    Poll::Pending => return false,
                }
            }
            Phase::Responding(callback, is_gone) if is_gone.load(Acquire) => {
                (*callback, Code::SUCCESS)
            }
            Phase::Responding(..) | Phase::Idle => return false,
            Phase::Ended(..) => return true,
        };
        self.phase = Phase::Ended(callback, code);
        true
    }

    pub fn cancel(&mut self) {
        if let Phase::Calling(callback, _) | Phase::Responding(callback, _) = self.phase {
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
        if let Some(responder) = self.responder.take() {
            responder.send(match self.is_one_way {
                true => Ok(Payload::default()),
                false => Err(Failure::handler("it destroyed its handle without responding")),
            });
        }
    }
}

/// The callback tells the program that it may end, so it has to wait for the caller.
#[cold]
fn send_long(responder: raw::Responder, callback: Callback, bytes: Vec<u8>, waker: Waker) -> Phase {
    let (len, max, is_gone) = (bytes.len(), responder.max_bytes(), Arc::<AtomicBool>::default());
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
