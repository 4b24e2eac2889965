//! Arbitrary bytes on a connection to an endpoint, before and after the greeting.

use std::io::IoSlice;
use std::ptr::NonNull;

use super::frame::Frame;
use super::{Greeting, Role, greeting};
use crate::sim::{Network, Weather};
use crate::transport::Transport;
use crate::*;

/// A listener, and a bare connection to it.
struct Listener {
    endpoint: Endpoint,
    network: Network,
    stranger: Box<dyn Transport>,
    link: Option<LinkId>,
}

const STRANGER: PeerId = PeerId(7);
const WIRE: LinkId = LinkId::new(1, 0);
const LEN: usize = 200;

impl Listener {
    /// The bits of `options` choose a choppy network, remote reads and a key.
    fn new(options: u8) -> Self {
        let network = Network::new(1);
        let (choppy, remote_reads) = (options & 1 != 0, options & 2 != 0);
        network.set_weather(Weather { choppy, remote_reads, ..Weather::default() });
        let key = SharedKey::new(&[1; 16]).ok().filter(|_| options & 4 != 0);
        let settings = Settings { network: Some(network.clone()), key, ..Settings::default() };
        let address = "sim://server".parse().unwrap();
        let domain = Domain::new(STRANGER, 0, Default::default());
        let endpoint = Endpoint::listen(&address, settings).unwrap();
        let mut stranger = Box::new(sim::Node::new(&network, &domain, endpoint.bell()));
        stranger.dial(WIRE, &address.routes[0]).unwrap();
        Self { endpoint, network, stranger, link: None }
    }

    fn feed(&mut self, mut bytes: &[u8], events: &mut Events) {
        for _ in 0..10_000 {
            let written = self.stranger.write(WIRE, &[IoSlice::new(bytes)]).unwrap();
            bytes = &bytes[written..];
            let answered = self.stranger.read(WIRE, &mut [0; 4096]).unwrap_or(0);
            if !self.endpoint.poll(self.network.now(), events) && written + answered == 0 {
                return;
            }
            for event in events.iter() {
                let text = match event {
                    Event::Opened(link, peer) => {
                        self.link.insert(link).to_bits().to_string() + &peer.label
                    }
                    Event::Closed(_, why) => why.to_string(),
                    _ => continue,
                };
                assert!(!text.contains(char::is_control), "{text:?}");
            }
        }
        panic!("the endpoint never comes to rest");
    }

    /// Three exposures, with bytes between them that are not exposed.
    fn expose(&self, memory: &mut [[u8; LEN]; 7]) -> [Exposure; 3] {
        [(1, Access::Read), (3, Access::ReadWrite), (5, Access::Landing)].map(|(at, access)| {
            let span = Span::new(NonNull::from(&mut memory[at][..]), None, None);
            // SAFETY: the callers leave the memory alone until the endpoint has been dropped.
            unsafe { self.endpoint.domain().expose([span], access) }.unwrap()
        })
    }
}

fn valid_greeting() -> Vec<u8> {
    let (address, mut bytes) = ("sim://stranger".parse().ok(), greeting::preamble());
    let greeting = Greeting { id: STRANGER, address, hello: vec![1; 16], features: 3 };
    Frame::Hello(&greeting.encode(Role::Dialler)).encode(&mut bytes);
    bytes
}

/// Nothing panics, and without the key nothing gets in.
pub fn greeting(data: &[u8]) {
    let Some((&options, bytes)) = data.split_first() else { return };
    let mut listener = Listener::new(options);
    listener.feed(bytes, &mut Events::new());
    assert!(options & 4 == 0 || listener.link.is_none());
}

/// Nothing panics, and only memory that is exposed for writing changes.
pub fn frames(data: &[u8]) {
    let Some((&options, bytes)) = data.split_first() else { return };
    let (mut listener, events) = (Listener::new(options & 3), &mut Events::new());
    let mut memory = [[9; LEN]; 7];
    let exposures = listener.expose(&mut memory);
    listener.feed(&valid_greeting(), events);
    for (direction, at, len) in
        [(Direction::Pull, 2, 150), (Direction::Push, 0, 150), (Direction::Push, 0, 9)]
    {
        let (local, remote) = (Place { key: exposures[at].key(), offset: 50 }, Place::default());
        let transfer =
            Transfer { direction, local, remote, owner: STRANGER, len, is_patient: false };
        listener.endpoint.transfer(listener.link.unwrap(), transfer).unwrap();
    }
    listener.feed(&[], events);
    listener.feed(bytes, events);
    drop((listener, exposures));
    assert!([0, 1, 2, 4, 6].iter().all(|at| memory[*at] == [9; LEN]) && memory[5][..50] == [9; 50]);
}

#[cfg(test)]
mod tests {
    use super::super::frame::{Control, FlowId};
    use super::*;
    use crate::fuzz::mutate;

    #[test]
    fn mutated_greetings_cost_only_their_connection() {
        let mut keyed = greeting::preamble();
        for frame in [Frame::Challenge(&[2; 32]), Frame::Proof(&[3; 32]), Frame::Refusal(b"no")] {
            frame.encode(&mut keyed);
        }
        let samples = [[&[1], &valid_greeting()[..]].concat(), [&[4], &keyed[..]].concat()];
        mutate::run("greeting", greeting, &samples, 5000);
    }

    #[test]
    fn mutated_frames_write_only_where_they_may() {
        let (mut memory, listener) = ([[0; LEN]; 7], Listener::new(0));
        let [readable, writable, _] =
            listener.expose(&mut memory).map(|it| Place { key: it.key(), offset: 0 });
        let (theirs, ours) = (FlowId::Theirs, FlowId::Ours);
        let mut sample = Vec::new();
        for control in [
            Control::Pull { serial: 1, source: readable, len: 200, may_stage: true },
            Control::Push { serial: 2, target: writable, len: 8, source: None, hint: None },
            Control::Data { flow: ours(2), len: 8 },
            Control::End { flow: ours(2), fault: None },
            Control::Push {
                serial: 3,
                target: writable,
                len: 200,
                source: Some(readable),
                hint: None,
            },
            Control::Resume { serial: 2, left: 100, may_stage: true },
            Control::Taken { flow: ours(1) },
            Control::Unstage { flow: ours(9), left: 100 },
            Control::Progress,
            Control::Stop { flow: theirs(2) },
            Control::End { flow: theirs(3), fault: None },
            Control::Data { flow: theirs(1), len: 8 },
        ] {
            Frame::Transfer(control).encode(&mut sample);
            sample.extend(
                matches!(control, Control::Data { .. }).then_some([5; 8]).into_iter().flatten(),
            );
        }
        Frame::Message(b"message").encode(&mut sample);
        mutate::run(
            "frames",
            frames,
            &[0, 1, 2].map(|options| [&[options], &sample[..]].concat()),
            5000,
        );
    }
}
