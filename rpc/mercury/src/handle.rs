//! `hg_handle_t`: a call or a request.
//!
//! | phase | from | until |
//! |---|---|---|
//! | `Idle` | the start, and just before each callback | a forward or a response |
//! | `Calling` | a forward | it is triggered with its reply, or cancelled |
//! | `Responding` | a response that its caller has to pull | it has been pulled, or is cancelled |
//! | `Ended` | a short response, or a cancellation | it is triggered |
//!
//! C's references are counted apart from the `Arc`'s, since Margo reads the count. Together they hold
//! one of the `Arc`'s. An entry in the queue may be stale, and then triggering it does nothing.

use std::cell::UnsafeCell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};
use std::task::{self, Poll, Wake, Waker};

use caloris::raw::{self, Payload};
use caloris::{Bytes, Error, ErrorKind};
use parking_lot::Mutex;

use crate::abi::{Callback, Direction, Info, Opaque, ProcFn, Subject, UserData};
use crate::address::Address;
use crate::class::Context;
use crate::code::{Code, Result};
use crate::message::{LONGEST_INLINE, Message};
use crate::proc::{Encoded, Proc};
use crate::queue::{Arrival, Completion, discard};
use crate::registry::Registration;

pub struct Handle {
    /// C reads it without a lock. It is written only under that of `state`.
    info: UnsafeCell<Info>,
    references: AtomicI32,
    /// The pointer in `state.data`, which Margo asks for at every step.
    data: AtomicPtr<std::ffi::c_void>,
    context: Arc<Context>,
    state: Mutex<State>,
}

// SAFETY: Rust only writes to `info`, and does so under a lock.
unsafe impl Sync for Handle {}

struct State {
    address: Option<Arc<Address>>,
    registration: Option<Arc<Registration>>,
    data: UserData,
    phase: Phase,
    input: Message,
    output: Message,
    request: Request,
}

enum Phase {
    Idle,
    Calling(Callback, raw::PendingCall),
    /// The flag is set once the reply has been pulled, or its caller has gone.
    Responding(Callback, Arc<AtomicBool>),
    Ended(Callback, Code),
}

/// What a handle owes to a caller.
enum Request {
    None,
    Unanswered(raw::Responder),
    /// It counts against the budget until the handle goes.
    OneWay(raw::Responder),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Input,
    Output,
}

/// A long reply, which tells its handle when the engine lets go of it.
struct LongReply {
    bytes: Vec<u8>,
    is_gone: Arc<AtomicBool>,
    handle: Waker,
}

/// Runs a request's handler, and returns whether there was one.
pub fn serve(context: &Arc<Context>, arrival: Arrival) -> bool {
    let registration = &arrival.registration;
    let Some(handler) = registration.functions().handler.filter(|_| !registration.is_removed())
    else {
        refuse(arrival);
        return false;
    };
    let Arrival { registration, caller, arguments, responder, is_one_way } = arrival;
    let request = if is_one_way { Request::OneWay } else { Request::Unanswered }(responder);
    let handle = Handle::with(context, Some(caller), Some(registration), arguments, request);
    // SAFETY: it was registered as a handler, and gets the handle's one reference.
    unsafe { handler(handle.cast()) };
    true
}

#[cold]
#[inline(never)]
fn refuse(arrival: Arrival) {
    let why = match arrival.registration.is_removed() {
        true => Error::new(ErrorKind::UnknownRpc, "the peer has deregistered this RPC"),
        false => Error::handler("the peer has registered this RPC without a handler"),
    };
    arrival.refuse(why);
}

impl Handle {
    /// It has one reference. An `id` of 0 is none.
    pub fn create(
        context: &Arc<Context>,
        address: Option<Arc<Address>>,
        id: u64,
    ) -> Result<*const Self> {
        let registration = (id != 0).then(|| context.class.registry.get(id)).transpose()?;
        Ok(Self::with(context, address, registration, Message::default(), Request::None))
    }

