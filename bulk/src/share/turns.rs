//! Waiters in one lane for each peer. The lanes take turns, and each is served in order.
//!
//! A lane is in exactly one of the three lines, that of its [`Rank`] when it was last looked at. A rank
//! that has fallen is found when the lane's turn comes; one that has risen, by [`Turns::rerank`].
//! A lane that has become empty stays until then, too.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Claim;

/// After so many lanes whose next claim is too large, the search for one that fits ends.
const LOOK_AHEAD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rank {
    First,
    /// It is served when no lane of the first rank waits for room.
    Second,
    Barred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted,
    /// There is room, but only in the reserve.
    HeldBack,
    NoRoom,
}

/// Names a waiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    number: u64,
    lane: Lane,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Lane {
    Local,
    /// All the peers that have gone, so that reconnecting wins no further turns.
    Gone,
    /// The address of its account, and whether the claims are exempt.
    Peer(usize, bool),
}

#[derive(Debug)]
pub(super) struct Turns<T> {
    lanes: foldhash::HashMap<Lane, BTreeMap<u64, (Claim, T)>>,
    /// By rank.
    lines: [VecDeque<Lane>; 3],
    len: usize,
    last_number: u64,
}

impl Lane {
    fn of(claim: &Claim) -> Self {
        match &claim.account {
            None => Self::Local,
            Some(account) if account.is_gone() => Self::Gone,
            Some(account) => Self::Peer(Arc::as_ptr(account).addr(), claim.is_exempt),
        }
    }
}

impl<T> Turns<T> {
    pub fn new() -> Self {
        Self { lanes: Default::default(), lines: Default::default(), len: 0, last_number: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many wait in the lane that `claim` would join.
    pub fn len_of(&self, claim: &Claim) -> usize {
        self.lanes.get(&Lane::of(claim)).map_or(0, BTreeMap::len)
    }

    pub fn push(&mut self, claim: Claim, rank: Rank, item: T) -> Ticket {
        (self.len, self.last_number) = (self.len + 1, self.last_number + 1);
        let ticket = Ticket { number: self.last_number, lane: Lane::of(&claim) };
        self.lane(ticket.lane, rank).insert(ticket.number, (claim, item));
        ticket
    }

    fn lane(&mut self, lane: Lane, rank: Rank) -> &mut BTreeMap<u64, (Claim, T)> {
        self.lanes.entry(lane).or_insert_with(|| {
            self.lines[rank as usize].push_back(lane);
            BTreeMap::new()
        })
    }

    fn lane_of(&mut self, ticket: Ticket) -> Option<&mut BTreeMap<u64, (Claim, T)>> {
        let has_it =
            |lane: &Lane| self.lanes.get(lane).is_some_and(|it| it.contains_key(&ticket.number));
        let lane = [ticket.lane, Lane::Gone].into_iter().find(has_it)?;
        self.lanes.get_mut(&lane)
    }

    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut T> {
        self.lane_of(ticket)?.get_mut(&ticket.number).map(|(_, item)| item)
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let (_, item) = self.lane_of(ticket)?.remove(&ticket.number)?;
        self.len -= 1;
        if self.len == 0 {
            self.lanes.clear();
            self.lines.iter_mut().for_each(VecDeque::clear);
        }
        Some(item)
    }

    /// Takes out the newest waiter of the longest of the peers' lanes, if that has more than `len`.
    pub fn remove_from_longest(&mut self, len: usize) -> Option<T> {
        let lanes = self.lines.iter().flatten().filter(|lane| **lane != Lane::Local);
        let longest = lanes.max_by_key(|lane| self.lanes[lane].len())?;
        let (_, (_, item)) = self.lanes.get_mut(longest).filter(|it| it.len() > len)?.pop_last()?;
        self.len -= 1;
        Some(item)
    }

    /// The next waiter that is granted, with whether it passes one that has no room. That happens
    /// only if it `may_pass`.
    pub fn pop(
        &mut self,
        rank_of: impl Fn(&Claim) -> Rank,
        judge: impl Fn(&Claim, Rank) -> Verdict,
        may_pass: bool,
    ) -> Option<(Ticket, Claim, T, bool)> {
        for rank in [Rank::First, Rank::Second] {
            let (mut position, mut too_large) = (0, 0);
            while let Some(&lane) = self.lines[rank as usize].get(position) {
                let claim = self.lanes[&lane].values().next().map(|(claim, _)| claim);
                let Some(claim) = claim.filter(|it| Lane::of(it) == lane && rank_of(it) == rank)
                else {
                    self.lines[rank as usize].remove(position);
                    self.place(lane, &rank_of);
                    continue;
                };
                match judge(claim, rank) {
                    Verdict::Granted => {
                        let (ticket, claim, item) = self.serve(rank, position);
                        return Some((ticket, claim, item, too_large > 0));
                    }
                    Verdict::HeldBack if rank == Rank::First => {}
                    _ if may_pass && too_large < LOOK_AHEAD => too_large += 1,
                    _ => return None,
                }
                position += 1;
            }
            if too_large > 0 {
                break;
            }
        }
        None
    }

    fn serve(&mut self, rank: Rank, position: usize) -> (Ticket, Claim, T) {
        let line = &mut self.lines[rank as usize];
        let lane = line.remove(position).expect("the caller found it");
        let waiters = self.lanes.get_mut(&lane).expect("each in a line has waiters");
        let (number, (claim, item)) = waiters.pop_first().expect("the caller judged one");
        if waiters.is_empty() {
            drop(self.lanes.remove(&lane))
        } else {
            line.push_back(lane)
        }
        self.len -= 1;
        (Ticket { number, lane }, claim, item)
    }

    /// Puts a lane that is in no line at the end of the right one.
    fn place(&mut self, lane: Lane, rank_of: impl Fn(&Claim) -> Rank) {
        match self.lanes[&lane].values().next() {
            Some((claim, _)) if Lane::of(claim) == lane => {
                self.lines[rank_of(claim) as usize].push_back(lane);
            }
            _ => {
                for (number, waiter) in self.lanes.remove(&lane).into_iter().flatten() {
                    self.lane(Lane::Gone, Rank::First).insert(number, waiter);
                }
            }
        }
    }

    /// Looks afresh at the lanes that have been set aside, and drops the empty ones.
    pub fn rerank(&mut self, rank_of: impl Fn(&Claim) -> Rank) {
        let [first, second, barred] = &mut self.lines;
        first.retain(|lane| !self.lanes[lane].is_empty() || self.lanes.remove(lane).is_none());
        for lane in [second, barred].map(std::mem::take).into_iter().flatten() {
            self.place(lane, &rank_of);
        }
    }

    /// The next claims of the first few lanes of the first rank.
    pub fn next_in_line(&self) -> impl Iterator<Item = &Claim> {
        let lanes = self.lines[Rank::First as usize].iter().take(LOOK_AHEAD);
        lanes.filter_map(|lane| self.lanes[lane].values().next()).map(|(claim, _)| claim)
    }

    /// The next claim of each lane.
    pub fn fronts(&self) -> impl Iterator<Item = &Claim> {
        let lanes = self.lines.iter().flatten();
        lanes.filter_map(|lane| self.lanes[lane].values().next()).map(|(claim, _)| claim)
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.lanes.values().flat_map(BTreeMap::values).map(|(claim, _)| claim)
    }
}

impl Ticket {
    /// It stays the same when the waiter changes lanes.
    pub(super) fn number(self) -> u64 {
        self.number
    }
}
