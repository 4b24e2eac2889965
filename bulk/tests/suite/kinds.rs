//! Every kind of memory can be exposed and transferred, without a copy.

use std::sync::Arc;

use caloris_bulk::Bytes;
use caloris_bulk::{Buffer, Extent, Memory, RemoteBulk, SharedBuffer};

use crate::backends::Backend;
use crate::world::{World, extent, noise};

on_every_backend!(
    each_kind_can_be_pulled_from_and_pushed_from,
    numbers_travel_without_a_copy,
    segments_need_not_match,
    empty_things_succeed,
    a_narrowed_descriptor_reaches_only_its_part,
    the_parts_of_a_split_buffer_fill_at_once,
    borrowed_slices_are_exposed_only_within_their_scope,
    a_small_pull_needs_no_owner,
);

fn each_kind_can_be_pulled_from_and_pushed_from(backend: Backend) {
    fn check<M: Memory>(world: &mut World, memory: M, bytes: &[u8]) {
        let exposed = world.owner.bulk.expose(memory).unwrap();
        assert!(
            world.pull(&exposed.remote(), vec![0u8; bytes.len()], Extent::default()).unwrap()
                == bytes
        );
        let target = world.owner.bulk.expose_mut(vec![0u8; bytes.len()]).unwrap();
        world.push(&target.remote(), exposed.take_back(), Extent::default()).unwrap();
        assert!(target.take_back().unwrap() == bytes);
    }
    let world = &mut World::new(backend);
    for bytes in [noise(100, 1), noise(100_000, 2)] {
        for mut buffer in [
            world.owner.bulk.buffer(bytes.len()).unwrap(),
            world.owner.bulk.huge_buffer(bytes.len()).unwrap(),
        ] {
            assert!(buffer.as_ptr().addr().is_multiple_of(4096), "O_DIRECT needs aligned memory");
            buffer.copy_from_slice(&bytes);
            check(world, buffer, &bytes);
        }
        check(world, bytes.clone(), &bytes);
        check(world, Buffer::from(bytes.clone().into_boxed_slice()), &bytes);
        check(world, Arc::<[u8]>::from(&bytes[..]), &bytes);
        check(world, Bytes::from(bytes.clone()), &bytes);
        check(world, SharedBuffer::from(bytes.clone()).slice(3..bytes.len()), &bytes[3..]);
    }
}

fn numbers_travel_without_a_copy(backend: Backend) {
    let mut world = World::new(backend);
    let numbers: Vec<f64> = (0..20_000).map(|n| f64::from(n).sqrt()).collect();
    let exposed = world.owner.bulk.expose(numbers.clone()).unwrap();
    let into = vec![0.0; numbers.len()];
    let address = into.as_ptr();
    let mut buffer =
        world.pull(&exposed.remote(), Buffer::adopt_numbers(into), Extent::default()).unwrap();
    assert_eq!(buffer.as_numbers(), Some(&numbers[..]));
    assert_eq!(buffer.as_numbers_mut().as_deref(), Some(&numbers[..]));
    let pulled = buffer.into_inner::<Vec<u8>>().unwrap_err().into_inner::<Vec<f64>>().unwrap();
    assert_eq!((pulled.as_ptr(), &pulled), (address, &*exposed));
}

fn segments_need_not_match(backend: Backend) {
    let mut world = World::new(backend);
    let bytes = noise(300_000, 1);
    let cut = |lens: &[usize], mut bytes: &[u8]| -> Vec<Vec<u8>> {
        lens.iter()
            .cycle()
            .map_while(|len| {
                Some(bytes)
                    .filter(|rest| !rest.is_empty())
                    .map(|rest| bytes.split_off(..rest.len().min(*len)).unwrap().to_vec())
            })
            .collect()
    };
    for (theirs, ours) in
        [(&[0, 7, 100_000][..], &[4096, 0][..]), (&[100], &[300_000]), (&[300_000], &[99, 1])]
    {
        let exposed = world.owner.bulk.expose_mut(cut(theirs, &bytes)).unwrap();
        let middle = extent(11, 200_001, Some(90_000));
        let pulled = world.pull(&exposed.remote(), cut(ours, &[0; 100_000]), middle).unwrap();
        assert!(pulled.concat() == [&[0; 11], &bytes[200_001..290_001], &[0; 9989]].concat());
        world.push(&exposed.remote(), pulled, extent(11, 5, Some(90_000))).unwrap();
        assert!(
            exposed.take_back().unwrap().concat()
                == [&bytes[..5], &bytes[200_001..290_001], &bytes[90_005..]].concat()
        );
    }
}

fn empty_things_succeed(backend: Backend) {
    let mut world = World::new(backend);
    let no_segments = world.owner.bulk.expose_mut(Vec::<Buffer>::new()).unwrap();
    let no_bytes = world.owner.bulk.expose(world.owner.bulk.buffer(0).unwrap()).unwrap();
    for remote in [no_segments.remote(), no_bytes.remote(), RemoteBulk::default()] {
        assert!(remote.is_empty());
        assert_eq!(world.pull(&remote, vec![1u8], Extent::default()).unwrap(), [1]);
        assert!(world.push(&remote, Vec::<u8>::new(), Extent::default()).unwrap().is_empty());
    }
}

