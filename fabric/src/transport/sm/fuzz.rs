//! Arbitrary contents in the memory that a peer shares: its rings, and its table of slots.

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::remote::PeerMemory;
use super::ring::{CAPACITY, Rings};
use crate::memory::{Intent, ShareKind};
use crate::sys::{Mapping, Protection, sealed_memfd};
use crate::transport::RemoteRead;
use crate::{Access, Domain, Key, PeerId, Place, Span};

const STEP: usize = 12;

/// Each step is an action, a position and a word. Nothing panics, hangs or writes out of bounds.
pub fn ring(data: &[u8]) {
    let (mut rings, ring_file) = Rings::create().unwrap();
    let table_file = sealed_memfd("table", 4096).unwrap();
    let [shared, table] = [&ring_file, &table_file]
        .map(|file| Mapping::shared(file.as_fd(), Protection::Writable).unwrap());
    let remote = PeerMemory::new(0);
    remote.map(ShareKind::TablePage, 0, 0, table_file.as_fd());
    remote.map(ShareKind::Arena, 0, 0, ring_file.as_fd());

    let (domain, mut memory) = (Domain::new(PeerId(0), 0, Default::default()), [[9; 300]; 3]);
    let span = Span::new(NonNull::from(&mut memory[1][..]), None, None);
    // SAFETY: the memory is left alone until the exposure is dropped.
    let landing = unsafe { domain.expose_borrowed(span, Access::Landing) }.unwrap();

    for &[action, a, b, c, ref word @ ..] in data.as_chunks::<STEP>().0 {
        let (at, word) = (u32::from_le_bytes([a, b, c, 0]) as usize, u64::from_le_bytes(*word));
        let incoming = 4096 + CAPACITY as usize;
        match action % 7 {
            0 => shared.word(incoming + at * 64 % CAPACITY as usize).store(word, Relaxed),
            1 => shared.word(at % 8 * 128).store(word, Relaxed),
            2 => table.word(at * 8 % table.len()).store(word, Relaxed),
            3 => {
                let into = &mut vec![0; at % 20_000];
                assert!(rings.read(into).map_or(0, |moved| moved.bytes) <= into.len());
            }
            4 => drop(rings.write(&[IoSlice::new(&vec![7; at % 100_000])])),
            5 => drop((
                rings.arm(at % 2 == 0),
                rings.aim(&mut rings.new_watch()),
                rings.was_woken(),
                rings.peer(),
            )),
            _ => {
                let key = Key { slot: crate::memory::SlotIndex(a.into()), generation: b.into() };
                let (source, left) = (Place { key, offset: word }, u64::from(c) + 1);
                let place = Place { key: landing.key(), offset: 0 };
                let into = &mut domain.lock(place, left, Intent::Pull).unwrap();
                let read = &mut RemoteRead::new(source, left, None);
                assert!(remote.read(read, into, false).unwrap_or(0) as u64 <= left);
            }
        }
    }
    drop(landing);
    assert!(memory[0] == [9; 300] && memory[2] == [9; 300]);
}

#[test]
fn a_peer_that_scribbles_on_shared_memory_causes_only_errors() {
    let steps: [(u32, u32, u64); 14] = [
        (0, 0, 40),
        (0, 1, 1 << 32 | u64::from(u32::MAX)),
        (3, 30, 0),
        (3, 300, 0),
        (4, 99_000, 0),
        (1, 0, 6400),
        (5, 0, 0),
        (2, 0, 1),
        (2, 1, 500),
        (2, 3, 10),
        (2, 5, 2),
        (2, 11, 490),
        (2, 12, 1 << 52),
        (6, 0x80_0100, 20),
    ];
    let sample = steps.map(|(action, at, word)| {
        [&(action | at << 8).to_le_bytes()[..], &word.to_le_bytes()].concat()
    });
    crate::fuzz::mutate::run("ring", ring, &[sample.concat()], 5000);
}
