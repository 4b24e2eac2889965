//! One non-blocking TCP connection for each link.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};

use super::dealer::{accept, cannot_accept};
use super::{Capabilities, Dealer, KNOWN, Kind, Origin, Polling, Ready, Transport};
use crate::address::{Route, TcpRoute, outward_address};
use crate::error::Fault;
use crate::sys::{self, Interest};
use crate::{Bell, ByLink, Error, ErrorKind, LinkId, Settings, Subnet, Time, Wait};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// Longer than a healthy peer delays its acknowledgement.
const FIRST_CHECK: Duration = Duration::from_millis(250);

pub(super) struct Tcp {
    bell: Bell,
    silence_timeout: Duration,
    subnet: Option<Subnet>,
    listener: Option<OwnedFd>,
    dealer: Dealer<OwnedFd>,
    connections: ByLink<Connection>,
    links: usize,
}

#[repr(align(64))]
struct Connection {
    socket: OwnedFd,
    interest: Interest,
    is_silent: bool,
    /// Whether anything was written since all was last seen to be acknowledged.
    has_written: bool,
    /// When to look at that again.
    next_check: Option<Time>,
}

impl Tcp {
    pub fn new(settings: &Settings, bell: &Bell, dealer: Dealer<OwnedFd>) -> Self {
        let Settings { silence_timeout, subnet, .. } = *settings;
        Self {
            bell: bell.clone(),
            silence_timeout,
            subnet,
            listener: None,
            dealer,
            connections: ByLink::default(),
            links: 0,
        }
    }

    pub fn new_shard(&mut self, settings: &Settings, bell: &Bell) -> Self {
        Self::new(settings, bell, self.dealer.new_shard(bell))
    }

    pub fn has_links(&self) -> bool {
        self.links > 0
    }

    fn adopt(&mut self, link: LinkId, socket: OwnedFd) -> io::Result<()> {
        const PROBES: u32 = 3;
        let pause = (self.silence_timeout / (PROBES + 1)).as_secs().clamp(1, 32767);
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(pause))?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(pause))?;
        sockopt::set_tcp_keepcnt(&socket, PROBES)?;
        self.bell.watch(socket.as_fd(), Ready::Link(link).into())?;
        let connection = Connection {
            socket,
            interest: Interest::Read,
            is_silent: false,
            has_written: false,
            next_check: None,
        };
        self.connections.insert(link, connection);
        self.links += 1;
        Ok(())
    }

    fn socket(&self, link: LinkId) -> BorrowedFd<'_> {
        self.connections.get(link).expect(KNOWN).socket.as_fd()
    }
}

fn socket_for(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?)
}

