//! `hg_handle_t`: a call or a request.
//!
//! C's references are counted apart from the `Arc`'s, since Margo reads the count. Together they hold
//! one of the `Arc`'s. An entry in the queue may be stale, and then triggering it does nothing.
//!
//! Only the operation has a lock, since cancelling and triggering race. For the rest, Mercury's rules
//! hold: nothing uses a handle while it is reset, and nothing decodes its output while a call is in flight.

mod operation;

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use caloris::raw::Payload;
use caloris::{Error, ErrorKind};
use futures_util::task::{ArcWake, waker_ref};
use parking_lot::Mutex;

use self::operation::Operation;
use crate::abi::{Callback, Direction, Info, Opaque, ProcFn, Subject, UserData};
use crate::address::Address;
use crate::class::Context;
use crate::code::{Code, Result};
use crate::message::{LONGEST_INLINE, Message};
use crate::proc::{Proc, Scratch};
use crate::queue::{Arrival, Completion, discard};
use crate::registry::Registration;

pub struct Handle {
    references: AtomicI32,
    pub data: UserData,
    context: Arc<Context>,
    operation: Mutex<Operation>,
    /// Only a reset writes to these two.
    target: UnsafeCell<Target>,
    input: UnsafeCell<Message>,
    /// Written under the operation's lock: by a reset, and as a call begins and ends.
    output: UnsafeCell<Message>,
}

// SAFETY: the methods that read or write its cells have their callers keep the rules above.
unsafe impl Sync for Handle {}

struct Target {
    /// The same, for C.
    info: Info,
    address: Option<Arc<Address>>,
    registration: Option<Arc<Registration>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Input,
    Output,
}

/// Runs a request's handler, and returns whether there was one.
#[inline(always)]
pub fn serve(context: &Arc<Context>, arrival: Arrival) -> bool {
    let registration = &arrival.registration;
    let Some(handler) = registration.functions().handler.filter(|_| !registration.is_removed())
    else {
        refuse(arrival);
        return false;
    };
    let Arrival { registration, caller, arguments, responder, request } = arrival;
    let target = Target::new(context, Some(caller), Some(registration));
    let handle =
        Handle::with(context, target, arguments, Operation::of_request(request, responder));
    // SAFETY: it was registered as a handler, and gets the handle's one reference.
    unsafe { handler(handle.cast()) };
    true
}

#[cold]
#[inline(never)]
fn refuse(arrival: Arrival) {
    let why = match arrival.registration.is_removed() {
        true => Error::refused(ErrorKind::UnknownRpc, "the peer has deregistered this RPC"),
        false => {
            Error::refused(ErrorKind::Handler, "the peer has registered this RPC without a handler")
        }
    };
    arrival.refuse(why);
}

impl Target {
    fn new(
        context: &Arc<Context>,
        address: Option<Arc<Address>>,
        registration: Option<Arc<Registration>>,
    ) -> Self {
        let info = Info {
            class: Opaque::of(Arc::as_ptr(&context.class)),
            context: Opaque::of(Arc::as_ptr(context)),
            address: address.as_ref().map_or(Opaque::NULL, |it| Opaque::of(Arc::as_ptr(it))),
            id: registration.as_ref().map_or(0, |it| it.id),
            context_id: 0,
        };
        Self { info, address, registration }
    }

    fn address_and_rpc(&self) -> Result<(&Address, &Registration)> {
        let both = self.address.as_deref().zip(self.registration.as_deref());
        both.ok_or_else(|| Code::INVALID_ARG.because("the handle has no address, or no id"))
    }

    fn proc(&self, side: Side) -> Option<ProcFn> {
        let functions = self.registration.as_ref()?.functions();
        if side == Side::Input { functions.input } else { functions.output }
    }
}

impl Handle {
    /// It has one reference. An `id` of 0 is none.
    pub fn create(
        context: &Arc<Context>,
        address: Option<Arc<Address>>,
        id: u64,
    ) -> Result<*const Self> {
        let registration = (id != 0).then(|| context.class.registry.get(id)).transpose()?;
        let target = Target::new(context, address, registration);
        Ok(Self::with(context, target, Message::default(), Operation::default()))
    }

    #[inline(always)]
    fn with(
        context: &Arc<Context>,
        target: Target,
        input: Message,
        operation: Operation,
    ) -> *const Self {
        Arc::into_raw(Arc::new(Self {
            references: AtomicI32::new(1),
            data: UserData::default(),
            context: Arc::clone(context),
            operation: Mutex::new(operation),
            target: target.into(),
            input: input.into(),
            output: UnsafeCell::default(),
        }))
    }

    /// Keep it no longer than until C code runs, which may reset the handle.
    fn target(&self) -> &Target {
        // SAFETY: the caller of `reset` promises that nothing else uses the handle meanwhile.
        unsafe { &*self.target.get() }
    }

