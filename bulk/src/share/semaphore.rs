//! A share that futures wait for.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use caloris_fabric::__private::catch_panic;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::{Account, Claim, LoanId, Share, Ticket};

/// `S` is what its owner keeps under the same lock. Wakers are the user's code, so they are cloned,
/// woken and dropped outside it.
#[derive(Debug)]
pub struct Semaphore<S = ()>(Mutex<State<S>>);

#[derive(Debug)]
struct State<S> {
    share: Share<Waker>,
    /// The loans whose waiters have been woken and have yet to come, by the numbers of their tickets.
    granted: foldhash::HashMap<u64, LoanId>,
    stock: S,
}

/// A loan of bytes. Dropping it gives them back.
#[derive(Debug)]
pub struct Charge {
    semaphore: Arc<Semaphore>,
    loan: LoanId,
}

impl<S> Semaphore<S> {
    pub fn new(share: Share<Waker>, stock: S) -> Self {
        Self(Mutex::new(State { share, granted: Default::default(), stock }))
    }

    /// Lets `change` work on it, and then serves the waiters that it has made room for.
    #[inline]
    pub fn update<T>(&self, change: impl FnOnce(&mut Share<Waker>, &mut S) -> T) -> T {
        let mut guard = self.0.lock();
        let state = &mut *guard;
        let output = change(&mut state.share, &mut state.stock);
        if state.share.waiting() > 0 {
            Self::serve(guard);
        }
        output
    }

    #[cold]
    fn serve(mut state: MutexGuard<'_, State<S>>) {
        let mut wakers = SmallVec::<[_; 2]>::new();
        while let Some((ticket, loan, waker)) = state.share.lend_next() {
            state.granted.insert(ticket.number(), loan);
            wakers.push(waker);
        }
        drop(state);
        wakers.into_iter().for_each(|waker| _ = catch_panic("a waker", || waker.wake()));
    }

    /// Takes a loan and hands it to `take`, or waits in line with `ticket`. A waiter that gives up has
    /// to [`cancel`](Self::cancel).
    #[inline]
    pub fn poll_take<T>(
        &self,
        ticket: &mut Option<Ticket>,
        claim: impl Fn() -> Claim,
        cx: &mut Context<'_>,
        take: impl FnOnce(LoanId, &mut Share<Waker>, &mut S) -> T,
    ) -> Poll<T> {
        let mut guard = self.0.lock();
        let at_once = ticket.is_none().then(|| guard.share.try_take(claim()).ok()).flatten();
        let loan = match at_once {
            Some(loan) => loan,
            None => {
                drop(guard);
                let Some(loan) = self.wait(ticket, claim(), cx.waker().clone()) else {
                    return Poll::Pending;
                };
                guard = self.0.lock();
                loan
            }
        };
        let state = &mut *guard;
        Poll::Ready(take(loan, &mut state.share, &mut state.stock))
    }

    #[inline(never)]
    fn wait(&self, ticket: &mut Option<Ticket>, claim: Claim, mut waker: Waker) -> Option<LoanId> {
        let mut state = self.0.lock();
        match *ticket {
            Some(own) => match state.share.waiter(own) {
                Some(known) => std::mem::swap(known, &mut waker),
                None => return state.granted.remove(&ticket.take()?.number()),
            },
            None => {
                *ticket = Some(state.share.wait(claim, waker));
                // Room may have come while the lock was free.
                Self::serve(state);
            }
        }
        None
    }

    pub fn cancel(&self, ticket: Ticket) {
        let mut state = self.0.lock();
        let _waker = state.share.cancel(ticket);
        if let Some(loan) = state.granted.remove(&ticket.number()) {
            state.share.give_back(loan);
        }
        Self::serve(state);
    }
}

impl Semaphore {
    /// Waits for its turn. Dropping the future gives its place up.
    pub async fn acquire(self: &Arc<Self>, claim: Claim) -> Charge {
        struct Place<'a>(&'a Semaphore, Option<Ticket>);
        impl Drop for Place<'_> {
            fn drop(&mut self) {
                self.1.inspect(|ticket| self.0.cancel(*ticket));
            }
        }
        let mut place = Place(self, None);
        let poll = |cx: &mut Context<'_>| {
            self.poll_take(&mut place.1, || claim.clone(), cx, |it, _, ()| it)
        };
        self.charge(poll_fn(poll).await)
    }

    pub fn try_acquire(self: &Arc<Self>, claim: Claim) -> Option<Charge> {
        self.update(|share, ()| share.try_take(claim).ok()).map(|loan| self.charge(loan))
    }

    /// For bytes that are held already, whether or not there is room.
    pub fn force(self: &Arc<Self>, claim: Claim) -> Charge {
        self.charge(self.update(|share, ()| share.lend(claim)))
    }

    fn charge(self: &Arc<Self>, loan: LoanId) -> Charge {
        Charge { semaphore: Arc::clone(self), loan }
    }
}

impl Charge {
    pub fn account(&self) -> Option<Arc<Account>> {
        self.semaphore.update(|share, ()| share.loan(self.loan).account.clone())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.semaphore.update(|share, ()| share.give_back(self.loan));
    }
}
