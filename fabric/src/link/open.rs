//! A link's life until it is open: dialling, greeting and admission.

use std::sync::Arc;

use super::frame::Frame;
use super::greeting::{self, Greeting, Role};
use super::outbox::Outbox;
use super::{Context, Link, PeerInfo, Stage};
use crate::transport::{Habits, Kind, Origin};
use crate::{Error, ErrorKind, Time};

impl Link {
    pub fn new(
        kind: Kind,
        habits: Habits,
        role: Role,
        origin: Origin,
        own: &Greeting,
        greet_by: Time,
    ) -> Self {
        let mut outbox = Outbox::starting_with(greeting::preamble());
        if role == Role::Dialler {
            outbox.frame(Frame::Hello(&own.encode(role)));
        }
        Self {
            kind,
            habits,
            role,
            origin,
            greet_by,
            stage: Stage::Preamble,
            untried: Vec::new(),
            inbox: Default::default(),
            outbox,
            flows: Default::default(),
            drain_mark: None,
            write_error: None,
            verdict: None,
        }
    }

    /// Carries on over another route what `failed` was asked to do.
    pub fn succeed(&mut self, failed: Self) {
        self.flows = failed.flows;
    }

    pub(super) fn hear_greeting(
        &mut self,
        frame: Frame<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Error> {
        let theirs = match (frame, &self.stage) {
            (Frame::Hello(body), Stage::Greeting) => Greeting::decode(body, self.role)?,
            (Frame::Refusal(why), Stage::Greeting) => {
                let why = why[..why.len().min(256)].escape_ascii();
                return Err(Error::new(
                    ErrorKind::Denied,
                    format_args!("the peer refused the connection: {why}"),
                ));
            }
            _ => return Err(Error::protocol("a frame came out of turn")),
        };
        if let Some(why) = self.objection(cx) {
            self.outbox.frame(Frame::Refusal(why.as_bytes()));
            return Err(Error::new(ErrorKind::Denied, why));
        }
        cx.transport.admit(cx.link);
        if self.role == Role::Listener {
            self.outbox.frame(Frame::Hello(&cx.greeting.encode(self.role)));
        }
        let label = match (&theirs.address, self.role) {
            (Some(address), Role::Listener) => address.to_string(),
            _ => self.origin.label.clone(),
        };
        let Greeting { id, address, hello } = theirs;
        let peer =
            Arc::new(PeerInfo { id, address, label, credentials: self.origin.credentials, hello });
        cx.events.push_opened(cx.link, Arc::clone(&peer));
        self.stage = Stage::Open(peer);
        self.untried = Vec::new();
        Ok(())
    }

    fn objection(&self, cx: &Context<'_>) -> Option<String> {
        if let Some(peer) = self.origin.credentials.filter(|peer| !peer.is_own_user()) {
            let own = rustix::process::geteuid().as_raw();
            return Some(format!(
                "sm joins only processes of one user, not of users {own} and {}",
                peer.uid
            ));
        }
        let limit = cx.settings.max_links;
        (self.role == Role::Listener && cx.links > limit)
            .then(|| format!("the limit of {limit} peers is reached"))
    }
}
