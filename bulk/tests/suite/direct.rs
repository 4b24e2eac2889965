//! Pulls on `sm` that a thread copies by itself, through a `Reader`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex};
use std::thread;

use caloris_bulk::{
    Budgets, Buffer, Error, ErrorKind, Extent, Memory, MemoryMut, RemoteBulk, Transfer,
};
use caloris_fabric::__private::Reader;
use caloris_fabric::Time;

use crate::backends::Backend;
use crate::world::{Node, World, extent, noise};

const STEP: usize = 512 << 10;

fn sm() -> World {
    World::new(Backend::real("sm").unwrap())
}

fn reader(world: &mut World) -> Option<Reader> {
    world.holder.endpoint.reader(world.owner.endpoint.domain().id(), Time::now())
}

/// Opens the link, over which the owner shares its table and its first arena.
fn connect(world: &mut World) -> Option<Reader> {
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&[1; 5000])).unwrap();
    world.pull(&exposed.remote(), vec![0u8; 5000], Extent::default()).unwrap();
    reader(world)
}

fn prepare(world: &World, remote: &RemoteBulk) -> Transfer<Vec<u8>> {
    world.holder.bulk.pull(remote, vec![2u8; remote.len() as usize], Extent::default()).unwrap()
}

fn read_all<M: Memory>(pull: &mut Transfer<M>, reader: &Reader) -> Result<(), Error> {
    while pull.read_step(reader)? {}
    Ok(())
}

#[track_caller]
fn pull_directly<M: MemoryMut>(mut pull: Transfer<M>, reader: &Reader) -> M {
    let result = read_all(&mut pull, reader);
    assert!(pull.is_done(), "{result:?}");
    pull.finish(result).unwrap()
}

#[test]
fn a_pull_is_copied_in_bounded_steps_and_counted_with_neither_side_polled() {
    let mut world = sm();
    assert!(reader(&mut world).is_none());
    let (reader, owner) = (connect(&mut world).unwrap(), world.owner.endpoint.domain().id());
    let source = noise(2 * STEP + 7, 1);
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&source)).unwrap();
    let before = world.holder.endpoint.traffic().read_bytes;

    let mut pull = prepare(&world, &exposed.remote());
    for left in [2 * STEP + 7, STEP + 7, 7] {
        assert_eq!((pull.source(), pull.owner()), (Some((owner, left as u64)), Some(owner)));
        assert!(!pull.is_done() && pull.read_step(&reader).unwrap());
    }
    assert!(pull.is_done() && !pull.read_step(&reader).unwrap());
    assert_eq!((pull.source(), pull.owner()), (None, None));
    assert_eq!(pull.start(&mut world.holder.endpoint, Time::now()).unwrap(), None);
    assert!(pull.finish::<Error>(Ok(())).unwrap() == source);
    assert_eq!(world.holder.endpoint.traffic().read_bytes - before, source.len() as u64);
}

#[test]
fn segments_on_both_sides_and_offsets_are_followed() {
    let mut world = sm();
    // So much is not gathered into a copy.
    let source = noise(3000 * 1500, 1);
    let mut whole = world.owner.library_buffer(&source);
    let mut parts: Vec<Buffer> = (0..3000).rev().map(|part| whole.split_off(part * 1500)).collect();
    parts.reverse();
    let exposed = world.owner.bulk.expose(parts).unwrap();
    let reader = connect(&mut world).unwrap();
    // The first lies more hops along the chain than one step takes.
    for start in [4_200_003, 11, 2_100_000] {
        let (into, part) = (vec![vec![0u8; 999]; 7], extent(5, start as u64, Some(6000)));
        let pull = world.holder.bulk.pull(&exposed.remote(), into, part).unwrap();
        assert!(pull_directly(pull, &reader).concat()[5..6005] == source[start..start + 6000]);
    }
}

#[test]
fn the_usual_way_carries_on_where_a_reader_cannot() {
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    // The second part lies in an arena that the holder has not heard of.
    let mut far = world.owner.bulk.buffer(40 << 20).unwrap();
    far.truncate(9000);
    far.fill(5);
    let exposed =
        world.owner.bulk.expose(vec![world.owner.library_buffer(&[3; 7000]), far]).unwrap();
    let mut pull = prepare(&world, &exposed.remote());
    read_all(&mut pull, &reader).unwrap();
    assert_eq!(pull.source().unwrap().1, 9000);
    let running = world.start(pull);
    assert!(world.finish(running).unwrap() == [&[3; 7000][..], &[5; 9000]].concat());
}

#[test]
fn a_pull_that_is_given_up_zeroes_what_both_ways_had_copied() {
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&[1; STEP + 9])).unwrap();
    let into = vec![2u8; STEP + 15];
    let mut pull = world.holder.bulk.pull(&exposed.remote(), into, extent(3, 0, None)).unwrap();
    assert!(pull.read_step(&reader).unwrap());
    assert_eq!(world.holder.endpoint.domain().exposed_spans(), 0);
    let mut running = world.start(pull);
    assert!(!running.transfer.read_step(&reader).unwrap(), "the endpoint has the memory now");
    world.until(|world| world.has_ended(&running));
    let error = running.transfer.finish(Err(Error::new(ErrorKind::Cancelled, "given up")));
    assert!(world.recover(error.unwrap_err()) == [&[2; 3][..], &[0; STEP + 9], &[2; 3]].concat());
}

