//! The ring, the doorbell and the generation word, in every interleaving that the memory model
//! allows. The code is the real one, on a mapping made of loom's atomics.

#![allow(dead_code, reason = "the models use a part of what they include")]

#[path = "../../src/transport/sm/ring.rs"]
mod ring;
#[path = "../../src/memory/slot.rs"]
mod slot;
mod stand_ins;

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use caloris_fabric::Access;
use loom::thread::spawn;
use ring::Rings;
use slot::PublicSlot;
use stand_ins::{Error, error, sys};

fn pair() -> (Rings, Rings) {
    let (writer, file) = Rings::create().unwrap();
    (writer, Rings::join(file.as_fd()).unwrap())
}

/// Returns how much was written, and whether to ring the doorbell.
fn write(rings: &mut Rings, byte: u8, len: usize) -> (usize, bool) {
    let moved = rings.write(&[IoSlice::new(&vec![byte; len])]).unwrap();
    (moved.bytes, moved.wake_peer)
}

#[test]
fn a_reader_sees_whole_records_in_order() {
    loom::model(|| {
        let (mut writer, mut reader) = pair();
        spawn(move || [1, 2].map(|byte| write(&mut writer, byte, 8)));
        let mut bytes = [0; 16];
        let len = reader.read(&mut bytes).unwrap().bytes;
        assert_eq!(bytes[..len], [[1; 8], [2; 8]].concat()[..len]);
    });
}

#[test]
fn a_reader_never_sleeps_through_a_message() {
    loom::model(|| {
        let (mut writer, mut reader) = pair();
        let doorbell = spawn(move || write(&mut writer, 1, 8).1);
        let sleeps = reader.arm(false);
        assert!(doorbell.join().unwrap() || !sleeps);
    });
}

#[test]
fn a_writer_never_sleeps_through_room_and_never_overwrites_what_is_unread() {
    loom::model(|| {
        let (mut writer, mut reader) = pair();
        write(&mut writer, 1, 1 << 20);
        let doorbell = spawn(move || {
            let mut record = vec![0; (16 << 10) - 8];
            let moved = reader.read(&mut record).unwrap();
            assert_eq!((moved.bytes, &record[..8]), (record.len(), &[1; 8][..]));
            moved.wake_peer
        });
        let sleeps = write(&mut writer, 2, 8).0 == 0 && writer.arm(true);
        assert!(doorbell.join().unwrap() || !sleeps);
    });
}

#[test]
fn a_read_never_succeeds_with_bytes_from_before_or_after_the_exposure() {
    loom::model(|| {
        let (page, memory) = (Arc::new(sys::Mapping::new(64)), Arc::new(sys::AtomicU64::new(0)));
        let (owners_page, owners_memory) = (Arc::clone(&page), Arc::clone(&memory));
        spawn(move || {
            let public = PublicSlot::at(&owners_page, 0).unwrap();
            owners_memory.store(1, Relaxed);
            public.publish(7, Access::Read, 8);
            public.withdraw();
            owners_memory.store(2, Relaxed);
        });
        let read = PublicSlot::at(&page, 0).unwrap().while_live(7, || memory.load(Relaxed));
        assert!(matches!(read, None | Some(1)), "{read:?}");
    });
}