    fn with(
        context: &Arc<Context>,
        address: Option<Arc<Address>>,
        registration: Option<Arc<Registration>>,
        input: Message,
        request: Request,
    ) -> *const Self {
        let (data, phase, output) = (UserData::NONE, Phase::Idle, Message::default());
        let state = State { address, registration, data, phase, input, output, request };
        Arc::into_raw(Arc::new(Self {
            info: UnsafeCell::new(state.info(context)),
            references: AtomicI32::new(1),
            data: AtomicPtr::default(),
            context: Arc::clone(context),
            state: Mutex::new(state),
        }))
    }

    pub fn info(&self) -> *const Info {
        self.info.get()
    }

    pub fn references(&self) -> i32 {
        self.references.load(Acquire)
    }

    pub fn retain(&self) {
        self.references.fetch_add(1, Relaxed);
    }

    /// # Safety
    /// The caller must have one of C's references, which it gives up.
    pub unsafe fn release(handle: *const Self) {
        // SAFETY: that reference keeps it alive, and the last of them owns the `Arc` from `with`.
        unsafe {
            if (*handle).references.fetch_sub(1, AcqRel) == 1 {
                let handle = Arc::from_raw(handle);
                let data = handle.state.lock().data.take();
                data.free();
                discard(handle);
            }
        }
    }

    pub fn data(&self) -> Opaque {
        Opaque(self.data.load(Acquire))
    }

    /// What it replaces is not freed.
    pub fn set_data(&self, data: UserData) {
        let mut state = self.state.lock();
        self.data.store(data.pointer().0, Release);
        state.data = data;
    }

    pub fn reset(&self, address: Option<&Arc<Address>>, id: u64) -> Result {
        let state = &mut *self.state.lock();
        state.check_idle()?;
        let is_current = |known: &Arc<Registration>| known.id == id && !known.is_removed();
        if id != 0 && !state.registration.as_ref().is_some_and(is_current) {
            state.registration = Some(self.context.class.registry.get(id)?);
        }
        let is_known = |new| state.address.as_ref().is_some_and(|old| Arc::ptr_eq(old, new));
        if let Some(address) = address.filter(|new| !is_known(new)) {
            state.address = Some(Arc::clone(address));
        }
        state.input.clear();
        state.output.clear();
        state.request.abandon();
        // SAFETY: the lock is held, and C must not read it during a reset.
        unsafe { self.info.get().write(state.info(&self.context)) };
        Ok(())
    }

    /// # Safety
    /// `input` must be null, or a value for the RPC's proc.
    pub unsafe fn forward(self: &Arc<Self>, callback: Callback, input: Opaque) -> Result {
        let (function, mut proc) = self.prepare(Side::Input)?;
        if let Some(function) = function.filter(|_| !input.0.is_null()) {
            // SAFETY: promised by the caller.
            unsafe { proc.run(function, input) }?;
        }
        self.send_call(callback, proc.encoded().expect("it encodes"))
    }

    /// # Safety
    /// `output` must be null, or a value for the RPC's proc.
    pub unsafe fn respond(self: &Arc<Self>, callback: Callback, output: Opaque) -> Result {
        let (function, mut proc) = self.prepare(Side::Output)?;
        if let Some(function) = function.filter(|_| !output.0.is_null()) {
            // SAFETY: promised by the caller.
            unsafe { proc.run(function, output) }?;
        }
        self.send_reply(callback, proc.encoded().expect("it encodes"))
    }

    /// Checks that it may send, and gives what encodes the value.
    #[inline(always)]
    fn prepare(&self, side: Side) -> Result<(Option<ProcFn>, Proc)> {
        let (state, eager) = (self.state.lock(), self.context.class.eager);
        state.check_idle()?;
        let eager_bytes = match side {
            Side::Input => eager.request,
            Side::Output => state.request.check_answerable().map(|()| eager.reply)?,
        };
        // A call to oneself sees a bulk handle's memory itself, as on Mercury.
        let eager_bytes = if state.target()?.0.is_own { 0 } else { eager_bytes };
        Ok((state.proc(side), Proc::encoder(eager_bytes)))
    }

