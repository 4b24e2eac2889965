//! Waking a blocked thread, whether it is parked or asleep on a shard's descriptor.
//!
//! Only the thread itself lowers its signal to `AWAKE`, and only from there does it go to `PARKED`
//! or `ON_BELL`. Anyone can swap in `RAISED`, and learns from the old state how to wake the thread.
//! A raised signal stays so until it is lowered, so a wake-up that comes before the sleep is not lost.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::sync::{AtomicU8, Bell, Mutex, Parker, Unparker};

const AWAKE: u8 = 0;
const RAISED: u8 = 1;
const PARKED: u8 = 2;
const ON_BELL: u8 = 3;

/// A thread's own end of its signal.
pub(super) struct Signal {
    flag: Arc<Flag>,
    waker: Waker,
    parker: Parker,
}

struct Flag {
    state: AtomicU8,
    unparker: Unparker,
    /// What the thread sleeps on while the state is `ON_BELL`.
    bell: Mutex<Option<Bell>>,
}

impl Signal {
    pub fn new() -> Self {
        let parker = Parker::new();
        let flag = Arc::new(Flag {
            state: AtomicU8::new(AWAKE),
            unparker: parker.unparker().clone(),
            bell: Mutex::default(),
        });
        Self { waker: Arc::clone(&flag).into(), flag, parker }
    }

    pub fn of_this_thread() -> Rc<Self> {
        thread_local!(static SIGNAL: Rc<Signal> = Rc::new(Signal::new()));
        SIGNAL.try_with(Rc::clone).unwrap_or_else(|_| Rc::new(Self::new()))
    }

    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    pub fn is_raised(&self) -> bool {
        self.flag.state.load(Relaxed) == RAISED
    }

    /// Call before looking at what the signal is about.
    pub fn lower(&self) {
        self.flag.state.swap(AWAKE, Acquire);
    }

    /// May return early.
    pub fn park(&self, timeout: Option<Duration>) {
        self.block(PARKED, || {
            timeout.map_or_else(|| self.parker.park(), |timeout| self.parker.park_timeout(timeout))
        });
    }

    /// `sleep` has to return when `bell` rings.
    pub fn sleep_on(&self, bell: &Bell, sleep: impl FnOnce()) {
        *self.flag.bell.lock() = Some(bell.clone());
        self.block(ON_BELL, sleep);
        *self.flag.bell.lock() = None;
    }

    fn block(&self, state: u8, sleep: impl FnOnce()) {
        if self.flag.state.compare_exchange(AWAKE, state, AcqRel, Relaxed).is_ok() {
            sleep();
            let _ = self.flag.state.compare_exchange(state, AWAKE, Relaxed, Relaxed);
        }
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        match self.state.swap(RAISED, AcqRel) {
            PARKED => self.unparker.unpark(),
            ON_BELL => {
                let bell = self.bell.lock().clone();
                bell.iter().for_each(Bell::ring);
            }
            _ => {}
        }
    }
}
