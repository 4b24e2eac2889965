//! A network in memory, with a virtual clock and faults that follow from a seed.
//!
//! Put a [`Network`] into [`Settings::network`](crate::Settings::network) and use `sim://NAME`
//! addresses. As long as one thread drives all its endpoints, a seed replays exactly.
//!
//! Dropping an endpoint, or an engine's last handle, closes its connections, and what it has written
//! still arrives. To lose that too, as in a crash, [`Network::reset`] them, or use `Engine::crash`.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::dealer::Dealer;
pub use crate::Time;
use crate::address::Route;
use crate::error::Fault;
use crate::memory::{Hold, Intent, Locked};
use crate::network::{End, Host, Side, Sleeper, State, Wire};
pub use crate::network::{Network, Weather};
use crate::transport::{
    Capabilities, KNOWN, Kind, Origin, Outcome, Polling, Ready, RemoteRead, Step, Transport,
};
use crate::{Bell, ByLink, Domain, Error, ErrorKind, LinkId, PeerId, Place, Wait};

/// One shard's attachment to a simulated network.
pub(crate) struct Node {
    network: Network,
    id: PeerId,
    /// Its place among the network's sleepers.
    sleeper: usize,
    is_listening: bool,
    dealer: Dealer<End>,
    sockets: ByLink<Socket>,
    reads: Vec<DeviceRead>,
}

struct Socket {
    end: End,
    writing: bool,
}

/// A remote read. Once begun, it lands whatever happens to its link or its transfer.
struct DeviceRead {
    link: LinkId,
    owner: PeerId,
    source: Place,
    /// The rest of the transfer, all of which has to be allowed.
    left: u64,
    target: Hold,
    due: Time,
    result: Arc<OnceLock<Outcome>>,
}

impl Node {
    pub fn new(network: &Network, domain: &Domain, bell: &Bell) -> Self {
        let host = Host { domain: domain.clone(), shards: 0, unaccepted: VecDeque::new() };
        network.lock().hosts.insert(domain.id(), host);
        Self::attach(network, domain.id(), bell, Dealer::new(bell))
    }

    pub fn new_shard(&mut self, bell: &Bell) -> Self {
        Self::attach(&self.network, self.id, bell, self.dealer.new_shard(bell))
    }

    fn attach(network: &Network, id: PeerId, bell: &Bell, dealer: Dealer<End>) -> Self {
        let mut state = network.lock();
        state.host(id).shards += 1;
        Self {
            network: network.clone(),
            id,
            sleeper: state.sleepers.insert(Sleeper { bell: bell.clone(), is_asleep: false }),
            is_listening: false,
            dealer,
            sockets: ByLink::default(),
            reads: Vec::new(),
        }
    }

    fn has_unaccepted(&self, state: &mut State) -> bool {
        self.dealer.has_waiting() || self.is_listening && !state.host(self.id).unaccepted.is_empty()
    }

    fn end(&self, link: LinkId) -> End {
        self.sockets.get(link).expect(KNOWN).end
    }

    fn read_due(&self, state: &State, read: &DeviceRead) -> Time {
        if state.partitions.contains(&(self.id, read.owner)) { Time::NEVER } else { read.due }
    }
}

impl State {
    fn host(&mut self, id: PeerId) -> &mut Host {
        self.hosts.get_mut(&id).expect("a host is attached while any of its nodes lives")
    }

    fn room(&mut self, end: End) -> usize {
        let capacity: usize = if self.weather.choppy { 3000 } else { 1 << 20 };
        capacity.saturating_sub(self.wires[end.wire].inbox(end.side.other()).bytes)
    }

    fn next_work(&mut self, socket: &Socket) -> Time {
        if socket.writing && self.room(socket.end) > 0 {
            Time::ZERO
        } else if self.is_cut(socket.end) {
            Time::NEVER
        } else {
            self.wires[socket.end.wire].inbox(socket.end.side).next_arrival()
        }
    }
}

