//! Asking the kernel whether a peer of the `tcp` provider is dead or only not driven.
//!
//! The provider cannot tell the two apart. But a plain connection to the peer's port is refused if its
//! process has gone, and is taken by its kernel if that is stopped. It is then kept open, so that a
//! stopped peer gets one and not many, and its end prompts another.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};

pub(super) struct PortCheck {
    address: SocketAddr,
    socket: Option<OwnedFd>,
    is_refused: bool,
}

impl PortCheck {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, socket: None, is_refused: false }
    }

    /// Whether nobody listens there. False until that is known. It does not block.
    pub fn is_refused(&mut self) -> bool {
        let state = |socket: &OwnedFd| net::recv(socket, &mut [0], RecvFlags::empty()).err();
        let mut error = self.socket.as_ref().and_then(state);
        if !self.is_refused && !matches!(error, Some(Errno::AGAIN | Errno::CONNREFUSED)) {
            let socket = self.connect();
            error = socket.as_ref().map_or_else(|error| Some(*error), state);
            self.socket = socket.ok();
        }
        self.is_refused |= error == Some(Errno::CONNREFUSED);
        self.is_refused
    }

    fn connect(&self) -> rustix::io::Result<OwnedFd> {
        let family =
            if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        // It ends with a reset: libfabric 1.17 may take an orderly end for "try again", and spin.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        match net::connect(&socket, &self.address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }
}
