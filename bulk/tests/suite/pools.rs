//! Pools of buffers.

use caloris_bulk::{Buffer, BufferPool, ErrorKind, GetBuffer};
use futures::FutureExt;

use crate::backends::Backend;
use crate::world::World;

fn pool(classes: &[(usize, usize)]) -> BufferPool {
    World::new(Backend::real("sm").unwrap()).owner.bulk.buffer_pool(classes).unwrap()
}

fn poll(get: &mut GetBuffer) -> Option<Buffer> {
    get.now_or_never().map(Result::unwrap)
}

fn free(pool: &BufferPool) -> Vec<usize> {
    pool.statistics().iter().map(|class| class.free).collect()
}

#[test]
fn waiters_are_served_in_order_and_nobody_jumps_the_line() {
    let pool = pool(&[(1, 100)]);
    let held = pool.try_get(100).unwrap();
    let [mut first, mut leaves, mut last] = [1, 2, 3].map(|len| pool.get(len));
    assert!([&mut first, &mut leaves, &mut last].into_iter().all(|get| poll(get).is_none()));
    drop(held);
    assert!(pool.try_get(1).unwrap().is_none() && poll(&mut last).is_none());
    assert_eq!(poll(&mut first).unwrap().len(), 1);
    // It has been granted the buffer, and passes it on.
    drop(leaves);
    assert_eq!(poll(&mut last).unwrap().len(), 3);
    assert_eq!(free(&pool), [1]);
}

#[test]
fn a_pool_set_gives_the_smallest_size_that_fits() {
    let pool = pool(&[(1, 1 << 16), (1, 4096)]);
    let small = poll(&mut pool.get(4096));
    assert_eq!(free(&pool), [0, 1]);
    assert!(
        poll(&mut pool.get(1)).is_none(),
        "waiting leaves the large buffers to those who need them"
    );
    let large = pool.try_get(1).unwrap();
    assert!(small.is_some() && large.is_some() && pool.try_get(1).unwrap().is_none());
    assert_eq!(pool.try_get(65_537).unwrap_err().kind(), ErrorKind::TooLarge);
}

#[test]
fn a_buffer_returns_after_a_panic_and_only_with_its_last_part() {
    let pool = pool(&[(1, 100)]);
    let mut front = pool.try_get(100).unwrap().unwrap();
    let back = front.split_off(50).freeze();
    assert!(std::thread::spawn(move || panic!("holding {front:?}")).join().is_err());
    assert_eq!(free(&pool), [0]);
    drop(back);
    assert_eq!(pool.try_get(100).unwrap().unwrap().len(), 100);
}
