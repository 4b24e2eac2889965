//! What holds when memory is taken back in the middle of a transfer, or a descriptor lies.

use caloris_bulk::{Budgets, Error, ErrorKind, Extent, RemoteBulk};

use crate::backends::Backend;
use crate::world::{Node, World, extent, noise};

on_every_backend!(
    no_push_lands_after_the_memory_is_taken_back,
    a_pull_gets_the_old_bytes_or_fails_with_zeros,
    a_pull_that_is_given_up_writes_nothing_later,
    a_push_that_is_given_up_never_delivers_later_bytes,
    a_stale_descriptor_reaches_nothing_and_fails_no_other_transfer,
    a_descriptor_dies_with_its_owner,
    a_forged_descriptor_gains_nothing,
    forgotten_and_dropped_transfers_do_no_harm,
    bad_ranges_name_their_side_and_return_the_memory,
);

/// Long enough to take several steps on every back end.
fn length(backend: &Backend) -> usize {
    const AT_ONCE: [&str; 3] = ["ofi+strict_offsets", "ofi+cxi", "ofi+verbs"];
    match backend.address.get(..3) {
        Some("sim") => 40_000,
        // These read that much at once.
        _ if AT_ONCE.iter().any(|name| backend.address.starts_with(name)) => 9 << 20,
        Some("ofi") => 700_000,
        _ => 6 << 20,
    }
}

/// Runs `interrupt` after more and more steps of a transfer, until it has caught one half-way and
/// one that had ended.
fn at_every_step(
    backend: Backend,
    mut interrupt: impl FnMut(&mut World, &dyn Fn(&mut World)) -> Stage,
) {
    let mut world = World::new(backend);
    let exposed = world.owner.bulk.expose(noise(10_000, 0)).unwrap();
    world.pull(&exposed.remote(), vec![0u8; 10_000], Extent::default()).unwrap();
    let (mut stages, mut steps) = (Vec::new(), 0);
    while !(stages.contains(&Stage::After) && stages.contains(&Stage::During)) {
        assert!(stages.len() < 400, "the transfer was not caught both half-way and finished");
        stages.push(interrupt(&mut world, &|world| (0..steps).for_each(|_| world.step())));
        steps = if stages.last() == Some(&Stage::After) { 0 } else { steps + 1 + steps / 4 };
    }
    drop(exposed);
    world.until(|world| {
        [&world.owner, &world.holder].iter().all(|node| node.endpoint.domain().exposed_spans() == 0)
    });
}

#[derive(PartialEq)]
enum Stage {
    Before,
    During,
    After,
}

fn given_up() -> Result<(), Error> {
    Err(Error::new(ErrorKind::Cancelled, "given up"))
}

fn no_push_lands_after_the_memory_is_taken_back(backend: Backend) {
    let (old, new) = (noise(length(&backend), 1), noise(length(&backend), 2));
    at_every_step(backend, |world, advance| {
        let exposed = world.owner.bulk.expose_mut(old.clone()).unwrap();
        let push = world.start_push(&exposed.remote(), world.holder.library_buffer(&new));
        advance(world);
        let (mut memory, stage) = match exposed.take_back() {
            Ok(memory) if memory == old => (memory, Stage::Before),
            Ok(memory) => (
                Some(memory).filter(|memory| *memory == new).expect("damage is reported"),
                Stage::After,
            ),
            Err(error) => {
                assert!(matches!(error.error().kind(), ErrorKind::Damaged | ErrorKind::Busy));
                (world.recover(error), Stage::During)
            }
        };
        memory.fill(0);
        let result = world.finish(push).map(drop).map_err(|error| error.error().kind());
        assert_eq!(result, if stage == Stage::After { Ok(()) } else { Err(ErrorKind::Revoked) });
        assert!(memory.iter().all(|byte| *byte == 0));
        stage
    });
}

fn a_pull_gets_the_old_bytes_or_fails_with_zeros(backend: Backend) {
    let old = noise(length(&backend), 1);
    at_every_step(backend, |world, advance| {
        let exposed = world.owner.bulk.expose(world.owner.library_buffer(&old)).unwrap();
        let pull = world.start_pull(&exposed.remote(), vec![2u8; old.len()]);
        advance(world);
        let mut changed = exposed.take_back();
        changed.fill(4);
        match world.finish(pull) {
            Ok(pulled) => {
                assert!(pulled == old);
                Stage::After
            }
            Err(error) => {
                assert_eq!(error.error().kind(), ErrorKind::Revoked);
                let left = world.recover(error);
                assert!(left.iter().all(|byte| matches!(byte, 0 | 2)));
                if left.contains(&0) { Stage::During } else { Stage::Before }
            }
        }
    });
}

