//! How many reads and trips a transfer takes on libfabric, as the strict provider counts them.

use std::time::Duration;

use caloris_bulk::{ErrorKind, Extent};
use caloris_testing::strict;

use crate::backends::Backend;
use crate::world::{World, noise};

const LEN: usize = 200_000;

/// Both sides have read from each other, and so know each other's tables and clocks.
fn acquainted() -> Option<World> {
    let mut world = World::new(Backend::strict("cxi")?);
    for _ in 0..3 {
        push(&mut world);
        pull(&mut world, Duration::ZERO);
    }
    Some(world)
}

/// The reads that `work` posts, and the round trips that follow each other in it.
fn cost(world: &mut World, work: impl FnOnce(&mut World)) -> (i32, i32) {
    let counts = |world: &World| [c"reads", c"hops"].map(|it| strict::count(&world.backend, it));
    let before = counts(world);
    work(world);
    (counts(world)[0] - before[0], (counts(world)[1] - before[1] + 1) / 2)
}

fn pull(world: &mut World, age: Duration) {
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&noise(LEN, 1))).unwrap();
    let (remote, into) = (exposed.remote(), world.holder.bulk.buffer(LEN).unwrap());
    std::thread::sleep(age);
    assert!(*world.pull(&remote, into, Extent::default()).unwrap() == **exposed);
}

fn push(world: &mut World) {
    let exposed = world.owner.bulk.expose_mut(world.owner.bulk.buffer(LEN).unwrap()).unwrap();
    let from = world.holder.library_buffer(&noise(LEN, 2));
    let from = world.push(&exposed.remote(), from, Extent::default()).unwrap();
    assert!(*exposed.take_back().unwrap() == *from);
}

#[test]
fn a_pull_is_a_read_and_a_check_and_a_push_is_three_round_trips() {
    let Some(mut world) = acquainted() else { return };
    assert_eq!(cost(&mut world, |world| pull(world, Duration::ZERO)), (2, 2));
    assert_eq!(cost(&mut world, push), (2, 3));
}

/// The provider aborts the test if it gets a key that is closed.
#[test]
fn an_old_descriptor_gets_a_first_look_so_that_no_stale_key_reaches_the_provider() {
    let Some(mut world) = acquainted() else { return };
    let stale = world.owner.bulk.expose(noise(5 << 20, 3)).unwrap().remote();
    assert_eq!(cost(&mut world, |world| pull(world, Duration::from_millis(5100))).0, 3);
    let looked = cost(&mut world, |world| {
        let error = world.pull(&stale, vec![0u8; 5 << 20], Extent::default()).unwrap_err();
        assert_eq!(error.error().kind(), ErrorKind::Revoked);
    });
    assert_eq!(looked.0, 1);
}

#[test]
fn a_long_transfer_keeps_several_reads_in_flight() {
    let Some(mut world) = acquainted() else { return };
    let exposed = world.owner.bulk.expose(world.owner.library_buffer(&noise(16 << 20, 1))).unwrap();
    let (remote, into) = (exposed.remote(), world.holder.bulk.buffer(16 << 20).unwrap());
    let (reads, trips) = cost(&mut world, |world| {
        assert!(*world.pull(&remote, into, Extent::default()).unwrap() == **exposed);
    });
    assert!(reads >= 16 && trips <= reads / 2, "{reads} reads took {trips} round trips");
}

#[test]
fn an_adapter_that_is_out_of_entries_gets_retired_ones_back() {
    let Some(mut world) = acquainted() else { return };
    drop(world.owner.bulk.expose(noise(5 << 20, 1)).unwrap());
    strict::fail(&world.backend, c"entries", 0, 1);
    let exposed = world.owner.bulk.expose(noise(5 << 20, 2)).unwrap();
    assert_eq!(strict::fail(&world.backend, c"", 0, 0), 1);
    let before = world.holder.endpoint.traffic().read_bytes;
    assert!(
        world.pull(&exposed.remote(), vec![0u8; 5 << 20], Extent::default()).unwrap() == *exposed
    );
    assert_eq!(world.holder.endpoint.traffic().read_bytes - before, 5 << 20);
}
