//! The client by itself, with no endpoint and no clock.

use std::collections::VecDeque;
use std::sync::Arc;

use caloris_fabric::Time;

use super::*;
use crate::protocol::{Owned, Serial};
use crate::wire::{Fingerprints, Message, Nesting, RequestHeader, RpcId, Text, TimeLeft};

const LIMITS: Limits = Limits { window: Limits::MIN_WINDOW, max_value: 1 << 20 };
/// Two of them fill the window.
static PAYLOAD: [u8; 60_000] = [7; 60_000];

#[derive(Default)]
struct Record {
    sent: VecDeque<Vec<u8>>,
    pongs: usize,
    places: Vec<(OpId, CallPlace)>,
    ended: Vec<(u64, Result<Vec<u8>, ErrorKind>)>,
}

impl Output for Record {
    fn send(&mut self, _: LinkId, message: Message<'_>) {
        self.sent.push_back(message.encode(|parts| parts.concat()));
    }

    fn discard(&mut self, _: Owned) {}
}

impl ClientOutput for Record {
    fn moved(&mut self, op: OpId, place: CallPlace) {
        self.places.push((op, place));
    }

    fn ended(&mut self, op: OpId, reply: Result<Received>) {
        self.ended.push((op.serial.0, reply.map(|it| it.to_vec()).map_err(|error| error.kind())));
    }

    fn replied(&mut self, op: OpId, reply: Received, _: LinkId, _: ReplyFlags) {
        self.ended(op, Ok(reply));
    }

    fn large_reply(&mut self, _: OpId, _: LinkId, _: &[u8]) {
        unreachable!("no reply here is large")
    }

    fn pong(&mut self, _: LinkId) {
        self.pongs += 1;
    }
}

struct Caller {
    client: Client,
    out: Record,
    link: LinkId,
    budget: Arc<QueueBudget>,
}

impl Caller {
    fn new() -> Self {
        Self::with(Features::default())
    }

    fn with(features: Features) -> Self {
        let (link, budget) = (LinkId::from_bits(1 << 32), Arc::new(QueueBudget::new(100_000)));
        let (mut client, mut out) = (Client::new(Arc::clone(&budget)), Record::default());
        client.on_opened(link, (LIMITS, features), Time::ZERO, &mut out);
        Self { client, out, link, budget }
    }

    fn start(&mut self, serial: u64, is_nested: bool) -> Result<(), ErrorKind> {
        let header = RequestHeader {
            call: CallId(0),
            rpc: RpcId::of("rpc"),
            fingerprints: Fingerprints::default(),
            time_left: TimeLeft::UNLIMITED,
            is_one_way: false,
            nesting: if is_nested { Nesting::NONE.deeper() } else { Nesting::NONE },
            is_large: false,
            options: Default::default(),
        };
        let call = NewCall {
            op: OpId { serial: Serial(serial), index: 0 },
            rpc: Text::Static("rpc"),
            header,
            began: Time::ZERO,
            deadline: Time::NEVER,
            large: None,
        };
        let started =
            self.client.start(self.link, call, &PAYLOAD, Admission::IfRoom, &mut self.out);
        started.map_err(|error| error.kind())
    }

    /// The ids of the requests that have been sent since it was last asked.
    fn requests(&mut self) -> Vec<u32> {
        let id = |bytes: Vec<u8>| match Message::decode(&bytes) {
            Some(Message::Request(header, _)) => Some(header.call.0),
            _ => None,
        };
        self.out.sent.drain(..).filter_map(id).collect()
    }

    fn reply(&mut self, id: u32, value: &[u8]) -> Result<(), Violation> {
        let flags = ReplyFlags::default();
        self.client.on_reply(self.link, CallId(id), flags, value, &mut self.out)?;
        self.client.send_unblocked(Time::ZERO, &mut self.out);
        Ok(())
    }

    fn withdraw(&mut self, serial: u64) -> bool {
        let (op, place) = *self.out.places.iter().rfind(|(op, _)| op.serial.0 == serial).unwrap();
        self.client.withdraw(op, place, &mut self.out)
    }
}