    pub fn info(&self) -> *const Info {
        // SAFETY: it only names the field.
        unsafe { &raw const (*self.target.get()).info }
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
                (*handle).data.free();
                discard(Arc::from_raw(handle));
            }
        }
    }

    /// # Safety
    /// Nothing else may use the handle meanwhile, except to cancel or to trigger it.
    pub unsafe fn reset(&self, address: Option<&Arc<Address>>, id: u64) -> Result {
        let (operation, old) = (&mut *self.operation.lock(), self.target());
        operation.check_idle()?;
        let is_current = |known: &Arc<Registration>| known.id == id && !known.is_removed();
        let is_new_id = id != 0 && !old.registration.as_ref().is_some_and(is_current);
        let registration = is_new_id.then(|| self.context.class.registry.get(id)).transpose()?;
        let address = address.filter(|new| Opaque::of(Arc::as_ptr(new)) != old.info.address);
        let new = (address.is_some() || registration.is_some()).then(|| {
            let address = address.or(old.address.as_ref()).cloned();
            Target::new(&self.context, address, registration.or_else(|| old.registration.clone()))
        });
        operation.abandon();
        // SAFETY: promised by the caller, and the lock is held.
        unsafe {
            new.into_iter().for_each(|new| *self.target.get() = new);
            (*self.input.get()).clear();
            (*self.output.get()).clear();
        }
        Ok(())
    }

    /// Forwards the input, or responds with the output.
    ///
    /// # Safety
    /// `value` must be null, or suit the RPC's proc. Nothing may be decoding the handle's output.
    #[inline(always)]
    pub unsafe fn send(self: &Arc<Self>, side: Side, callback: Callback, value: Opaque) -> Result {
        let (target, eager, mut scratch) =
            (self.target(), self.context.class.eager, Scratch::uninit());
        let eager_bytes = match side {
            // A call to oneself sees a bulk handle's memory itself, as on Mercury.
            _ if target.address_and_rpc()?.0.is_own => 0,
            Side::Input => eager.request,
            Side::Output => eager.reply,
        };
        let mut proc = Proc::encoder(&mut scratch, eager_bytes);
        if let Some(function) = target.proc(side).filter(|_| !value.0.is_null()) {
            // SAFETY: promised by the caller.
            unsafe { proc.run(function, value) }?;
        }
        match side {
            Side::Input => self.forward(callback, &mut proc),
            Side::Output => self.respond(callback, &mut proc),
        }
    }

    #[inline(never)]
    fn forward(self: &Arc<Self>, callback: Callback, input: &mut Proc<'_>) -> Result {
        let payload = match input.encoded() {
            short if short.len() <= LONGEST_INLINE => Payload::from(short),
            _ => input.take_encoded().into(),
        };
        let ((address, registration), operation) =
            (self.target().address_and_rpc()?, &mut *self.operation.lock());
        operation.check_idle()?;
        self.context.class.addresses.note_call(address);
        let call = address.peer.call_raw(&registration.rpc, payload);
        match registration.is_one_way() {
            true => operation.notify(callback, call, &address.peer),
            false => operation.call(callback, call),
        }
        // SAFETY: the caller of `send` promises that nothing reads it, and the lock is held.
        unsafe { (*self.output.get()).clear() };
        self.begin(operation);
        Ok(())
    }

    #[inline(never)]
    fn respond(self: &Arc<Self>, callback: Callback, output: &mut Proc<'_>) -> Result {
        let operation = &mut *self.operation.lock();
        operation.respond(callback, output, &waker_ref(self)).map(|()| self.begin(operation))
    }

    /// An operation holds a reference until its callback has returned.
    fn begin(self: &Arc<Self>, operation: &mut Operation) {
        self.retain();
        self.queue_if_ended(operation);
    }

    pub fn cancel(self: &Arc<Self>) {
        let operation = &mut *self.operation.lock();
        self.poll(operation);
        operation.cancel();
        self.queue_if_ended(operation);
    }

    fn queue_if_ended(self: &Arc<Self>, operation: &mut Operation) {
        if self.poll(operation) {
            ArcWake::wake_by_ref(self);
        }
    }

    fn poll(self: &Arc<Self>, operation: &mut Operation) -> bool {
        // SAFETY: a reply comes only while a call is in flight, and the lock is held.
        operation.poll(&waker_ref(self), |reply| unsafe { (*self.output.get()).set_reply(reply) })
    }

    /// Gives up the queue's hold of it. If there is an end, the operation's reference remains.
    #[inline(never)]
    fn take_end(self: Arc<Self>) -> Option<(Callback, Code)> {
        let operation = &mut *self.operation.lock();
        self.poll(operation);
        operation.take_end()
    }

    /// Decodes a message into `value`, which then holds a reference.
    ///
    /// # Safety
    /// `value` must suit the RPC's proc, and the handle must not be reset or forwarded meanwhile. For
    /// the output, no call may be in flight.
    #[inline(always)]
    pub unsafe fn decode(&self, side: Side, value: Opaque) -> Result {
        let function = self.target().proc(side).ok_or_else(no_proc)?;
        let message = if side == Side::Input { &self.input } else { &self.output };
        // SAFETY: promised by the caller.
        unsafe {
            let (bytes, lease) = (*message.get()).contents();
            Proc::decoder(bytes, lease).run(function, value).map(|()| self.retain())
        }
    }

    /// Frees what `value` holds, and its reference.
    ///
    /// # Safety
    /// It must have been decoded from that side of `handle`.
    #[inline(always)]
    pub unsafe fn free_value(handle: *const Self, side: Side, value: Opaque) -> Result {
        // SAFETY: promised by the caller.
        unsafe {
            let function = (*handle).target().proc(side).ok_or_else(no_proc)?;
            Proc::freer().run(function, value).map(|()| Self::release(handle))
        }
    }
}

fn no_proc() -> Code {
    Code::FAULT.because("the RPC has no proc for that value")
}

impl Completion for Handle {
    fn trigger(self: Arc<Self>) -> bool {
        let handle = Arc::as_ptr(&self);
        let Some((callback, code)) = self.take_end() else { return false };
        let (local, direction) = (Opaque::NULL, Direction::Push);
        callback.run(Subject { handle: Opaque::of(handle), local, direction, len: 0 }, code);
        // SAFETY: the operation took a reference as it began.
        unsafe { Self::release(handle) };
        true
    }
}

impl ArcWake for Handle {
    fn wake_by_ref(handle: &Arc<Self>) {
        handle.context.push(Arc::clone(handle) as _);
    }
}
