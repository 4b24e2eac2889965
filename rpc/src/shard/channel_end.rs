//! The handle to one end of a channel, which its reader, its writer and its call's task share.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use caloris_bulk::__private::{Charge, Claim};
use futures_channel::oneshot;
use futures_util::future::{Either, select};

use super::channels::{CallKey, End, Wakers};
use super::io::Io;
use super::operation::start_call;
use super::{Batch, CallRequest, Operation, RequestState, Shard, State, admission};
use crate::wire::{ChannelMessage, PeerShape};
use crate::{Error, ErrorKind, Result};

pub(crate) struct ChannelEnd {
    pub shard: Arc<Shard>,
    /// Present on the handler's side.
    pub request: Option<Arc<RequestState>>,
    index: usize,
    wakers: Arc<Wakers>,
}

fn has_ended() -> Error {
    Error::new(ErrorKind::Cancelled, "the channel has ended").ran(true)
}

impl ChannelEnd {
    /// Makes the call that opens a channel.
    pub fn open(shard: &Arc<Shard>, call: CallRequest<'_>) -> Result<(Operation, Arc<Self>)> {
        let (mut locked, op, _) = start_call(shard, call, !Batch::is_open(shard))?;
        let wakers = Arc::<Wakers>::default();
        let index = locked.channels.add(CallKey::Caller(op.serial), Some(op), Arc::clone(&wakers));
        let end = Self { shard: Arc::clone(shard), request: None, index, wakers };
        Ok((Operation::new(Arc::clone(shard), Ok(Some(op))), Arc::new(end)))
    }

    /// A handler's end. [Finish](Self::finish) it before the response.
    pub fn accept(shard: &Arc<Shard>, request: &Arc<RequestState>) -> Arc<Self> {
        let (envelope, wakers) = (&request.envelope, Arc::<Wakers>::default());
        let channels = &mut shard.lock().channels;
        let key = CallKey::Handler(envelope.link, envelope.call);
        let index = channels.add(key, None, Arc::clone(&wakers));
        let other = request.context.as_ref().and_then(|it| it.channel_shape.as_ref());
        channels.get(index).shape = other.map(|(_, shape)| Arc::clone(shape));
        channels.get(index).unannounced = Some(envelope.shape);
        Arc::new(Self {
            shard: Arc::clone(shard),
            request: Some(Arc::clone(request)),
            index,
            wakers,
        })
    }

    /// Tells the caller that its channel is open, unless a write has done so.
    pub fn announce(&self) {
        let _ = self.with(|end, _, io| end.announce(io));
    }

    /// `act` is told whether the call is under way, and so whether it may send.
    fn with<T>(&self, act: impl FnOnce(&mut End, bool, &mut Io) -> T) -> Result<T> {
        self.shard.node.check_process()?;
        let state = &mut *self.shard.lock();
        let is_live = self.is_live(state);
        Ok(act(state.channels.get(self.index), is_live, &mut state.io))
    }

    fn is_live(&self, state: &mut State) -> bool {
        let end = state.channels.get(self.index);
        end.outcome.is_none()
            && end.op.is_none_or(|op| state.outgoing.operations.kind(op).is_some())
    }

    /// The shape in which the peer writes, if that differs from this side's.
    pub fn shape(&self) -> Option<Arc<PeerShape>> {
        self.with(|end, _, _| end.shape.clone()).ok()?
    }

    /// For the call's task.
    pub fn poll_opened(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_until(cx, |end| end.route.is_some())
    }

    /// For the call's task: ready once both the reader and the writer have gone, or it has ended.
    pub fn poll_unused(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_until(cx, |end| end.outcome.is_some() || !end.has_reader && !end.has_writer)
    }

