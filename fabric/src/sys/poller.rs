//! The one file descriptor that an endpoint sleeps on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// What the owner of a descriptor calls it. Zero is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub u64);

const RUNG: Token = Token(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    Nothing,
    Read,
    ReadWrite,
}

/// Lets a thread sleep until an endpoint has work, without holding the endpoint.
///
/// Its file descriptor turns readable when there is work, so it also fits `poll` and `epoll`.
#[derive(Clone, Debug)]
pub struct Bell(Arc<Descriptors>);

#[derive(Debug)]
struct Descriptors {
    /// Level-triggered throughout, so looking at an event does not consume it.
    epoll: OwnedFd,
    signal: OwnedFd,
}

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = Self(Arc::new(Descriptors { epoll, signal }));
        bell.watch(bell.0.signal.as_fd(), RUNG)?;
        Ok(bell)
    }

    /// Makes the descriptor readable until the endpoint is next polled.
    pub fn ring(&self) {
        // It fails only when the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.0.signal, &1u64.to_ne_bytes());
    }

    /// Blocks until the descriptor is readable or `timeout` has passed. It may return early.
    pub fn sleep(&self, timeout: Option<Duration>) {
        match timeout {
            // `epoll_wait` is the cheaper call, but it counts in whole milliseconds.
            Some(short) if short < Duration::from_millis(20) => {
                let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&timespec(short)));
            }
            _ => {
                let millis = timeout.map(|long| long.as_millis().min(i32::MAX as u128) as u64);
                let timeout = millis.map(|millis| timespec(Duration::from_millis(millis)));
                let _ = epoll::wait(self, &mut [MaybeUninit::uninit()], timeout.as_ref());
            }
        }
    }

    /// Fails if the process has no descriptor to spare. A libfabric provider does not say so.
    pub(crate) fn check_descriptors(&self) -> io::Result<()> {
        self.0.signal.try_clone().map(drop)
    }

    pub(crate) fn watch(&self, file: BorrowedFd<'_>, token: Token) -> io::Result<()> {
        Ok(epoll::add(self, file, EventData::new_u64(token.0), EventFlags::IN)?)
    }

    pub(crate) fn rewatch(
        &self,
        file: BorrowedFd<'_>,
        token: Token,
        interest: Interest,
    ) -> io::Result<()> {
        let flags = match interest {
            Interest::Nothing => EventFlags::empty(),
            Interest::Read => EventFlags::IN,
            Interest::ReadWrite => EventFlags::IN | EventFlags::OUT,
        };
        Ok(epoll::modify(self, file, EventData::new_u64(token.0), flags)?)
    }

    /// Closing is not enough: a forked child may hold a copy of the descriptor.
    pub(crate) fn unwatch(&self, file: BorrowedFd<'_>) {
        let _ = epoll::delete(self, file);
    }

    /// Reports the descriptors that are ready now, and silences the bell.
    pub(crate) fn scan(&self, mut ready: impl FnMut(Token)) {
        let mut events = [MaybeUninit::uninit(); 128];
        let Ok((events, _)) = epoll::wait(self, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in events {
            match Token(event.data.u64()) {
                RUNG => drop(rustix::io::read(&self.0.signal, &mut [0; 8])),
                token => ready(token),
            }
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.as_fd()
    }
}

/// Whether the other end of a socket has closed, even if bytes are left to read.
pub(crate) fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

fn timespec(span: Duration) -> Timespec {
    Timespec { tv_sec: span.as_secs() as i64, tv_nsec: span.subsec_nanos().into() }
}