fn a_pull_that_is_given_up_writes_nothing_later(backend: Backend) {
    let source = noise(length(&backend), 1);
    at_every_step(backend, |world, advance| {
        let exposed = world.owner.bulk.expose(source.clone()).unwrap();
        let pull = world.start_pull(&exposed.remote(), vec![2u8; source.len()]);
        advance(world);
        let has_ended = world.has_ended(&pull);
        world.holder.endpoint.cancel(pull.id.unwrap());
        let mut memory = world.recover(pull.transfer.finish(given_up()).unwrap_err());
        assert!(memory.iter().all(|byte| matches!(byte, 0 | 2)));
        let stage = if has_ended {
            Stage::After
        } else if memory.contains(&0) {
            Stage::During
        } else {
            Stage::Before
        };
        memory.fill(4);
        assert!(
            world.pull(&exposed.remote(), vec![0u8; source.len()], Extent::default()).unwrap()
                == source
        );
        assert!(memory.iter().all(|byte| *byte == 4));
        stage
    });
}

fn a_push_that_is_given_up_never_delivers_later_bytes(backend: Backend) {
    let source = noise(length(&backend), 1);
    at_every_step(backend, |world, advance| {
        let exposed = world.owner.bulk.expose_mut(vec![2u8; source.len()]).unwrap();
        let push = world.start_push(&exposed.remote(), world.holder.library_buffer(&source));
        advance(world);
        let (id, mut changed) = (
            push.id.unwrap(),
            push.transfer.finish(given_up()).unwrap_err().into_memory().unwrap(),
        );
        changed.fill(4);
        world.until(|world| world.results.contains_key(&id));
        let (memory, stage) = match exposed.take_back() {
            Ok(memory) if memory == source => (memory, Stage::After),
            Ok(memory) => (
                Some(memory)
                    .filter(|memory| memory.iter().all(|byte| *byte == 2))
                    .expect("damage is reported"),
                Stage::Before,
            ),
            Err(error) => (world.recover(error), Stage::During),
        };
        assert!(!memory.contains(&4));
        stage
    });
}

fn a_stale_descriptor_reaches_nothing_and_fails_no_other_transfer(backend: Backend) {
    let (len, mut world) = (length(&backend), World::new(backend));
    let exposed = world.owner.bulk.expose_mut(world.owner.library_buffer(&noise(len, 1))).unwrap();
    let stale = exposed.remote();
    // The same memory, in the same slot.
    let exposed = world.owner.bulk.expose_mut(exposed.take_back().unwrap()).unwrap();
    let before = world.start_pull(&exposed.remote(), vec![0u8; len]);
    let late = [world.start_pull(&stale, vec![0u8; len]), world.start_push(&stale, vec![9u8; len])];
    let after = world.start_pull(&exposed.remote(), vec![0u8; len]);
    assert!(
        late.into_iter()
            .all(|late| world.finish(late).unwrap_err().error().kind() == ErrorKind::Revoked)
    );
    assert!([before, after].into_iter().all(|pull| world.finish(pull).unwrap() == noise(len, 1)));
    assert!(*exposed.take_back().unwrap() == noise(len, 1));
}

fn a_descriptor_dies_with_its_owner(backend: Backend) {
    let mut world = World::new(backend.clone());
    let exposed = world.owner.bulk.expose(noise(10_000, 1)).unwrap();
    let address = world.owner.endpoint.address().unwrap().to_string();
    world.owner = Node::new(&backend, backend.settings(), Budgets::default());
    let mut wire = bincode::serialize(&exposed.remote()).unwrap();
    if backend.can_choose_address() {
        world.owner = Node::new(
            &Backend { address, ..backend.clone() },
            backend.settings(),
            Budgets::default(),
        );
    } else {
        // The successor cannot take the address, so the descriptor is made to name its own.
        wire.truncate(37);
        wire.extend(
            bincode::serialize(&(world.owner.endpoint.address().unwrap().to_string(), "", ""))
                .unwrap(),
        );
    }
    let _successor = world.owner.bulk.expose(noise(10_000, 2)).unwrap();
    let error = world
        .pull(&bincode::deserialize(&wire).unwrap(), vec![0u8; 10_000], Extent::default())
        .unwrap_err();
    assert!(error.to_string().contains("restarted"), "{error}");
}