fn bind(address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
    let socket = socket_for(address)?;
    // A restarted server must not have to wait out its old connections.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

fn moved(result: rustix::io::Result<usize>) -> Result<usize, Error> {
    match result {
        Ok(bytes) => Ok(bytes),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(Errno::FAULT) => Err(Fault::Truncated.into()),
        Err(cause) => Err(Error::os(ErrorKind::PeerLost, "TCP", cause)),
    }
}

impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            polling: Polling::SystemCall,
            batch_bytes: 64 << 10,
            max_eager_push: u64::MAX,
            trusted_for: Duration::from_micros(25),
        }
    }

    fn listen(&mut self, route: &Route) -> Result<Route, Error> {
        let Route::Tcp(route) = route else { unreachable!("routes are sorted by kind") };
        let (socket, bound) = bind(route.local_socket()?).map_err(|cause| {
            Error::os(ErrorKind::InvalidAddress, format_args!("cannot listen on {route}"), cause)
        })?;
        self.listener = Some(socket);
        let reported = match bound.ip() {
            wildcard if wildcard.is_unspecified() => self
                .subnet
                .and_then(Subnet::preferred_ip)
                .map_or_else(|| outward_address(wildcard), |ip| (ip, 0).into()),
            _ => bound,
        };
        Ok(Route::Tcp(TcpRoute { port: Some(bound.port()), ..reported.into() }))
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    fn dial(&mut self, link: LinkId, route: &Route) -> Result<Origin, Error> {
        let Route::Tcp(route) = route else { unreachable!("routes are sorted by kind") };
        let address = route.remote_socket()?;
        let mut connect = || {
            let socket = socket_for(address)?;
            match net::connect(&socket, &address) {
                // The first read or write tells how it went.
                Ok(()) | Err(Errno::INPROGRESS) => self.adopt(link, socket),
                Err(cause) => Err(cause.into()),
            }
        };
        connect().map_err(|cause| Error::os(ErrorKind::Unreachable, "cannot connect", cause))?;
        Ok(Origin { label: route.to_string(), credentials: None })
    }

    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error> {
        let Some(socket) = self.dealer.next(|| accept(self.listener.as_ref()))? else {
            return Ok(None);
        };
        let from = net::getpeername(&socket).ok().flatten();
        self.adopt(link, socket).map_err(cannot_accept)?;
        let from = from.and_then(|from| SocketAddr::try_from(from).ok());
        let label = from.map_or("tcp".into(), |from| TcpRoute::from(from).to_string());
        Ok(Some(Origin { label, credentials: None }))
    }

    fn close(&mut self, link: LinkId) {
        let connection = self.connections.remove(link).expect(KNOWN);
        self.links -= 1;
        self.bell.unwatch(connection.socket.as_fd());
        let _ = net::shutdown(&connection.socket, Shutdown::Both);
    }

    fn disown(mut self: Box<Self>) {
        self.listener = None;
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error> {
        match net::recv(self.socket(link), into, RecvFlags::empty()) {
            Ok((0, _)) if self.connections.get(link).expect(KNOWN).is_silent => {
                let message =
                    format!("the peer has acknowledged nothing for {:?}", self.silence_timeout);
                Err(Error::new(ErrorKind::PeerLost, message))
            }
            Ok((0, _)) => Err(Error::hung_up()),
            other => moved(other.map(|(bytes, _)| bytes)),
        }
    }

    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        let Connection { socket, has_written, .. } = self.connections.get_mut(link).expect(KNOWN);
        *has_written = true;
        moved(match parts {
            [only] => net::send(socket, only, SendFlags::NOSIGNAL),
            _ => net::sendmsg(socket, parts, &mut Default::default(), SendFlags::NOSIGNAL),
        })
    }

    fn is_broken(&mut self, link: LinkId) -> bool {
        sys::has_hung_up(self.socket(link))
    }

    /// Keep-alives pause while bytes are unacknowledged, and retransmission goes on for 15 minutes.
    /// `TCP_USER_TIMEOUT` would end that, but also the link to a peer that is only too busy to read.
    fn probe(&mut self, link: LinkId, _now: Time) {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        if sys::unanswered_for(connection.socket.as_fd()) >= self.silence_timeout {
            connection.is_silent = true;
            // Or the kernel would go on retransmitting after the close.
            let _ = sockopt::set_socket_linger(&connection.socket, Some(Duration::ZERO));
            let _ = net::shutdown(&connection.socket, Shutdown::Read);
        }
    }

    fn check_delivery(&mut self, link: LinkId, now: Time) -> Time {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        let due = match connection.next_check {
            None if connection.has_written => now + FIRST_CHECK,
            Some(due) if now < due => due,
            Some(_) if sys::unacknowledged_bytes(connection.socket.as_fd()) > 0 => {
                self.probe(link, now);
                now + (self.silence_timeout / 4).max(FIRST_CHECK)
            }
            _ => {
                (connection.has_written, connection.next_check) = (false, None);
                return Time::NEVER;
            }
        };
        *self.connections.get_mut(link).expect(KNOWN).next_check.insert(due)
    }

    fn is_delivered(&mut self, link: LinkId, mark: &mut Option<u64>) -> bool {
        // In this order, an acknowledgement between the two cannot make the mark too low.
        let socket = self.socket(link);
        let (waiting, done) = (sys::unacknowledged_bytes(socket), sys::acknowledged_bytes(socket));
        waiting == 0 || done >= *mark.get_or_insert(done + waiting as u64)
    }

    fn arm(&mut self, link: LinkId, writing: bool) -> bool {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        let interest = if writing { Interest::ReadWrite } else { Interest::Read };
        let (socket, token) = (connection.socket.as_fd(), Ready::Link(link).into());
        if connection.interest != interest && self.bell.rewatch(socket, token, interest).is_ok() {
            connection.interest = interest;
        }
        connection.interest == interest
    }

    #[inline]
    fn poll(&mut self, _now: Time, ready: &mut Vec<Ready>) {
        if self.dealer.has_waiting() {
            ready.push(Ready::Listener(Kind::Tcp));
        }
    }

    fn prepare_wait(&mut self, _now: Time) -> Wait {
        if self.dealer.has_waiting() { Wait::Busy } else { Wait::Until(Time::NEVER) }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        // Frees the port even if a forked child holds a copy of the descriptor.
        if let Some(listener) = &self.listener {
            self.bell.unwatch(listener.as_fd());
            let _ = net::shutdown(listener, Shutdown::Both);
        }
    }
}
