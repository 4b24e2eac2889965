//! Running all the engines of a simulated network from one thread.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use caloris_fabric::__private::attachment;
use parking_lot::Mutex;

use super::Engine;
use crate::node::Driving;
use crate::shard::Shard;
use crate::sim::Network;
use crate::{Error, ErrorKind, Result};

/// What a network keeps of its engines.
#[derive(Default)]
struct Members {
    /// Oldest first.
    engines: Mutex<Vec<Weak<Shard>>>,
    is_simulating: AtomicBool,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// Those that are open.
pub(super) fn engines_on(network: &Network) -> Vec<Engine> {
    let all = attachment::<Members>(network).engines.lock().clone();
    let alive = all.iter().filter_map(Weak::upgrade).map(|shard| Engine::unowned(&shard));
    alive.filter(|engine| !engine.is_closed()).collect()
}

pub(super) fn join(network: &Network, engine: &Engine) {
    let members = attachment::<Members>(network);
    engine.node().pools.set_simulated(members.is_simulating.load(SeqCst));
    members.engines.lock().retain(|shard| shard.strong_count() > 0);
    members.engines.lock().push(Arc::downgrade(&engine.shard));
}

/// While it lives, the network's pools run their jobs only when they are told to.
struct Simulating<'a>(&'a Network);

impl Simulating<'_> {
    fn set(&self, is_on: bool) {
        attachment::<Members>(self.0).is_simulating.store(is_on, SeqCst);
        engines_on(self.0).iter().for_each(|engine| engine.node().pools.set_simulated(is_on));
    }
}

impl Drop for Simulating<'_> {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// Runs `future`, and drives all the engines on `network` meanwhile. When none has work, it moves the
/// virtual clock to the next thing that is due, so waiting costs no time.
///
/// The jobs of their pools run one at a time, so a seed replays exactly. One that blocks on caloris
/// lets the others run, and goes on only within this function. One that blocks on anything else, such as
/// a lock that another job holds across a call, stops the simulation.
///
/// `future` has to `.await`, since a blocking `wait` fails there. If it waits for something that can no
/// longer happen, this fails as [`WouldDeadlock`](ErrorKind::WouldDeadlock).
pub fn simulate<F: IntoFuture>(network: &Network, future: F) -> Result<F::Output> {
    let (simulating, is_woken) = (Simulating(network), Arc::new(Flag(true.into())));
    simulating.set(true);
    let (waker, mut future) = (Waker::from(Arc::clone(&is_woken)), pin!(future.into_future()));
    loop {
        if is_woken.0.swap(false, SeqCst) {
            let _driving = Driving::begin()?;
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Ok(output);
            }
        }
        let (engines, mut has_worked) = (engines_on(network), false);
        for engine in &engines {
            has_worked |= engine.progress(Duration::ZERO)? | engine.node().pools.simulate();
        }
        if has_worked {
            continue;
        }
        let pause = engines.iter().filter_map(|it| (it.prepare_wait(), it.finish_wait()).0).min();
        const STUCK: &str = "the future waits, but nothing is left to happen on the network";
        if !is_woken.0.load(SeqCst) {
            network.advance(pause.ok_or_else(|| Error::new(ErrorKind::WouldDeadlock, STUCK))?);
        }
    }
}