fn a_narrowed_descriptor_reaches_only_its_part(backend: Backend) {
    let mut world = World::new(backend);
    for bytes in [noise(1000, 1), noise(100_000, 1)] {
        let exposed = world.owner.bulk.expose(bytes.clone()).unwrap();
        let part = exposed.remote().slice(100..).unwrap().slice(10..=19).unwrap();
        assert_eq!(world.pull(&part, vec![0u8; 10], Extent::default()).unwrap(), bytes[110..120]);
        assert!(part.slice(..11).is_none() && part.slice(11..).is_none());
        assert!(world.pull(&part, vec![0u8; 11], extent(0, 0, Some(11))).is_err());
    }
}

fn the_parts_of_a_split_buffer_fill_at_once(backend: Backend) {
    let mut world = World::new(backend);
    let exposed = world.owner.bulk.expose(noise(200_000, 1)).unwrap();
    let mut front = world.holder.bulk.buffer(200_000).unwrap();
    let back = front.split_off(70_001);
    let back = world.start_pull(&exposed.remote().slice(70_001..).unwrap(), back);
    let front = world.start_pull(&exposed.remote().slice(..70_001).unwrap(), front);
    let (front, mut back) = (world.finish(front).unwrap(), world.finish(back).unwrap());
    let mut whole = back.join(front).expect_err("that is the wrong order");
    whole.join(back).unwrap();
    assert!(*whole == **exposed);
    assert_eq!(world.holder.bulk.cache_statistics().misses, 1);
}

fn borrowed_slices_are_exposed_only_within_their_scope(backend: Backend) {
    let mut world = World::new(backend);
    let (owner, source, mut target) =
        (world.owner.bulk.clone(), noise(100_000, 1), vec![0u8; 100_000]);
    let pulled = owner
        .with_exposed(&source, |remote| {
            world.pull(&remote, vec![0u8; 100_000], Extent::default()).unwrap()
        })
        .unwrap();
    let escaped = owner
        .with_exposed_mut(&mut target, |remote| {
            world.push(&remote, pulled, Extent::default()).map(|_| remote)
        })
        .unwrap()
        .unwrap();
    assert!(world.push(&escaped, vec![0u8; 100_000], Extent::default()).is_err());
    assert!(target == source);

    let mut escaped = RemoteBulk::default();
    let scope = std::panic::AssertUnwindSafe(|| {
        owner.with_exposed_mut(&mut target, |remote| {
            escaped = remote;
            panic!("the scope fails");
        })
    });
    assert!(std::panic::catch_unwind(scope).is_err());
    assert!(world.push(&escaped, vec![0u8; 100_000], Extent::default()).is_err());
    assert!(target == source);
}

fn a_small_pull_needs_no_owner(backend: Backend) {
    let world = World::new(backend);
    let exposed = [4096, 4097].map(|len| world.owner.bulk.expose(noise(len, 1)).unwrap());
    let [small, large] = exposed.each_ref().map(|exposed| {
        let received =
            bincode::deserialize(&bincode::serialize(&exposed.remote()).unwrap()).unwrap();
        world.holder.bulk.pull(&received, vec![0u8; exposed.len()], Extent::default()).unwrap()
    });
    assert!(small.is_done() && !large.is_done());
    assert!(small.finish::<caloris_bulk::Error>(Ok(())).unwrap() == noise(4096, 1));
}

#[test]
fn a_mapped_file_is_registered_once_and_shared_by_many_exposures() {
    let path = std::env::temp_dir().join(format!("caloris-mapped-{}", std::process::id()));
    std::fs::write(&path, noise(200_000, 1)).unwrap();
    // SAFETY: the file is removed at once, so nothing changes it.
    let mapped = SharedBuffer::adopt(
        unsafe { memmap2::Mmap::map(&std::fs::File::open(&path).unwrap()) }.unwrap(),
    );
    std::fs::remove_file(path).unwrap();
    let mut world = World::new(Backend::real("sm").unwrap());
    let exposed = [0, 1, 99_999]
        .map(|start| world.owner.bulk.expose(mapped.slice(start..start + 100_000)).unwrap());
    for exposed in &exposed {
        assert!(
            world.pull(&exposed.remote(), vec![0u8; 100_000], Extent::default()).unwrap()
                == ***exposed
        );
    }
    assert_eq!(world.owner.bulk.cache_statistics().misses, 1);
}

#[test]
fn one_transfer_can_move_over_4_gib() {
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let available = memory.lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?.trim_end_matches("kB").trim().parse().ok()
    });
    if available < Some(8u64 << 20) {
        return crate::backends::skip("a transfer of over 4 GiB needs 8 GiB of free memory");
    }
    // An odd length, so that an offset that wrapped would show.
    let segment = SharedBuffer::from(noise((8 << 20) + 1, 1));
    let mut target = Some(
        World::new(Backend::real("sm").unwrap())
            .owner
            .bulk
            .huge_buffer(520 * segment.len())
            .unwrap(),
    );
    for (address, is_pull) in [("sm", true), ("tcp://127.0.0.1", false)] {
        let (mut world, source) =
            (World::new(Backend::real(address).unwrap()), vec![segment.clone(); 520]);
        let mut filled = if is_pull {
            let exposed = world.owner.bulk.expose(source).unwrap();
            world.pull(&exposed.remote(), target.take().unwrap(), Extent::default()).unwrap()
        } else {
            let exposed = world.owner.bulk.expose_mut(target.take().unwrap()).unwrap();
            world.push(&exposed.remote(), source, Extent::default()).unwrap();
            exposed.take_back().unwrap()
        };
        assert!(
            filled.len() > 1 << 32 && filled.chunks(segment.len()).all(|chunk| *chunk == *segment)
        );
        filled.fill(0);
        target = Some(filled);
    }
}
