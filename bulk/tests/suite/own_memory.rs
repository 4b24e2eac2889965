//! Memory that is the application's: borrowed, in pieces, or behind a raw pointer.

use std::io::{IoSlice, IoSliceMut, Read};
use std::ops::Range;
use std::ptr::NonNull;

use caloris_bulk::{Buffer, Bulk, ErrorKind, Extent, Ranges, RawMemory, RemoteBulk, Selected};
use caloris_fabric::{Event, Events};

use crate::backends::Backend;
use crate::world::{World, extent, noise};

on_every_backend!(
    borrowed_slices_of_any_length_and_number_move_both_ways,
    many_long_transfers_of_unregistered_memory_share_the_staging_buffers,
    ranges_on_either_side_move_only_their_bytes,
    raw_memory_is_in_many_transfers_at_once_while_its_owner_uses_it,
    damage_is_named_and_a_later_push_mends_it,
    a_push_reaches_a_scattered_file_whose_exposure_is_only_dropped,
    writing_a_borrowed_slice_again_and_again_registers_little,
);

/// The simulated network moves few bytes at a time.
fn scaled(backend: &Backend, len: usize) -> usize {
    if backend.network.is_some() { len / 100 } else { len }
}

fn pull_all(world: &mut World, remote: &RemoteBulk) -> Vec<u8> {
    world.pull(remote, vec![0u8; remote.len() as usize], Extent::default()).unwrap()
}

fn borrowed_slices_of_any_length_and_number_move_both_ways(backend: Backend) {
    let mut world = World::new(backend);
    let bulk = world.owner.bulk.clone();
    for (len, piece) in
        [(4096, 7), (300_000, 300_000), (300_000, 256), (5_000_000, 3_000_001), (5_000_000, 1000)]
    {
        let len = scaled(&world.backend, len);
        let (mut memory, new) = (noise(len, 1), noise(len, 2));
        let slices: Vec<_> = memory.chunks(piece).map(IoSlice::new).collect();
        assert!(
            bulk.with_exposed_slices(&slices, |it| pull_all(&mut world, &it)).unwrap() == memory
        );
        let mut slices: Vec<_> = memory.chunks_mut(piece).map(IoSliceMut::new).collect();
        let push = |remote| world.push(&remote, new[5..].to_vec(), extent(0, 5, None)).unwrap();
        bulk.with_exposed_slices_mut(&mut slices, push).unwrap();
        assert!(memory[..5] == noise(len, 1)[..5] && memory[5..] == new[5..], "{len} in {piece}s");
    }
}

fn many_long_transfers_of_unregistered_memory_share_the_staging_buffers(backend: Backend) {
    let len = scaled(&backend, 4_300_000);
    let mut world = World::new(backend);
    let (bulk, source) = (world.owner.bulk.clone(), noise(len, 1));
    let pull_many = |remote| {
        let pulls = [(); 10].map(|()| world.start_pull(&remote, vec![0u8; len]));
        pulls.into_iter().all(|pull| world.finish(pull).unwrap() == source)
    };
    assert!(bulk.with_exposed(&source, pull_many).unwrap());
}

fn gathered(bytes: &[u8], ranges: &[Range<u64>]) -> Vec<u8> {
    ranges.iter().flat_map(|it| &bytes[it.start as usize..it.end as usize]).copied().collect()
}