impl DeviceRead {
    /// It takes the slots' locks, which come before the network's, so that must not be held.
    fn land(mut self, owner: Option<&Domain>) {
        let (len, owner) = (self.target.len(), owner.ok_or(Fault::Revoked));
        let source = owner
            .and_then(|owner| owner.lock(self.source, self.left, Intent::Read).map(|_| owner))
            .and_then(|owner| owner.lock(self.source, len as u64, Intent::Read))
            .and_then(|source| source.check_backed(usize::MAX));
        let mut bytes = source.map(|source| source.pieces().collect::<Vec<_>>().concat());
        self.target.write(|into| match &bytes {
            Ok(_) if into.len() < len => bytes = Err(Fault::Truncated),
            Ok(bytes) => into.copy_from_slice(bytes),
            Err(_) => into.fill(0),
        });
        let step = bytes.map_or_else(Step::Failed, |_| Step::Copied(len));
        let _ = self.result.set(Outcome(step, None));
    }
}

impl Transport for Node {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            polling: Polling::Needless,
            batch_bytes: 1 << 10,
            max_eager_push: 64,
            trusted_for: Duration::ZERO,
        }
    }

    fn listen(&mut self, route: &Route) -> Result<Route, Error> {
        let Route::Sim(name) = route else { unreachable!("routes are sorted by kind") };
        let name = name.clone().unwrap_or_else(|| format!("{:?}", self.id));
        if *self.network.lock().names.entry(name.clone()).or_insert(self.id) != self.id {
            let message = format_args!("cannot listen on {route}: the name is already in use");
            return Err(Error::new(ErrorKind::AddressInUse, message));
        }
        self.is_listening = true;
        Ok(Route::Sim(Some(name)))
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn dial(&mut self, link: LinkId, route: &Route) -> Result<Origin, Error> {
        let Route::Sim(Some(name)) = route else {
            unreachable!("routes are checked before dialling")
        };
        let state = &mut *self.network.lock();
        let Some(host) = state.names.get(name).and_then(|id| state.hosts.get_mut(id)) else {
            return Err(Error::new(ErrorKind::Unreachable, "cannot connect: Connection refused"));
        };
        let wire = state.wires.insert(Wire::new(self.id, host.domain.id()));
        host.unaccepted.push_back(End { wire, side: Side::Listener });
        self.sockets
            .insert(link, Socket { end: End { wire, side: Side::Dialler }, writing: false });
        state.wake_all();
        Ok(Origin { label: route.to_string(), credentials: None })
    }

    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error> {
        let accept = || self.network.lock().host(self.id).unaccepted.pop_front();
        let accepted = self.dealer.next(|| Ok(self.is_listening.then(accept).flatten()))?;
        Ok(accepted.map(|end| {
            self.sockets.insert(link, Socket { end, writing: false });
            let dialler = self.network.lock().wires[end.wire].hosts[Side::Dialler as usize];
            let label = format!("{dialler:?} on sim");
            Origin { label, credentials: None }
        }))
    }

    fn close(&mut self, link: LinkId) {
        let socket = self.sockets.remove(link).expect(KNOWN);
        self.network.lock().hang_up(socket.end);
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error> {
        let (end, mut state) = (self.end(link), self.network.lock());
        if state.is_cut(end) {
            return Ok(0);
        }
        let (now, len) = (state.now, state.chop(into.len()));
        let taken = state.wires[end.wire].inbox(end.side).take(now, &mut into[..len]);
        if taken.is_some_and(|bytes| bytes > 0) {
            state.wake_all();
        }
        taken.ok_or_else(Error::hung_up)
    }

    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        let (end, mut state) = (self.end(link), self.network.lock());
        let fits = state.room(end).min(parts.iter().map(|part| part.len()).sum());
        let (len, arrival) = (state.chop(fits), state.arrival());
        let mut packet = VecDeque::with_capacity(len);
        for part in parts {
            packet.extend(&part[..part.len().min(len - packet.len())]);
        }
        state.wires[end.wire].inbox(end.side.other()).put(arrival, packet);
        state.wake_all();
        Ok(len)
    }

    fn read_remote(&mut self, link: LinkId, read: &mut RemoteRead, into: &mut Locked<'_>) -> Step {
        const DEPTH: usize = 3;
        let (end, mut state) = (self.end(link), self.network.lock());
        let (owner, source, left) =
            (state.wires[end.wire].hosts[end.side.other() as usize], read.source, read.left);
        let (pipeline, longest) = (read.pipeline(), (left as usize / 2).max(1 << 10));
        while let Some(skip) = pipeline.next_offset(left, DEPTH)
            && let Some(target) =
                state.weather.remote_reads.then(|| into.hold(skip, longest)).flatten()
        {
            let source = Place { offset: source.offset.saturating_add(skip), ..source };
            let (result, due) = (pipeline.push(target.len()), state.arrival());
            self.reads.push(DeviceRead {
                link,
                owner,
                source,
                left: left - skip,
                target,
                due,
                result,
            });
        }
        if pipeline.is_empty() { Step::Unavailable } else { pipeline.take(into) }
    }

    fn is_broken(&mut self, link: LinkId) -> bool {
        let (end, mut state) = (self.end(link), self.network.lock());
        let now = state.now;
        !state.is_cut(end)
            && state.wires[end.wire].inbox(end.side).ends_at.is_some_and(|at| at <= now)
    }

    fn arm(&mut self, link: LinkId, writing: bool) -> bool {
        self.sockets.get_mut(link).expect(KNOWN).writing = writing;
        true
    }

    fn poll(&mut self, _now: Time, ready: &mut Vec<Ready>) {
        let (mut state, mut due) = (self.network.lock(), Vec::new());
        for read in std::mem::take(&mut self.reads) {
            if self.read_due(&state, &read) <= state.now {
                ready.push(Ready::Link(read.link));
                due.push((state.hosts.get(&read.owner).map(|host| host.domain.clone()), read));
            } else {
                self.reads.push(read);
            }
        }
        if self.has_unaccepted(&mut state) {
            ready.push(Ready::Listener(Kind::Sim));
        }
        let busy = self.sockets.iter().filter(|(_, socket)| state.next_work(socket) <= state.now);
        ready.extend(busy.map(|(link, _)| Ready::Link(link)));
        drop(state);
        due.into_iter().for_each(|(owner, read)| read.land(owner.as_ref()));
    }

    fn prepare_wait(&mut self, _now: Time) -> Wait {
        let mut state = self.network.lock();
        let reads = self.reads.iter().map(|read| self.read_due(&state, read)).min();
        let sockets = self.sockets.iter().map(|(_, socket)| state.next_work(socket)).min();
        let (now, next) =
            (state.now, reads.into_iter().chain(sockets).min().unwrap_or(Time::NEVER));
        let is_asleep = next > now && !self.has_unaccepted(&mut state);
        state.sleepers[self.sleeper].is_asleep = is_asleep;
        if is_asleep { Wait::Until(next) } else { Wait::Busy }
    }

    fn finish_wait(&mut self) {
        self.network.lock().sleepers[self.sleeper].is_asleep = false;
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let mut unaccepted: Vec<_> = std::iter::from_fn(|| self.dealer.take()).collect();
        let mut state = self.network.lock();
        state.sleepers.remove(self.sleeper);
        if self.is_listening {
            state.names.retain(|_, id| *id != self.id);
            unaccepted.extend(state.host(self.id).unaccepted.drain(..));
        }
        state.host(self.id).shards -= 1;
        if state.host(self.id).shards == 0 {
            state.hosts.remove(&self.id);
        }
        unaccepted.into_iter().for_each(|end| state.hang_up(end));
    }
}
