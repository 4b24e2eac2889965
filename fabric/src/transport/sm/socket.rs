//! The Unix socket beside the rings: it finds the peer, passes descriptors, and rings the doorbell.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::Error;
use crate::memory::ShareKind;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// How long a child process may take from `fork` to `exec`, on a busy host.
const CHILD_START: Duration = Duration::from_secs(5);

/// One packet. All but the doorbell come with a descriptor.
#[derive(Clone, Copy, Debug)]
pub(super) enum Packet {
    Doorbell,
    Rings,
    /// `address` is where the sender has it mapped.
    Share {
        kind: ShareKind,
        number: u16,
        address: u64,
    },
}

impl Packet {
    fn to_bytes(self) -> [u8; 11] {
        let (tag, number, address) = match self {
            Self::Doorbell => (0, 0, 0),
            Self::Rings => (1, 0, 0),
            Self::Share { kind: ShareKind::TablePage, number, address } => (2, number, address),
            Self::Share { kind: ShareKind::Arena, number, address } => (3, number, address),
        };
        let mut bytes = [tag; 11];
        bytes[1..3].copy_from_slice(&number.to_le_bytes());
        bytes[3..].copy_from_slice(&address.to_le_bytes());
        bytes
    }

    fn from_bytes([tag, low, high, address @ ..]: [u8; 11]) -> Self {
        let (number, address) = (u16::from_le_bytes([low, high]), u64::from_le_bytes(address));
        match tag {
            1 => Self::Rings,
            2 => Self::Share { kind: ShareKind::TablePage, number, address },
            3 => Self::Share { kind: ShareKind::Arena, number, address },
            // A packet of a later version only wakes this side.
            _ => Self::Doorbell,
        }
    }
}

pub(super) fn is_path(name: &str) -> bool {
    name.starts_with('/')
}

fn open(name: &str) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let address = match is_path(name) {
        true => SocketAddrUnix::new(name)?,
        false => SocketAddrUnix::new_abstract_name(format!("caloris/{name}").as_bytes())?,
    };
    Ok((net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?, address))
}

/// A trailing slash is a part of an abstract name, but people add it or leave it out.
pub(super) fn connect(name: &str) -> io::Result<OwnedFd> {
    connect_exactly(name).or_else(|cause| match cause.kind() {
        io::ErrorKind::ConnectionRefused if !is_path(name) => {
            connect_exactly(name.strip_suffix('/').unwrap_or(&format!("{name}/")))
        }
        _ => Err(cause),
    })
}

fn connect_exactly(name: &str) -> io::Result<OwnedFd> {
    let (socket, address) = open(name)?;
    match net::connect(&socket, &address) {
        Ok(()) => Ok(socket),
        Err(Errno::AGAIN) => Err(io::Error::new(
            io::ErrorKind::WouldBlock,
            "too many peers wait for it to accept them",
        )),
        Err(cause) => Err(cause.into()),
    }
}

pub(super) fn listen(name: &str, allow_other_users: bool) -> io::Result<OwnedFd> {
    if is_path(name) && is_abandoned(name) {
        std::fs::remove_file(name)?;
    }
    let (socket, address) = open(name)?;
    // A child that is being started has a copy of every descriptor, and an abstract name stays taken
    // until the last copy of its closed listener is gone.
    let until = Instant::now() + CHILD_START;
    while let Err(cause) = net::bind(&socket, &address) {
        let is_leaving = cause == Errno::ADDRINUSE && !is_path(name) && refuses(name);
        if !is_leaving || Instant::now() >= until {
            return Err(cause.into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    if is_path(name) && allow_other_users {
        std::fs::set_permissions(name, PermissionsExt::from_mode(0o666))?;
    }
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// A killed server leaves its socket's file behind.
fn is_abandoned(path: &str) -> bool {
    std::fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) && refuses(path)
}

fn refuses(name: &str) -> bool {
    connect_exactly(name).is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
}

pub(super) fn send(
    socket: &OwnedFd,
    packet: Packet,
    file: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(&packet.to_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The next packet, if there is one. Its descriptor is missing if this process has too many.
pub(super) fn receive(socket: &OwnedFd) -> Result<Option<(Packet, Option<OwnedFd>)>, Error> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 11];
    let into = &mut [IoSliceMut::new(&mut bytes)];
    match net::recvmsg(socket.as_fd(), into, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Ok(received) if received.bytes > 0 => {}
        _ => return Err(Error::hung_up()),
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(Some((Packet::from_bytes(bytes), file)))
}
