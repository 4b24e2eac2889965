//! What few requests come with: metadata, other shapes, a span, or code that watches them.
//!
//! It holds values of the user's, so a request that has one is never dropped under a shard's lock.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use caloris_fabric::__private::{CatchDrop, catch_panic};
use caloris_fabric::Printable;
use tracing::Span;

use super::observers::{Attachment, CallEnd, Observers};
use super::{RequestState, Shard};
use crate::wire::{Metadata, PeerShape, TRACE_ID};
use crate::{Error, Result};

/// A caller's shape that is not the handler's, with its fingerprint.
pub(super) type OtherShape = Option<(u32, Arc<PeerShape>)>;

#[derive(Default)]
pub(crate) struct Context {
    pub metadata: Metadata,
    pub is_channel: bool,
    pub(super) argument_shape: OtherShape,
    /// That of the values which the caller sends through a channel.
    pub(super) channel_shape: OtherShape,
    /// Too many requests for its RPC have outlived their callers, so it has yet to wait for room.
    pub(super) is_crowded: AtomicBool,
    observers: Option<Arc<Observers>>,
    /// One for each interceptor.
    attachments: Box<[OnceLock<CatchDrop<Attachment>>]>,
    /// Set once the interceptors have been run.
    span: OnceLock<Span>,
}

impl Context {
    pub(super) fn new(observers: Option<Arc<Observers>>) -> Self {
        let interceptors = observers.iter().flat_map(|it| &it.interceptors);
        let attachments = interceptors.map(|_| OnceLock::new()).collect();
        Self { observers, attachments, ..Self::default() }
    }

    /// The fingerprint of a shape that it needs, and that has yet to come.
    pub(super) fn missing_shape(&self) -> Option<u32> {
        let mut shapes = [&self.argument_shape, &self.channel_shape].into_iter().flatten();
        shapes.find(|(_, shape)| shape.encoded.get().is_none()).map(|(fingerprint, _)| *fingerprint)
    }

    pub fn span(&self) -> Option<&Span> {
        self.span.get()
    }

    pub(super) fn is_observed(&self) -> bool {
        self.observers.is_some()
    }

    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachments.iter().rev().find_map(|it| it.get()?.downcast_ref())
    }

    /// Opens the request's span, and asks the interceptors. Only the first call does anything.
    pub(super) fn intercept(&self, shard: &Arc<Shard>, request: &Arc<RequestState>) -> Result<()> {
        if self.span.get().is_some() {
            return Ok(());
        }
        let open_span = || match shard.node.settings.spans.then(|| self.metadata.get(TRACE_ID)) {
            Some(Some(id)) => tracing::info_span!(
                parent: None,
                "request",
                rpc = &*request.meter.rpc,
                provider = request.meter.id.provider.0,
                peer = %Printable(&request.caller.peer.label),
                trace_id = %Printable(id),
            ),
            _ => Span::none(),
        };
        let _entered = self.span.get_or_init(open_span).enter();
        let interceptors = self.observers.iter().flat_map(|it| &it.interceptors);
        for ((_, interceptor), place) in interceptors.zip(&self.attachments) {
            let verdict = catch_panic("an interceptor", || interceptor(shard, request));
            let attachment =
                verdict.map_err(Error::handler).flatten().map_err(|it| it.ran(false))?;
            let _ = place.set(CatchDrop::new(attachment));
        }
        Ok(())
    }

    pub(super) fn report_end(&self, shard: &Shard, request: &RequestState, error: Option<&Error>) {
        let Some(observers) = &self.observers else { return };
        let _entered = self.span().map(Span::enter);
        observers.report(&CallEnd {
            rpc: &request.meter.rpc,
            provider: request.meter.id.provider,
            peer: &request.caller.peer.label,
            is_incoming: true,
            duration: shard.node.now() - request.envelope.arrived,
            error,
            metadata: &self.metadata,
        });
    }
}