    #[inline(never)]
    fn send_call(self: &Arc<Self>, callback: Callback, input: &mut Encoded) -> Result {
        let payload = match input.len() {
            ..=LONGEST_INLINE => Payload::from(&input[..]),
            _ => std::mem::take(input).into_vec().into(),
        };
        let state = &mut *self.state.lock();
        state.check_idle()?;
        let (address, registration) = state.target()?;
        self.context.class.addresses.note_call(address);
        let call = address.peer.call_raw(&registration.rpc, payload);
        let call = if registration.is_one_way() { call.one_way() } else { call };
        state.phase = Phase::Calling(callback, call.into_future());
        self.retain();
        state.output.clear();
        if self.advance(state) {
            self.wake_by_ref();
        }
        Ok(())
    }

    #[inline(never)]
    fn send_reply(self: &Arc<Self>, callback: Callback, output: &mut Encoded) -> Result {
        let state = &mut *self.state.lock();
        let responder = state.request.take_responder()?;
        if output.len() <= LONGEST_INLINE && output.len() <= responder.max_bytes() {
            responder.send(Ok(output[..].into()));
            state.phase = Phase::Ended(callback, Code::SUCCESS);
            self.retain();
            self.wake_by_ref();
            return Ok(());
        }
        // The callback tells the program that it may end, so it has to wait for the caller.
        let (is_gone, handle) = (Arc::<AtomicBool>::default(), Arc::clone(self).into());
        state.phase = match (output.len(), responder.max_bytes()) {
            (len, max) if len > max => {
                let why = format_args!("a reply of {len} bytes is over `max_value_bytes`, {max}");
                Phase::Ended(callback, Code::MSGSIZE.because(why))
            }
            _ => Phase::Responding(callback, Arc::clone(&is_gone)),
        };
        self.retain();
        let reply = LongReply { bytes: std::mem::take(output).into_vec(), is_gone, handle };
        responder.send(Ok(Bytes::from(bytes::Bytes::from_owner(reply)).into()));
        Ok(())
    }

    pub fn cancel(self: &Arc<Self>) {
        let state = &mut *self.state.lock();
        self.advance(state);
        if let Phase::Calling(callback, _) | Phase::Responding(callback, _) = state.phase {
            state.phase = Phase::Ended(callback, Code::CANCELED);
        }
        if let Phase::Ended(..) = state.phase {
            self.wake_by_ref();
        }
    }

    /// Looks whether its operation has ended. If not, it is queued when that may have changed.
    fn advance(self: &Arc<Self>, state: &mut State) -> bool {
        let (callback, code) = match &mut state.phase {
            Phase::Calling(callback, call) => {
                let waker = Waker::from(Arc::clone(self));
                let Poll::Ready(reply) =
                    Pin::new(call).poll(&mut task::Context::from_waker(&waker))
                else {
                    return false;
                };
                let received = reply.map(|reply| state.output.set_reply(reply));
                (*callback, Code::of(received.map_err(Code::from)))
            }
            Phase::Responding(callback, is_gone) if is_gone.load(Acquire) => {
                (*callback, Code::SUCCESS)
            }
            Phase::Responding(..) | Phase::Idle => return false,
            Phase::Ended(..) => return true,
        };
        state.phase = Phase::Ended(callback, code);
        true
    }

    #[inline(never)]
    fn take_end(self: &Arc<Self>) -> Option<(Callback, Code)> {
        let state = &mut *self.state.lock();
        self.advance(state);
        let Phase::Ended(callback, code) = state.phase else { return None };
        state.phase = Phase::Idle;
        Some((callback, code))
    }

