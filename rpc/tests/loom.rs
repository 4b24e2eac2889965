//! The hand-over between waiters, in every interleaving. The election and the signal are the real ones,
//! built on loom's primitives.

#![allow(dead_code, reason = "the model uses a part of what it includes")]

#[path = "../src/shard/election.rs"]
mod election;
#[path = "../src/shard/signal.rs"]
mod signal;

mod sync {
    use std::sync::Arc;
    use std::time::Duration;

    pub use loom::sync::atomic::AtomicU8;

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T: Default> Default for Mutex<T> {
        fn default() -> Self {
            Self::new(T::default())
        }
    }

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    /// A token that a sleeper waits for and takes. It never wakes by itself.
    #[derive(Clone)]
    pub struct Bell(Arc<(Mutex<bool>, loom::sync::Condvar)>);

    pub type Parker = Bell;
    pub type Unparker = Bell;

    impl Bell {
        pub fn new() -> Self {
            Self(Arc::new((Mutex::new(false), loom::sync::Condvar::new())))
        }

        pub fn ring(&self) {
            *self.0.0.lock() = true;
            self.0.1.notify_one();
        }

        pub fn sleep(&self, _timeout: Option<Duration>) {
            let mut has_rung = self.0.0.lock();
            while !std::mem::take(&mut *has_rung) {
                has_rung = self.0.1.wait(has_rung).unwrap();
            }
        }

        pub fn unparker(&self) -> &Self {
            self
        }

        pub fn unpark(&self) {
            self.ring();
        }

        pub fn park(&self) {
            self.sleep(None);
        }

        pub fn park_timeout(&self, _timeout: Duration) {
            self.sleep(None);
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use election::{Election, Role};
use loom::sync::atomic::AtomicBool;
use signal::Signal;
use sync::{Bell, Mutex};

struct Engine {
    election: Election<()>,
    /// Calls whose replies have come. A driver's step ends the oldest.
    answered: Vec<(usize, Waker)>,
    has_ended: [bool; 3],
}

/// What a `Waiter` does, for one call.
fn wait(engine: &Mutex<Engine>, call: usize) {
    let (signal, mut token, mut to_wake) = (Signal::new(), None, Vec::new());
    engine.lock().answered.push((call, signal.waker().clone()));
    loop {
        let mut state = engine.lock();
        if state.has_ended[call] {
            token.into_iter().for_each(|token| state.election.put_back(token));
            state.election.leave(Some(&signal), &mut to_wake);
            drop(state);
            return to_wake.into_iter().for_each(Waker::wake);
        }
        token = token.or_else(|| state.election.try_take(Role::Waiter));
        if token.is_some() {
            let (ended, waker) = state.answered.remove(0);
            state.has_ended[ended] = true;
            if let Some(token) = token.take_if(|_| state.election.has_standby()) {
                state.election.put_back(token);
            }
            drop(state);
            waker.wake();
        } else {
            signal.lower();
            state.election.stand_by(Role::Waiter, &signal, signal.waker().clone());
            drop(state);
            signal.park(None);
        }
    }
}

#[test]
fn a_waiter_that_leaves_always_hands_the_token_over() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let engine = Arc::new(Mutex::new(Engine {
            election: Election::new(()),
            answered: Vec::new(),
            has_ended: [false; 3],
        }));
        let others = [1, 2].map(|call| {
            let engine = Arc::clone(&engine);
            loom::thread::spawn(move || wait(&engine, call))
        });
        wait(&engine, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_wake_up_reaches_a_thread_however_it_sleeps() {
    for is_driving in [false, true] {
        loom::model(move || {
            let (signal, bell, is_done) =
                (Signal::new(), Bell::new(), Arc::new(AtomicBool::new(false)));
            let (waker, done) = (signal.waker().clone(), Arc::clone(&is_done));
            loom::thread::spawn(move || {
                done.store(true, Relaxed);
                waker.wake();
            });
            signal.lower();
            while !is_done.load(Relaxed) {
                if is_driving {
                    signal.sleep_on(&bell, || bell.sleep(None))
                } else {
                    signal.park(None)
                }
                signal.lower();
            }
        });
    }
}
