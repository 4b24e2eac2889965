//! A link's life until it is open: dialling, proving the key, greeting and admission.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::frame::Frame;
use super::greeting::{self, Greeting, Role};
use super::key::{Challenge, Challenges};
use super::outbox::Outbox;
use super::{Context, Link, Local, PeerInfo, State};
use crate::transport::{Habits, Kind, Origin};
use crate::{Error, ErrorKind, SharedKey, Time};

const MAX_REFUSAL: usize = 256;

/// The frame that an opening link waits for.
#[derive(Clone)]
pub(super) enum Expected {
    /// With this side's own challenge.
    Challenge(SharedKey, Challenge),
    Proof(SharedKey, Challenges),
    Hello,
}

impl Link {
    pub fn new(
        kind: Kind,
        habits: Habits,
        role: Role,
        origin: Origin,
        local: &Local,
        now: Time,
    ) -> Self {
        let Local { settings, greeting: own, .. } = local;
        let (mut outbox, mut close_reason) = (Outbox::starting_with(greeting::preamble()), None);
        let mut expected = Expected::Hello;
        match settings.key.clone().map(|key| (key, Challenge::fresh())) {
            Some((key, Ok(challenge))) => {
                outbox.frame(Frame::Challenge(&challenge.0));
                expected = Expected::Challenge(key, challenge);
            }
            Some((_, Err(error))) => close_reason = Some(error),
            None if role == Role::Dialler => outbox.frame(Frame::Hello(&own.encode(role))),
            None => {}
        }
        Self {
            kind,
            habits,
            role,
            origin,
            greet_by: now + settings.greeting_timeout,
            state: State::Preamble(Box::new(expected)),
            untried: Vec::new(),
            inbox: Default::default(),
            outbox,
            flows: Default::default(),
            drain_mark: None,
            write_error: None,
            close_reason,
        }
    }

    /// Carries on over another route what `failed` was asked to do.
    pub fn inherit_transfers(&mut self, failed: Self) {
        self.flows = failed.flows;
    }

    pub(super) fn on_handshake(
        &mut self,
        frame: Frame<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Error> {
        let out_of_turn = || Error::protocol("a frame came out of turn");
        let State::Handshake(expected) = &self.state else { return Err(out_of_turn()) };
        let next = match (frame, Expected::clone(expected)) {
            (Frame::Hello(body), Expected::Hello) => {
                return self.admit(Greeting::decode(body, self.role)?, cx);
            }
            (Frame::Challenge(theirs), Expected::Challenge(key, own)) => {
                let theirs = Challenge(*theirs.first_chunk().ok_or_else(out_of_turn)?);
                self.on_challenge(key, own, theirs, cx)?
            }
            (Frame::Proof(proof), Expected::Proof(key, challenges)) => {
                if !challenges.verify(&key, self.role.other(), proof) {
                    return Err(self.refuse("the two sides have different keys"));
                }
                if self.role == Role::Listener {
                    self.outbox.frame(Frame::Proof(&challenges.proof(&key, self.role)));
                }
                Expected::Hello
            }
            (Frame::Challenge(_), Expected::Hello) => {
                return Err(self.refuse_lacking_key(self.role));
            }
            (Frame::Hello(_), Expected::Challenge(..)) => {
                return Err(self.refuse_lacking_key(self.role.other()));
            }
            (Frame::Refusal(why), _) => {
                let why = String::from_utf8_lossy(&why[..why.len().min(MAX_REFUSAL)]);
                let message = format_args!("the peer refused the connection: {why}");
                return Err(Error::new(ErrorKind::Denied, message));
            }
            _ => return Err(out_of_turn()),
        };
        self.state = State::Handshake(Box::new(next));
        Ok(())
    }

    fn on_challenge(
        &mut self,
        key: SharedKey,
        own: Challenge,
        theirs: Challenge,
        cx: &Context<'_>,
    ) -> Result<Expected, Error> {
        if own == theirs {
            return Err(greeting::met_itself());
        }
        if self.role == Role::Listener {
            return Ok(Expected::Proof(key, Challenges { dialler: theirs, listener: own }));
        }
        let challenges = Challenges { dialler: own, listener: theirs };
        self.outbox.frame(Frame::Proof(&challenges.proof(&key, self.role)));
        self.outbox.frame(Frame::Hello(&cx.local.greeting.encode(self.role)));
        Ok(Expected::Proof(key, challenges))
    }

    fn admit(&mut self, theirs: Greeting, cx: &mut Context<'_>) -> Result<(), Error> {
        if let Err(why) = self.take_place(cx.local) {
            return Err(self.refuse(&why));
        }
        cx.transport.admit(cx.link);
        if self.role == Role::Listener {
            self.outbox.frame(Frame::Hello(&cx.local.greeting.encode(self.role)));
        }
        let label = match (&theirs.address, self.role) {
            (Some(address), Role::Listener) => address.to_string(),
            _ => self.origin.label.clone(),
        };
        let Greeting { id, address, hello } = theirs;
        let peer =
            Arc::new(PeerInfo { id, address, label, credentials: self.origin.credentials, hello });
        cx.events.push_opened(cx.link, Arc::clone(&peer));
        self.state = State::Open(peer);
        self.untried = Vec::new();
        Ok(())
    }

    /// Counts the link among the open ones, or says why the peer is turned away.
    fn take_place(&self, local: &Local) -> Result<(), String> {
        let Local { settings, open_links, .. } = local;
        if let Some(peer) = self.origin.credentials {
            peer.objection(settings.allow_other_users).map_or(Ok(()), Err)?;
        }
        let limit = if self.role == Role::Listener { settings.max_peers } else { usize::MAX };
        open_links
            .fetch_update(Relaxed, Relaxed, |open| (open < limit).then(|| open + 1))
            .map(drop)
            .map_err(|_| format!("the limit of {limit} peers (`max_peers`) is reached"))
    }

    fn refuse_lacking_key(&mut self, lacking: Role) -> Error {
        self.refuse(match lacking {
            Role::Dialler => "the listener asks for a shared key, and the connecting side has none",
            Role::Listener => {
                "the connecting side asks for a shared key, and the listener has none"
            }
        })
    }

    fn refuse(&mut self, why: &str) -> Error {
        self.outbox.frame(Frame::Refusal(why.as_bytes()));
        Error::new(ErrorKind::Denied, why)
    }
}