fn ranges_on_either_side_move_only_their_bytes(backend: Backend) {
    let mut world = World::new(backend);
    let (theirs, ours) = (noise(200_000, 1), noise(200_000, 2));
    let there = [150_000..199_999, 3..4, 10..50_010];
    let here: Vec<_> = (0..1000).map(|row| row * 200 + 9..row * 200 + 109).collect();
    let column = |memory| Selected::new(memory, Ranges::stride(9..109, 200, 1000)).unwrap();
    let (bulk, ranges) = (world.holder.bulk.clone(), Ranges::from_iter(there.clone()));
    let changed = |new: &[u8], old: &[u8], within: &[Range<u64>]| {
        (0..new.len())
            .any(|at| new[at] != old[at] && !within.iter().any(|it| it.contains(&(at as u64))))
    };

    let exposed = world.owner.bulk.expose_mut(theirs.clone()).unwrap();
    let (remote, all) = (exposed.remote(), Extent::default());
    let pull =
        world.start(bulk.pull_ranges(&remote, ranges.clone(), column(ours.clone()), all).unwrap());
    let pulled = world.finish(pull).unwrap().into_memory();
    assert!(
        gathered(&pulled, &here) == gathered(&theirs, &there) && !changed(&pulled, &ours, &here)
    );
    let push = world.start(bulk.push_ranges(&remote, ranges, column(ours.clone()), all).unwrap());
    world.finish(push).unwrap();

    for bad in [Ranges::stride(0..2, 1 << 62, 5), Ranges::from_iter([0..1, 199_999..200_001])] {
        let error = bulk.pull_ranges(&remote, bad.clone(), vec![0u8; 99], all).unwrap_err();
        assert_eq!(error.error().kind(), ErrorKind::OutOfRange);
        assert!(Selected::new(ours.clone(), bad).is_err());
    }
    assert!(Selected::new(ours.clone(), Ranges::stride(0..2, 1, 2)).is_err());
    let pushed = exposed.take_back().unwrap();
    assert!(
        gathered(&pushed, &there) == gathered(&ours, &here) && !changed(&pushed, &theirs, &there)
    );
}

fn raw_memory_is_in_many_transfers_at_once_while_its_owner_uses_it(backend: Backend) {
    let part = scaled(&backend, 100_000);
    let mut world = World::new(backend);
    let mut owner = vec![0u8; 4 * part];
    let start = NonNull::from(&mut owner[..]);
    // SAFETY: `raw` keeps the vector, and each part is used in one way at a time.
    let raw = unsafe { RawMemory::new(start, owner) };
    let nth = |index: usize| raw.slice(index * part..(index + 1) * part);
    // SAFETY: as above.
    let bytes = |index| unsafe { nth(index).as_ptr().as_mut() };
    let exposures = [(); 2].map(|()| world.owner.bulk.expose_mut(raw.clone()).unwrap());
    let registered = |bulk: &Bulk| {
        (bulk.cache_statistics().misses, bulk.cache_statistics().device_registrations)
    };
    let once = registered(&world.owner.bulk);
    drop(world.owner.bulk.expose(nth(3)).unwrap());
    assert_eq!(registered(&world.owner.bulk), once);
    for round in 0..3 {
        bytes(0).copy_from_slice(&noise(part, round));
        let at = |index: usize| extent(0, (index * part) as u64, Some(part as u64));
        let bulk = world.holder.bulk.clone();
        let pull = world.start(bulk.pull(&exposures[0].remote(), vec![0u8; part], at(0)).unwrap());
        let pushes = [1, 2].map(|index| {
            let (remote, from) = (exposures[index - 1].remote(), noise(part, round + index as u64));
            world.start(bulk.push(&remote, from, at(index)).unwrap())
        });
        bytes(3).fill(round as u8);
        assert!(world.finish(pull).unwrap() == bytes(0));
        for (push, index) in pushes.into_iter().zip(1..) {
            assert!(world.finish(push).unwrap() == bytes(index));
        }
    }
}

fn a_push_reaches_a_scattered_file_whose_exposure_is_only_dropped(backend: Backend) {
    let (mut world, mut file) = (World::new(backend), tempfile::tempfile().unwrap());
    file.set_len(20_000).unwrap();
    // SAFETY: nobody else has the file.
    let mapped = Buffer::adopt(unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap());
    let halves = Selected::new(mapped, Ranges::stride(0..500, 1000, 20)).unwrap();
    let exposed = world.owner.bulk.expose_mut(halves).unwrap();
    world.push(&exposed.remote(), vec![7u8; 10_000], Extent::default()).unwrap();
    drop(exposed);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == [[7; 500], [0; 500]].concat().repeat(20));
}

