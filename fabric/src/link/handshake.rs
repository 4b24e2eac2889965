//! A link's life until it is open: the preamble, proving the key, the greeting and admission.
//!
//! Each side starts with its preamble, and with a challenge if it has a key. After the peer's
//! preamble it waits for one frame at a time:
//!
//! | expected | the dialler then sends | the listener then sends |
//! |---|---|---|
//! | `Challenge`, only with a key | its proof and its hello | |
//! | `Proof`, only with a key | | its proof |
//! | `Hello` | | its hello, or a refusal |
//!
//! A dialler without a key sends its hello at the start. Any other frame ends the link.

use std::sync::atomic::Ordering::Relaxed;

use super::frame::Frame;
use super::greeting::{self, Greeting, Role};
use super::outbox::Outbox;
use super::proof::{Challenge, Challenges};
use super::{Local, PeerInfo};
use crate::address::Route;
use crate::transport::Origin;
use crate::{Error, ErrorKind, SharedKey, Time};

const MAX_REFUSAL: usize = 256;

pub(crate) struct Handshake {
    pub(super) role: Role,
    pub(super) origin: Origin,
    /// If the link is not open by then, it fails or goes on to its next route.
    pub deadline: Time,
    /// The routes to try if this one fails, last first.
    pub untried: Vec<Route>,
    pub(super) has_preamble: bool,
    expected: Expected,
}

#[derive(Clone)]
enum Expected {
    /// With this side's own challenge.
    Challenge(SharedKey, Challenge),
    Proof(SharedKey, Challenges),
    Hello,
}

impl Handshake {
    pub fn new(role: Role, origin: Origin, local: &Local, now: Time) -> Self {
        let deadline = now + local.settings.greeting_timeout;
        let expected = Expected::Hello;
        Self { role, origin, deadline, untried: Vec::new(), has_preamble: false, expected }
    }

    /// Queues the frame that follows this side's preamble.
    pub(super) fn start(&mut self, local: &Local, outbox: &mut Outbox) -> Result<(), Error> {
        if let Some(key) = &local.settings.key {
            let challenge = Challenge::fresh()?;
            outbox.frame(Frame::Challenge(&challenge.0));
            self.expected = Expected::Challenge(key.clone(), challenge);
        } else if self.role == Role::Dialler {
            self.greet(&local.greeting, outbox);
        }
        Ok(())
    }

    /// Returns the peer once it is admitted. The link then counts among the open ones.
    pub(super) fn on_frame(
        &mut self,
        frame: Frame<'_>,
        local: &Local,
        outbox: &mut Outbox,
    ) -> Result<Option<PeerInfo>, Error> {
        self.expected = match (frame, self.expected.clone()) {
            (Frame::Hello(body), Expected::Hello) => {
                return self.admit(Greeting::decode(body, self.role)?, local, outbox).map(Some);
            }
            (Frame::Challenge(theirs), Expected::Challenge(key, own)) => {
                let theirs = Challenge(*theirs.first_chunk().ok_or_else(out_of_turn)?);
                let challenges = match self.role {
                    _ if own == theirs => return Err(greeting::met_itself()),
                    Role::Dialler => Challenges { dialler: own, listener: theirs },
                    Role::Listener => Challenges { dialler: theirs, listener: own },
                };
                if self.role == Role::Dialler {
                    outbox.frame(Frame::Proof(&challenges.proof(&key, self.role)));
                    self.greet(&local.greeting, outbox);
                }
                Expected::Proof(key, challenges)
            }
            (Frame::Proof(proof), Expected::Proof(key, challenges)) => {
                if !challenges.verify(&key, self.role.other(), proof) {
                    return Err(refuse("the two sides have different keys", outbox));
                }
                if self.role == Role::Listener {
                    outbox.frame(Frame::Proof(&challenges.proof(&key, self.role)));
                }
                Expected::Hello
            }
            (Frame::Challenge(_), Expected::Hello) => {
                return Err(refuse(lacks_key(self.role), outbox));
            }
            (Frame::Hello(_), Expected::Challenge(..)) => {
                return Err(refuse(lacks_key(self.role.other()), outbox));
            }
            (Frame::Refusal(why), _) => {
                let why = String::from_utf8_lossy(&why[..why.len().min(MAX_REFUSAL)]);
                let message = format_args!("the peer refused the connection: {why}");
                return Err(Error::new(ErrorKind::Denied, message));
            }
            _ => return Err(out_of_turn()),
        };
        Ok(None)
    }

    fn greet(&self, greeting: &Greeting, outbox: &mut Outbox) {
        outbox.frame(Frame::Hello(&greeting.encode(self.role)));
    }

    fn admit(
        &self,
        theirs: Greeting,
        local: &Local,
        outbox: &mut Outbox,
    ) -> Result<PeerInfo, Error> {
        let (Local { settings, open_links, .. }, credentials) = (local, self.origin.credentials);
        if let Some(why) =
            credentials.and_then(|peer| peer.refusal_reason(settings.allow_other_users))
        {
            return Err(refuse(&why, outbox));
        }
        let limit = if self.role == Role::Listener { settings.max_peers } else { usize::MAX };
        if open_links
            .fetch_update(Relaxed, Relaxed, |open| (open < limit).then(|| open + 1))
            .is_err()
        {
            let why = format!("the limit of {limit} peers (`max_peers`) is reached");
            return Err(refuse(&why, outbox));
        }
        // A dialler that announces nothing hears nothing of features.
        let features = theirs.features & local.greeting.features;
        if self.role == Role::Listener {
            self.greet(&Greeting { features, ..local.greeting.clone() }, outbox);
        }
        let label = match (&theirs.address, self.role) {
            (Some(address), Role::Listener) => address.to_string(),
            _ => self.origin.label.clone(),
        };
        let Greeting { id, address, hello, .. } = theirs;
        Ok(PeerInfo { id, address, label, credentials, hello, features })
    }
}

pub(super) fn out_of_turn() -> Error {
    Error::protocol("a frame came out of turn")
}

fn lacks_key(side: Role) -> &'static str {
    match side {
        Role::Dialler => "the listener asks for a shared key, and the connecting side has none",
        Role::Listener => "the connecting side asks for a shared key, and the listener has none",
    }
}

fn refuse(why: &str, outbox: &mut Outbox) -> Error {
    outbox.frame(Frame::Refusal(why.as_bytes()));
    Error::new(ErrorKind::Denied, why)
}
