//! The shapes that the two sides of each link have sent each other, for RPCs whose types differ.
//!
//! A server asks for the shape of arguments, and keeps the requests until it has come. It sends the
//! shape of its reply unasked, ahead of the first reply that needs it.

use std::collections::BTreeMap;
use std::sync::Arc;

use caloris_fabric::__private::ByLink;
use caloris_fabric::LinkId;

use super::io::{Io, Work};
use super::request::Arrival;
use crate::protocol::{Output, Violation};
use crate::wire::{self, Message, PeerShape, ShapeNumber};
use crate::{Error, ErrorKind, Result};

/// What a peer may send on one link.
const MAX_SHAPES: usize = 1024;
const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Shapes(ByLink<LinkShapes>);

#[derive(Default)]
struct LinkShapes {
    sent: BTreeMap<u32, ShapeNumber>,
    /// Those that have come or been asked for, by fingerprint.
    known: BTreeMap<u32, Arc<PeerShape>>,
    /// Those that have come, in their order.
    received: Vec<Arc<PeerShape>>,
    received_bytes: usize,
    /// The open requests that wait for each.
    waiting: BTreeMap<u32, Vec<Arrival>>,
}

impl Shapes {
    /// The shape that a peer's message names.
    pub fn numbered(&self, link: LinkId, number: ShapeNumber) -> Option<Arc<PeerShape>> {
        self.0.get(link)?.received.get(usize::from(number.0).checked_sub(1)?).cloned()
    }

    /// Keeps an open request until the shape that it was given by [`ask`] has come.
    pub fn keep(&mut self, fingerprint: u32, request: Arrival) {
        self.0
            .get_or_default(request.envelope.link)
            .waiting
            .entry(fingerprint)
            .or_default()
            .push(request);
    }
}

/// Sends one of this process's shapes, unless the link has had it.
pub(super) fn send(link: LinkId, fingerprint: u32, io: &mut Io) -> Result<ShapeNumber, Violation> {
    let sent = &mut io.shapes.0.get_or_default(link).sent;
    if let Some(number) = sent.get(&fingerprint) {
        return Ok(*number);
    }
    let (shape, number) =
        (wire::published(fingerprint).ok_or(Violation)?, ShapeNumber(sent.len() as u16 + 1));
    sent.insert(fingerprint, number);
    io.send(link, Message::Shape(fingerprint, shape));
    Ok(number)
}

/// The peer's shape that has that fingerprint. It is empty if it has yet to come.
pub(super) fn ask(link: LinkId, fingerprint: u32, io: &mut Io) -> Result<Arc<PeerShape>> {
    let known = &mut io.shapes.0.get_or_default(link).known;
    if let Some(shape) = known.get(&fingerprint) {
        return Ok(Arc::clone(shape));
    }
    if known.len() >= MAX_SHAPES {
        let why = format_args!("the two sides differ in over {MAX_SHAPES} types");
        return Err(Error::new(ErrorKind::TypeMismatch, why));
    }
    let shape = Arc::clone(known.entry(fingerprint).or_default());
    io.send(link, Message::ShapeWanted(fingerprint));
    Ok(shape)
}

/// Returns the requests that have waited for it.
pub(super) fn on_shape(link: LinkId, fingerprint: u32, bytes: &[u8], io: &mut Io) -> Vec<Arrival> {
    let state = io.shapes.0.get_or_default(link);
    if state.received.len() >= MAX_SHAPES || state.received_bytes + bytes.len() > MAX_BYTES {
        io.expel(link, "the shapes of its types are over 1,024, or over 1 MiB in all");
        return Vec::new();
    }
    let shape = state.known.entry(fingerprint).or_default();
    shape.encoded.get_or_init(|| bytes.into());
    state.received.push(Arc::clone(shape));
    state.received_bytes += bytes.len();
    state.waiting.remove(&fingerprint).unwrap_or_default()
}

/// The requests that still wait have been cancelled, so serving them only ends them.
pub(super) fn on_closed(link: LinkId, io: &mut Io) {
    let waiting = io.shapes.0.remove(link).into_iter().flat_map(|it| it.waiting.into_values());
    waiting.flatten().for_each(|request| io.schedule(Work::Serve(request)));
}