fn damage_is_named_and_a_later_push_mends_it(backend: Backend) {
    let len = scaled(&backend, 12_000_000);
    let mut world = World::new(backend);
    let moved = |world: &World| {
        let traffic = world.owner.endpoint.traffic();
        traffic.read_bytes + traffic.received_bytes
    };
    for mended in [len / 2, len] {
        let exposed = world.owner.bulk.expose_mut(vec![0u8; len + 20]).unwrap();
        let (remote, before) = (exposed.remote(), moved(&world));
        let from = world.holder.library_buffer(&noise(len, 1));
        let push = world.start(world.holder.bulk.push(&remote, from, extent(0, 10, None)).unwrap());
        world.until(|world| moved(world) > before);
        // Dropping it takes its memory away.
        let id = push.id.unwrap();
        drop(push);
        world.until(|world| world.results.contains_key(&id));
        if world.results[&id].is_ok() {
            // The back end had all of it under way.
            assert!(exposed.take_back().unwrap()[10..len + 10] == noise(len, 1));
            continue;
        }
        (0..300).for_each(|_| world.step());
        world.push(&remote, noise(mended, 2), extent(0, 10, None)).unwrap();
        let (memory, damaged) = match exposed.take_back() {
            Ok(memory) => (memory, Vec::new()),
            Err(error) => {
                let damaged = error.error().damaged_ranges().to_vec();
                (world.recover(error), damaged)
            }
        };
        let rest = 10 + mended as u64..10 + len as u64;
        assert_eq!(damaged, Vec::from_iter(Some(rest).filter(|it| !it.is_empty())));
        assert!(memory[10..10 + mended] == noise(mended, 2));
    }
}

fn writing_a_borrowed_slice_again_and_again_registers_little(backend: Backend) {
    let rounds = if std::env::var_os("CALORIS_FULL_COUNTS").is_some() { 1000 } else { 30 };
    let len = scaled(&backend, 1 << 20);
    let mut world = World::new(backend);
    let (bulk, mut memory) = (world.owner.bulk.clone(), noise(len, 1));
    let mut into = Some(world.holder.bulk.buffer(len).unwrap());
    let mut write = |memory: &mut [u8]| {
        for round in 0..rounds {
            memory[round] ^= 0xff;
            let pull =
                |remote| world.pull(&remote, into.take().unwrap(), Extent::default()).unwrap();
            let pulled = bulk.with_exposed(memory, pull).unwrap();
            assert!(**into.insert(pulled) == *memory);
        }
    };
    write(&mut memory);
    bulk.with_registered_mut(&mut memory, write).unwrap();
    let registrations = bulk.cache_statistics().device_registrations;
    assert!(registrations <= 10, "{registrations}");
}

#[test]
fn a_pull_of_borrowed_memory_needs_no_driving_owner_where_it_can_be_read() {
    let backends = [Backend::real("sm"), Backend::strict("cxi"), Backend::simulated(true)];
    for backend in backends.into_iter().flatten() {
        let mut world = World::new(backend);
        let bulk = world.owner.bulk.clone();
        for (len, is_driving) in [(100_000, true), (100_000, false), (5_000_000, false)] {
            let source = noise(len, 1);
            let pull = |remote| {
                let pull = world.start_pull(&remote, vec![0u8; len]);
                let (mut events, started) = (Events::new(), std::time::Instant::now());
                while !is_driving && !world.has_ended(&pull) {
                    assert!(started.elapsed().as_secs() < 60, "it waits for the owner");
                    world.holder.endpoint.poll(world.backend.tick(), &mut events);
                    world.results.extend(events.iter().filter_map(|event| match event {
                        Event::Transferred(id, result) => Some((id, result.clone())),
                        _ => None,
                    }));
                }
                world.finish(pull).unwrap()
            };
            assert!(bulk.with_exposed(&source, pull).unwrap() == source);
        }
    }
}