fn a_forged_descriptor_gains_nothing(backend: Backend) {
    const OFFSET: usize = 20;
    const LEN: usize = 28;
    const WRITABLE: usize = 36;
    let mut world = World::new(backend);
    let mut exposed_part = world.owner.library_buffer(&noise(200_000, 1));
    let _secret = exposed_part.split_off(100_000);
    let exposed = world.owner.bulk.expose(exposed_part).unwrap();
    let forge = |at: usize, bytes: &[u8]| -> RemoteBulk {
        let mut wire = bincode::serialize(&exposed.remote()).unwrap();
        wire[at..at + bytes.len()].copy_from_slice(bytes);
        bincode::deserialize(&wire).unwrap()
    };
    for forged in
        [forge(OFFSET, &[1]), forge(OFFSET, &[0xff; 8]), forge(LEN, &100_001u64.to_le_bytes())]
    {
        let error = world.pull(&forged, vec![0u8; 200_000], Extent::default()).unwrap_err();
        assert_eq!(error.error().kind(), ErrorKind::OutOfRange);
        assert!(world.recover(error).iter().all(|byte| *byte == 0));
    }
    let error =
        world.push(&forge(WRITABLE, &[1]), vec![0u8; 100_000], Extent::default()).unwrap_err();
    assert_eq!(error.error().kind(), ErrorKind::Denied);
    assert!(*exposed.take_back() == noise(200_000, 1)[..100_000]);
}

fn forgotten_and_dropped_transfers_do_no_harm(backend: Backend) {
    let (len, mut world) = (length(&backend), World::new(backend));
    let exposed = world.owner.bulk.expose(noise(len, 1)).unwrap();
    let remote = exposed.remote();
    std::mem::forget(exposed);
    std::mem::forget(world.start_pull(&remote, vec![0u8; len]));
    for steps in 0..8 {
        let dropped = world.start_pull(&remote, world.holder.bulk.buffer(len).unwrap());
        (0..steps).for_each(|_| world.step());
        drop(dropped);
        let recycled = world.holder.bulk.buffer(len).unwrap();
        assert!(world.pull(&remote, vec![0u8; len], Extent::default()).unwrap() == noise(len, 1));
        assert!(recycled.iter().all(|byte| *byte == 0));
    }
}

fn bad_ranges_name_their_side_and_return_the_memory(backend: Backend) {
    let mut world = World::new(backend);
    let exposed = world.owner.bulk.expose(vec![1u8; 100]).unwrap();

    for (extent, fault) in [
        (
            extent(0, 0, None),
            "100 bytes at offset 0 reach past the end of the local memory, which has 50",
        ),
        (
            extent(0, 99, Some(2)),
            "2 bytes at offset 99 reach past the end of the remote memory, which has 100",
        ),
        (extent(0, 101, None), "remote memory"),
        (extent(u64::MAX, 0, Some(1)), "local memory"),
    ] {
        let error = world.pull(&exposed.remote(), vec![5u8; 50], extent).unwrap_err();
        assert!(error.to_string().contains(fault), "{error}");
        assert_eq!(error.into_memory().unwrap(), [5; 50]);
    }
    let error = world.push(&exposed.remote(), vec![5u8; 50], Extent::default()).unwrap_err();
    assert!(error.to_string().contains("read-only"));
}

#[test]
fn memory_that_a_device_holds_is_busy_until_it_lets_go() {
    let mut world = World::new(Backend::simulated(true).unwrap());
    let memory = vec![0u8; 1000];
    let address = memory.as_ptr();
    let exposed = world.owner.bulk.expose_mut(memory).unwrap();
    let warm_up = world.start_push(&exposed.remote(), vec![1u8; 1000]);
    world.finish(warm_up).unwrap();
    let mut exposed = Some(exposed);
    let busy = loop {
        let _push = world.start_push(&exposed.as_ref().unwrap().remote(), vec![1u8; 1000]);
        (0..3).for_each(|_| world.step());
        let memory = match exposed.take().unwrap().take_back() {
            Err(error) if error.error().kind() == ErrorKind::Busy => break error,
            other => other.unwrap_or_else(|error| world.recover(error)),
        };
        exposed = Some(world.owner.bulk.expose_mut(memory).unwrap());
    };
    let busy = busy.into_memory().expect_err("nothing has been polled");
    let (mut tasks, released) =
        (futures::executor::LocalPool::new(), futures::FutureExt::remote_handle(busy.released()));
    futures::task::LocalSpawnExt::spawn_local(&tasks.spawner(), released.0).unwrap();
    assert!(!tasks.try_run_one());
    world.until(|_| tasks.try_run_one());
    let memory = futures::executor::block_on(released.1);
    assert_eq!(memory.as_ptr(), address, "memory is never substituted");
}
