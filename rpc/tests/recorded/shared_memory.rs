//! The packets, the rings and the table of slots of `sm`, read and written as a plain file.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use caloris::Engine;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::*;

use crate::{HELLO, PING, PONG, PREAMBLE, bytes, hex};

const FROM_DIALLER: u64 = 4096;
const FROM_LISTENER: u64 = 4096 + 262_144;

fn read(file: &File, at: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, at).unwrap();
    bytes
}

fn receive(socket: &OwnedFd) -> (String, Option<File>) {
    let (mut packet, mut space) =
        ([0; 11], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::DONTWAIT)
        .unwrap();
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    (hex(&packet), file.map(File::from))
}

/// Drives as an event loop does, until that would sleep. A timed `progress` may end while it still spins.
fn drive_until_asleep(engine: &Engine) {
    loop {
        while engine.progress(Duration::ZERO).unwrap() {}
        let is_busy = engine.prepare_wait() == Some(Duration::ZERO);
        let ready = poll(&mut [PollFd::new(engine, PollFlags::IN)], Some(&Timespec::default()));
        engine.finish_wait();
        if !is_busy && ready.unwrap() == 0 {
            return;
        }
    }
}

#[test]
fn a_call_through_the_rings_and_a_read_through_the_table() {
    let engine = Engine::listen("sm").unwrap();
    let mut buffer = engine.buffer(5000).unwrap();
    buffer.fill(9);
    let (address, _exposed) = (buffer.as_ptr().addr(), engine.expose(buffer).unwrap());

    let rings = File::from(memfd_create("rings", MemfdFlags::ALLOW_SEALING).unwrap());
    rings.set_len(4096 + 2 * 262_144).unwrap();
    fcntl_add_seals(&rings, SealFlags::SHRINK).unwrap();
    rings
        .write_all_at(&bytes(&format!("2d000000 00000000 {PREAMBLE} {HELLO}")), FROM_DIALLER)
        .unwrap();
    let socket = socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    let name = engine.address().unwrap().replace("sm://", "caloris/");
    connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
    let (mut space, files) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [rings.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(
        &socket,
        &[IoSlice::new(&bytes("01 0000 0000000000000000"))],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
    drive_until_asleep(&engine);
    assert_eq!(read(&rings, FROM_LISTENER, 20), bytes(&format!("0c000000 00000000 {PREAMBLE}")));
    assert_eq!(read(&rings, 128, 8), bytes("0100000000000000"), "the listener sleeps");

    let [(of_page, page), (of_arena, arena)] = [(); 2].map(|()| receive(&socket));
    assert_eq!([&of_page[..6], &of_arena[..6]], ["020000", "030100"]);
    let slot = read(&page.unwrap(), 0, 64);
    let (address, zero) = (hex(&address.to_le_bytes()), "0000000000000000");
    let expected = format!(
        "8813000000000000 {address} 8813000000000000 0000000000002000 {zero} {zero} {zero}"
    );
    assert!(slot[..8] != [0; 8] && slot[8..] == bytes(&expected), "{}", hex(&slot));
    assert_eq!(read(&arena.unwrap(), 0, 5000), [9; 5000]);

    rings.write_all_at(&bytes("0100000000000000"), 512 + 128).unwrap();
    rings.write_all_at(&bytes(&format!("2c000000 01000000 {PING}")), FROM_DIALLER + 64).unwrap();
    send(&socket, &[0; 11], SendFlags::empty()).unwrap();
    drive_until_asleep(&engine);
    assert_eq!(read(&rings, FROM_LISTENER + 192, 28), bytes(&format!("14000000 03000000 {PONG}")));
    assert_eq!(receive(&socket).0, "00".repeat(11), "a doorbell");
}