#[test]
fn a_reader_leaves_pushes_other_owners_and_secret_memory_alone() {
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    let exposed = world.owner.bulk.expose_mut(vec![1u8; 5000]).unwrap();
    let mut push =
        world.holder.bulk.push(&exposed.remote(), vec![2u8; 5000], Extent::default()).unwrap();
    assert_eq!((push.source(), push.owner()), (None, Some(world.owner.endpoint.domain().id())));
    assert!(!push.read_step(&reader).unwrap());

    let mut wire = bincode::serialize(&exposed.remote()).unwrap();
    wire[0] ^= 1;
    assert!(!prepare(&world, &bincode::deserialize(&wire).unwrap()).read_step(&reader).unwrap());

    let mut settings = world.backend.settings();
    settings.secrecy = true;
    world.owner = Node::new(&world.backend, settings, Budgets::default());
    let reader = connect(&mut world).unwrap();
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&[1; 5000])).unwrap();
    assert!(!prepare(&world, &exposed.remote()).read_step(&reader).unwrap());

    assert!(connect(&mut World::new(Backend::real("tcp://127.0.0.1").unwrap())).is_none());
}

#[test]
fn a_pull_that_is_revoked_half_way_or_overreaches_fails_with_zeros() {
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&noise(2 * STEP, 1))).unwrap();
    let mut wire = bincode::serialize(&exposed.remote()).unwrap();
    wire[20] = 1;
    let error = prepare(&world, &bincode::deserialize(&wire).unwrap()).read_step(&reader);
    assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfRange);

    let mut pull = prepare(&world, &exposed.remote());
    assert!(pull.read_step(&reader).unwrap());
    drop(exposed);
    let result = read_all(&mut pull, &reader);
    let error = pull.finish(result).unwrap_err();
    assert_eq!(error.error().kind(), ErrorKind::Revoked);
    assert!(error.into_memory().unwrap() == [[0; STEP], [2; STEP]].concat());
}

#[test]
fn a_truncated_destination_is_an_error() {
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&[1; 100_000])).unwrap();
    let (file, mapped) = crate::truncation::mapped_file();
    let mut pull = world.holder.bulk.pull(&exposed.remote(), mapped, Extent::default()).unwrap();
    file.set_len(5000).unwrap();
    assert!(pull.read_step(&reader).unwrap_err().to_string().contains("truncated"));
}

#[test]
fn a_reader_copies_nothing_once_its_link_has_ended() {
    let mut world = sm();
    let old = connect(&mut world).unwrap();
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&[1; 5000])).unwrap();
    let link = world.holder.endpoint.link_at(world.owner.endpoint.address().unwrap()).unwrap();
    world.holder.endpoint.close(link, Error::new(ErrorKind::Cancelled, "closed"));
    assert!(reader(&mut world).is_none());
    world.step();
    assert!(!prepare(&world, &exposed.remote()).read_step(&old).unwrap());
}

#[test]
fn threads_read_at_once_while_the_mapping_grows() {
    const PARTS: usize = 24;
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    let source = noise(PARTS * STEP, 1);
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&source)).unwrap();
    let (bulk, remote, start) = (&world.holder.bulk, exposed.remote(), Barrier::new(4));
    let read_every_part = || {
        start.wait();
        for (part, expected) in source.chunks(STEP).enumerate() {
            let part = extent(0, (part * STEP) as u64, Some(STEP as u64));
            let pull = bulk.pull(&remote, vec![0u8; STEP], part).unwrap();
            assert!(pull_directly(pull, &reader) == expected);
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(read_every_part))));
}

#[test]
fn reads_that_race_with_revocation_get_the_old_bytes_or_fail_with_zeros() {
    const LEN: usize = STEP + 100_000;
    let mut world = sm();
    let reader = connect(&mut world).unwrap();
    let (owner, holder) = (&world.owner.bulk, &world.holder.bulk);
    let mut buffer = world.owner.library_buffer(&[1; LEN]);
    let (offer, is_over) = (Mutex::new(None::<(RemoteBulk, u8)>), AtomicBool::new(false));
    let read_until_both_have_happened = || {
        let (mut whole, mut revoked) = (0, 0);
        while whole < 20 || revoked < 20 {
            let Some((remote, byte)) = offer.lock().unwrap().clone() else { continue };
            let mut pull = holder.pull(&remote, vec![2u8; LEN], Extent::default()).unwrap();
            let result = read_all(&mut pull, &reader);
            match pull.finish(result) {
                Ok(pulled) => {
                    assert!(pulled == [byte; LEN]);
                    whole += 1;
                }
                Err(error) => {
                    assert_eq!(error.error().kind(), ErrorKind::Revoked);
                    assert!(error.into_memory().unwrap().iter().all(|byte| matches!(byte, 0 | 2)));
                    revoked += 1;
                }
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for byte in (3..=u8::MAX).cycle().take_while(|_| !is_over.load(Relaxed)) {
                buffer.fill(byte);
                let exposed =
                    owner.expose(std::mem::replace(&mut buffer, Vec::new().into())).unwrap();
                *offer.lock().unwrap() = Some((exposed.remote(), byte));
                thread::sleep(std::time::Duration::from_micros(fastrand::u64(..400)));
                buffer = exposed.take_back();
                buffer.fill(1);
                thread::yield_now();
            }
        });
        let readers = [(); 2].map(|()| scope.spawn(read_until_both_have_happened));
        let outcomes = readers.map(|reader| reader.join());
        is_over.store(true, Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}