#[test]
fn a_call_beyond_the_window_waits_for_a_reply_and_one_beyond_the_queue_is_refused() {
    let mut caller = Caller::new();
    let started = [1, 2, 3, 4].map(|serial| caller.start(serial, false));
    assert_eq!(started, [Ok(()), Ok(()), Ok(()), Err(ErrorKind::Overloaded)]);
    assert_eq!(caller.requests(), [0, 1]);
    caller.reply(1, b"second").unwrap();
    assert_eq!((caller.requests(), caller.budget.used()), (vec![1], 0));
    assert_eq!(caller.out.ended, [(2, Ok(b"second".to_vec()))]);
}

#[test]
fn towards_an_old_peer_a_nested_call_passes_the_queue_and_fails_rather_than_wait() {
    let mut caller = Caller::new();
    (1..=3).for_each(|serial| caller.start(serial, false).unwrap());
    let nested = [4, 5, 6].map(|serial| caller.start(serial, true));
    assert_eq!(nested, [Ok(()), Ok(()), Err(ErrorKind::Overloaded)]);
    assert_eq!(caller.requests(), [0, 1, 2, 3]);
}

#[test]
fn a_nested_call_waits_only_for_its_own_level() {
    let mut caller = Caller::with(Features::ALL);
    (1..=2).for_each(|serial| caller.start(serial, false).unwrap());
    (3..=7).for_each(|serial| caller.start(serial, true).unwrap());
    assert_eq!(caller.requests(), [0, 1, 2, 3, 4, 5]);
    caller.reply(3, b"").unwrap();
    assert_eq!(caller.requests(), [3]);
}

#[test]
fn a_ping_passes_a_full_window_once_and_is_answered_once() {
    let mut caller = Caller::new();
    (1..=3).for_each(|serial| caller.start(serial, false).unwrap());
    (0..2).for_each(|_| caller.client.ping(caller.link, &mut caller.out));
    assert_eq!(caller.requests(), [0, 1, u32::MAX]);
    assert_eq!([(); 2].map(|()| caller.reply(u32::MAX, &[0; 8])), [Ok(()), Err(Violation)]);
    assert_eq!((caller.out.pongs, caller.client.unsettled), (1, 2));
}

#[test]
fn a_withdrawn_call_keeps_its_id_until_it_is_answered() {
    let mut caller = Caller::new();
    caller.start(1, false).unwrap();
    assert!(caller.withdraw(1));
    caller.start(2, false).unwrap();
    assert_eq!(caller.requests(), [0, 1]);
    caller.reply(0, b"late").unwrap();
    assert_eq!(caller.out.ended, []);
    assert_eq!(caller.reply(0, b"again"), Err(Violation));
}

#[test]
fn a_closed_link_fails_each_call_once_and_a_queued_one_did_not_run() {
    let mut caller = Caller::new();
    (1..=3).for_each(|serial| caller.start(serial, false).unwrap());
    assert!(!caller.withdraw(3));
    caller.start(4, false).unwrap();
    caller.client.on_closed(caller.link, &crate::Error::shut_down(), &mut caller.out);
    let ended = Vec::from_iter(caller.out.ended.iter().map(|(serial, _)| *serial));
    assert_eq!((ended, caller.budget.used()), (vec![4, 1, 2], 0));
    assert!(!caller.client.has_unsettled());
}

#[test]
fn a_queue_keeps_its_order_whatever_is_removed() {
    let (mut random, mut queue) = (fastrand::Rng::with_seed(1), queue::CallQueue::default());
    let mut model = std::collections::BTreeSet::new();
    for next in 0..20_000 {
        let any = random.u64(next.max(40) - 40..=next);
        match random.u8(..5) {
            0 => {
                let first = model.pop_first();
                queue.remove_while(|call| Some(*call) == first);
            }
            1 | 2 => assert_eq!(queue.remove(Serial(any)), model.take(&any)),
            _ => (queue.insert(Serial(next), next), model.insert(next)).0,
        }
        assert_eq!((queue.iter().next(), queue.is_empty()), (model.first(), model.is_empty()));
    }
    assert!(queue.into_calls().eq(model));
}
