//! When a failed call is made again, and to whom.

use std::time::Duration;

use crate::{Error, ErrorKind, Peer};

/// A policy for [`Call::retry`](crate::Call::retry) or [`Peer::with_retry`].
///
/// A call is repeated after a transient failure: `Unreachable`, `PeerLost`, `ShutDown`, `Overloaded`,
/// `Unavailable` or `TimedOut`. If its handler may have run, that happens only for an
/// [idempotent](crate::Rpc::idempotent) RPC. All attempts together keep to the call's one deadline, and
/// the call fails with the error of the last. [`start`](crate::Call::start) does not wait for a full queue.
///
/// ```
/// # let engine = caloris::Engine::listen("sm")?;
/// # let backup = engine.peer(engine.address().unwrap())?;
/// let primary = engine.peer("sm://nobody-listens-here")?;
/// let either = primary.with_retry(caloris::Retry::new(6).others([backup]));
/// assert_eq!(either.call(caloris::builtin::PING, &1).wait()?, 1);
/// # Ok::<(), caloris::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Retry {
    pub(super) attempts: u32,
    first_pause: Duration,
    longest_pause: Duration,
    pub(super) attempt_timeout: Option<Duration>,
    pub(super) others: Vec<Peer>,
}

impl Retry {
    /// At most so many attempts, the first included. With `u32::MAX`, only the deadline ends them.
    pub fn new(attempts: u32) -> Self {
        let (first_pause, longest_pause) = (Duration::from_millis(10), Duration::from_secs(1));
        Self { attempts, first_pause, longest_pause, attempt_timeout: None, others: Vec::new() }
    }

    /// Peers to try in this order after the call's own, with no pause. They get the call's metadata, except
    /// for keys that they have [values of their own](Peer::with_metadata) for.
    ///
    /// The call's own peer may be among them, and is not tried twice for that.
    #[must_use]
    pub fn others(mut self, peers: impl IntoIterator<Item = Peer>) -> Self {
        self.others = peers.into_iter().collect();
        self
    }

    /// The pause once all peers have been tried. It doubles with each round, up to `longest`, and is
    /// cut by up to half at random, so that callers spread out. The default is 10 ms and 1 s.
    #[must_use]
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.first_pause, self.longest_pause) = (first, longest);
        self
    }

    /// Limits each attempt, so that a silent peer does not take all the call's time. For a channel it
    /// limits the opening. An attempt that is cut off after it was sent may have run.
    #[must_use]
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.attempt_timeout = Some(timeout);
        self
    }

    pub(super) fn is_transient(error: &Error) -> bool {
        use ErrorKind::*;
        matches!(
            error.kind(),
            Unreachable | PeerLost | ShutDown | Overloaded | Unavailable | TimedOut
        )
    }

    /// After so many earlier pauses.
    pub(super) fn pause(&self, rounds: u32, random: u8) -> Duration {
        let full = self.first_pause.saturating_mul(2u32.saturating_pow(rounds));
        let full = full.min(self.longest_pause);
        full - full / 512 * random.into()
    }
}