    fn poll_until(&self, cx: &mut Context<'_>, holds: fn(&End) -> bool) -> Poll<()> {
        self.wakers.owner.register(cx.waker());
        if self.with(|end, _, _| holds(end)).unwrap_or(true) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Gives the reader and the writer the call's outcome, unless they have one. Returns that.
    pub fn finish(&self, outcome: Result<()>) -> Result<()> {
        self.shard.node.check_process()?;
        let State { channels, io, .. } = &mut *self.shard.lock();
        channels.finish(self.index, outcome, io);
        channels.get(self.index).outcome.clone().expect("it has just been finished")
    }

    /// Sends some of `bytes`. If that is not all, `cx` is woken when more may be sent.
    pub fn write(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Result<usize> {
        self.shard.node.check_process()?;
        self.wakers.writer.register(cx.waker());
        let state = &mut *self.shard.lock();
        let is_live = self.is_live(state);
        match state.channels.get(self.index) {
            End { outcome: Some(outcome), .. } => outcome.clone().and(Err(has_ended())),
            End { has_writer: false, .. } => Err(has_ended()),
            // Its task is about to tell how it has ended.
            _ if !is_live => Ok(0),
            End { is_peer_reading: false, .. } => {
                Err(Error::new(ErrorKind::Cancelled, "the other side has dropped its receiver")
                    .ran(true))
            }
            _ => Ok(state.channels.write(self.index, bytes, &mut state.io)),
        }
    }

    pub fn is_closed_for_writing(&self) -> bool {
        self.with(|end, is_live, _| !is_live || !end.is_peer_reading).unwrap_or(true)
    }

    /// Adds what has arrived to `into`, and lets the peer be `window` bytes ahead. Gives false at the end.
    pub fn poll_read(
        &self,
        cx: &mut Context<'_>,
        into: &mut Vec<u8>,
        window: usize,
    ) -> Poll<Result<bool>> {
        const UNFINISHED: &str = "the caller has dropped its sender without calling `finish`";
        self.wakers.reader.register(cx.waker());
        self.with(|end, is_live, io| {
            let has_read = end.read(into);
            if is_live && end.peer_end.is_none() {
                end.grant(window, io);
            }
            Poll::Ready(match (end.peer_end, &end.outcome) {
                _ if has_read => Ok(true),
                (Some(true), _) => Ok(false),
                (_, Some(outcome)) => outcome.clone().map(|()| false),
                (Some(false), _) => Err(Error::new(ErrorKind::Cancelled, UNFINISHED).ran(true)),
                (None, None) => return Poll::Pending,
            })
        })?
    }

    pub fn drop_reader(&self) {
        let _ = self.with(|end, is_live, io| {
            end.has_reader = false;
            if is_live {
                end.send(ChannelMessage::Stop, io);
            }
            end.wake_owner(io);
        });
    }

    /// Only the first call does anything.
    pub fn drop_writer(&self, is_complete: bool) {
        let _ = self.with(|end, is_live, io| {
            if std::mem::take(&mut end.has_writer) && is_live && end.op.is_some() {
                end.send(ChannelMessage::End { is_complete }, io);
            }
            end.wake_owner(io);
        });
    }

    /// Notes that the writer goes with values that the reader still wants.
    pub fn cut_short(&self) {
        let _ = self.with(|end, is_live, _| end.is_cut_short |= is_live && end.is_peer_reading);
    }

    pub fn is_cut_short(&self) -> bool {
        self.with(|end, _, _| end.is_cut_short).unwrap_or(true)
    }

    /// Room for a handler's wider window, if the budget has it now.
    pub fn try_charge(&self, bytes: usize) -> Option<Charge> {
        let request = self.request.as_ref()?;
        let claim = Claim::new(Some(&request.caller.account), bytes);
        self.shard.node.shares.channels.try_acquire(claim)
    }

    /// Asks for room for a long value. A task does the waiting, since room may be freed under a shard's
    /// lock, where no user's waker may run.
    pub fn charge(&self, bytes: usize) -> oneshot::Receiver<Result<Charge>> {
        let (mut sender, receiver) = oneshot::channel();
        let (shard, request) = (Arc::clone(&self.shard), self.request.clone());
        let shares = &self.shard.node.shares;
        let budget = Arc::clone(
            request.as_ref().map_or(&shares.fetches, |it| shares.arguments(it.envelope.nesting)),
        );
        let claim = Claim::new(request.as_ref().map(|it| &it.caller.account), bytes);
        // A value that has arrived can then be read even if the call has failed since.
        if let Some(charge) = budget.try_acquire(claim.clone()) {
            let _ = sender.send(Ok(charge));
            return receiver;
        }
        let room = async move {
            match &request {
                Some(request) => admission::take_room(&shard, request, &budget, bytes).await,
                None => Ok(budget.acquire(claim).await),
            }
        };
        self.shard.tasks.spawn(async move {
            if let Either::Left((charge, _)) = select(pin!(room), sender.cancellation()).await {
                let _ = sender.send(charge);
            }
        });
        receiver
    }

    /// For the reader: ready once the call has failed.
    pub fn poll_failed(&self, cx: &mut Context<'_>) -> Poll<Error> {
        self.wakers.reader.register(cx.waker());
        let outcome = self.with(|end, _, _| end.outcome.clone().unwrap_or(Ok(()))).flatten();
        outcome.err().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for ChannelEnd {
    fn drop(&mut self) {
        if self.shard.node.check_process().is_ok() {
            let State { channels, io, .. } = &mut *self.shard.lock();
            channels.finish(self.index, Ok(()), io);
            channels.remove(self.index);
        }
    }
}