    /// Decodes a message into `value`, which then holds a reference.
    ///
    /// # Safety
    /// `value` must suit the RPC's proc, and the handle must not be used again meanwhile.
    pub unsafe fn decode(&self, side: Side, value: Opaque) -> Result {
        let mut state = self.state.lock();
        let function = state.proc(side);
        let message = if side == Side::Input { &mut state.input } else { &mut state.output };
        // SAFETY: only a reset or a forward changes the message.
        let mut proc = unsafe { Proc::decoder(message.bytes(), message.lease.clone()) };
        drop(state);
        // SAFETY: promised by the caller.
        unsafe { proc.run(function.ok_or_else(no_proc)?, value) }?;
        self.retain();
        Ok(())
    }

    /// Frees what `value` holds, and its reference.
    ///
    /// # Safety
    /// It must have been decoded from that side of `handle`.
    pub unsafe fn free_value(handle: *const Self, side: Side, value: Opaque) -> Result {
        // SAFETY: promised by the caller.
        unsafe {
            let function = (*handle).state.lock().proc(side).ok_or_else(no_proc)?;
            Proc::Free.run(function, value).map(|()| Self::release(handle))
        }
    }
}

fn no_proc() -> Code {
    Code::FAULT.because("the RPC has no proc for that value")
}

impl Completion for Handle {
    fn trigger(self: Arc<Self>) -> bool {
        let (end, handle) = (self.take_end(), Arc::as_ptr(&self));
        discard(self);
        let Some((callback, code)) = end else { return false };
        let (local, direction) = (Opaque::NULL, Direction::Push);
        callback.run(Subject { handle: Opaque::of(handle), local, direction, len: 0 }, code);
        // SAFETY: the operation took a reference as it began.
        unsafe { Self::release(handle) };
        true
    }
}

impl Wake for Handle {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.context.push(Arc::clone(self) as _);
    }
}

impl State {
    fn info(&self, context: &Arc<Context>) -> Info {
        Info {
            class: Opaque::of(Arc::as_ptr(&context.class)),
            context: Opaque::of(Arc::as_ptr(context)),
            address: self.address.as_ref().map_or(Opaque::NULL, |it| Opaque::of(Arc::as_ptr(it))),
            id: self.registration.as_ref().map_or(0, |it| it.id),
            context_id: 0,
        }
    }

    fn check_idle(&self) -> Result {
        match self.phase {
            Phase::Idle => Ok(()),
            _ => Err(Code::BUSY.because("the handle's last operation has not had its callback")),
        }
    }

    fn target(&self) -> Result<(&Address, &Registration)> {
        let both = self.address.as_deref().zip(self.registration.as_deref());
        both.ok_or_else(|| Code::INVALID_ARG.because("the handle has no address, or no id"))
    }

    fn proc(&self, side: Side) -> Option<ProcFn> {
        let functions = self.registration.as_ref()?.functions();
        if side == Side::Input { functions.input } else { functions.output }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.request.abandon();
    }
}

impl Request {
    fn check_answerable(&self) -> Result {
        match self {
            Self::Unanswered(_) => Ok(()),
            Self::OneWay(_) => Err(Code::OPNOTSUPPORTED.because("the caller wants no response")),
            Self::None => Err(Code::INVALID_ARG.because("the handle has no request to answer")),
        }
    }

    fn take_responder(&mut self) -> Result<raw::Responder> {
        self.check_answerable()?;
        match std::mem::replace(self, Self::None) {
            Self::Unanswered(responder) => Ok(responder),
            _ => unreachable!("it was checked"),
        }
    }

    fn abandon(&mut self) {
        match std::mem::replace(self, Self::None) {
            Self::None => {}
            Self::OneWay(responder) => responder.send(Ok(Payload::default())),
            Self::Unanswered(responder) => responder
                .send(Err(raw::Failure::handler("it destroyed its handle without responding"))),
        }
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
        self.handle.wake_by_ref();
    }
}
