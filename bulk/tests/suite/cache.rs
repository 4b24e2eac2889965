//! The registration cache, with real pinning.

use caloris_bulk::{Budgets, Buffer, Bulk, CacheStatistics, Memory};

use crate::backends::Backend;
use crate::world::Node;

on_every_backend!(a_thousand_exposures_register_once);

fn a_thousand_exposures_register_once(backend: Backend) {
    let Node { bulk, .. } = &Node::new(&backend, backend.settings(), Budgets::default());
    let before = bulk.cache_statistics().device_registrations;
    (0..1000).fold(bulk.buffer(256 << 10).unwrap(), |buffer, _| touch(bulk, buffer));
    let reads_remotely =
        backend.address.starts_with("ofi+") && backend.address != "ofi+strict_messages";
    assert_eq!(
        (counts(bulk), bulk.cache_statistics().device_registrations - before),
        ((999, 1, 0), reads_remotely.into())
    );
}

fn pinning(change: impl FnOnce(&mut Budgets)) -> Node {
    let (backend, mut budgets) = (Backend::real("sm").unwrap(), Budgets::default());
    let mut settings = backend.settings();
    settings.pin = true;
    change(&mut budgets);
    Node::new(&backend, settings, budgets)
}

fn touch<M: Memory>(bulk: &Bulk, memory: M) -> M {
    bulk.expose(memory).unwrap().take_back()
}

fn counts(bulk: &Bulk) -> (u64, u64, u64) {
    let CacheStatistics { hits, misses, evictions, .. } = bulk.cache_statistics();
    (hits, misses, evictions)
}

fn page() -> usize {
    caloris_fabric::__private::page_size()
}

/// Whether the kernel has the page at `address` locked.
fn is_locked(address: *const u8) -> bool {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(
            (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
                .contains(&address.addr()),
        )
    };
    let mut entry = maps.lines().skip_while(|line| holds(line) != Some(true));
    entry.find(|line| line.starts_with("VmFlags")).unwrap().split(' ').any(|flag| flag == "lo")
}

#[test]
fn a_buffer_is_pinned_once_and_any_part_of_it_is_a_hit() {
    let Node { bulk, .. } = &pinning(|_| {});
    let mut buffer = touch(bulk, bulk.buffer(3 * page()).unwrap());
    assert!(is_locked(buffer.as_ptr()));
    let shared = touch(bulk, buffer.split_off(100)).freeze();
    touch(bulk, (touch(bulk, shared.slice(5..9)), shared).1);
    assert_eq!((counts(bulk), bulk.cache_statistics().pinned_bytes), ((3, 1, 0), 3 * page()));
    bulk.evict_idle();
    assert!(!is_locked(buffer.as_ptr()));
}

#[test]
fn nothing_is_pinned_by_default() {
    let backend = Backend::real("sm").unwrap();
    let Node { bulk, .. } = &Node::new(&backend, backend.settings(), Budgets::default());
    let exposed = bulk.expose(bulk.buffer(page()).unwrap()).unwrap();
    assert!(!is_locked(exposed.as_ptr()) && bulk.cache_statistics().pinned_bytes == 0);
}

#[test]
fn memory_that_shares_a_page_stays_locked_until_its_last_user_goes() {
    let [one, other] = [pinning(|_| {}), pinning(|_| {})];
    let memory = one.bulk.buffer(3 * page()).unwrap();
    let (front, back) = memory.split_at(page() + 100);
    let locks = || [0, 1, 2].map(|index| is_locked(&memory[index * page()]));
    let while_front_is_registered = || {
        assert_eq!(other.bulk.with_registered(back, locks).unwrap(), [true, true, true]);
        locks()
    };
    let locked = one.bulk.with_registered(front, while_front_is_registered).unwrap();
    assert_eq!(locked, [true, true, false]);
    assert_eq!(locks(), [false; 3]);
}

#[test]
fn the_least_recently_used_idle_entry_goes_first() {
    for budget in [
        |budgets: &mut Budgets| budgets.cache_entries = 3,
        |budgets: &mut Budgets| budgets.cache_bytes = 3 * page(),
    ] {
        let Node { bulk, .. } = &pinning(budget);
        let [in_use, old, recent] = [(); 3].map(|()| bulk.buffer(page()).unwrap());
        let in_use = bulk.expose(in_use).unwrap();
        let (recent, old) = (touch(bulk, recent), touch(bulk, old));
        let (recent, new) = (touch(bulk, recent), touch(bulk, bulk.buffer(page()).unwrap()));
        assert_eq!(
            [&*in_use, &old, &recent, &new].map(|buffer| is_locked(buffer.as_ptr())),
            [true, false, true, true]
        );
        assert_eq!(counts(bulk), (1, 4, 1));
    }
}

#[test]
fn with_the_cache_off_memory_is_pinned_only_while_it_is_exposed() {
    let Node { bulk, .. } = &pinning(|budgets| budgets.cache_entries = 0);
    let exposed = bulk.expose(touch(bulk, bulk.buffer(page()).unwrap())).unwrap();
    assert!(is_locked(exposed.as_ptr()));
    assert!(!is_locked(exposed.take_back().as_ptr()));
    assert_eq!(counts(bulk), (0, 2, 0));
}

#[test]
fn a_freed_library_buffer_comes_back_registered_and_zeroed() {
    let Node { bulk, .. } = &pinning(|_| {});
    for len in [50_000, 49_500, 50_100] {
        let mut buffer = touch(bulk, bulk.buffer(len).unwrap());
        assert!(buffer.len() == len && buffer.iter().all(|byte| *byte == 0));
        buffer.fill(0xaa);
    }
    assert_eq!(counts(bulk), (2, 1, 0));
}

#[test]
fn new_memory_at_an_old_address_is_never_a_hit() {
    let Node { bulk, .. } = &pinning(|budgets| budgets.recycled_bytes = 0);
    let mut first = touch(bulk, bulk.buffer(page()).unwrap());
    first.fill(1);
    let address = first.as_ptr();
    drop(first);
    assert_eq!((bulk.cache_statistics().entries, is_locked(address)), (0, false));
    let second = touch(bulk, bulk.buffer(page()).unwrap());
    assert_eq!((second.as_ptr(), second[0]), (address, 0));

    let adopted = touch(bulk, Buffer::from(vec![0; 100]));
    touch(bulk, Buffer::from(adopted.into_inner::<Vec<u8>>().unwrap()));
    assert_eq!(counts(bulk), (0, 4, 0));
}

#[test]
fn registering_in_steps_pins_a_little_at_a_time() {
    let Node { bulk, .. } = &pinning(|_| {});
    let segments = vec![bulk.buffer(512 << 10).unwrap(), bulk.buffer(100).unwrap()];
    let (first, last) = (segments[0].as_ptr(), segments[1].as_ptr());
    let mut registering = bulk.register(segments);
    assert!(!registering.is_done() && !is_locked(first));
    assert!(
        !registering.step().unwrap()
            && is_locked(first)
            && !is_locked(first.wrapping_add(400 << 10))
    );
    while !registering.step().unwrap() {}
    assert!(is_locked(first.wrapping_add(400 << 10)) && is_locked(last));
    let segments = registering.expose().unwrap().take_back();
    assert_eq!(counts(bulk), (0, 2, 0));
    assert!(bulk.register(segments).is_done());
}

#[test]
fn pool_buffers_stay_registered_even_with_the_cache_off() {
    let Node { bulk, .. } = &pinning(|budgets| budgets.cache_entries = 0);
    let pool = bulk.buffer_pool(&[(2, page())]).unwrap();
    assert_eq!(bulk.cache_statistics().pinned_bytes, 2 * page());
    (0..3).for_each(|_| drop(touch(bulk, pool.try_get(10).unwrap().unwrap())));
    assert_eq!(counts(bulk), (3, 0, 0));
    drop(pool);
    assert_eq!(bulk.cache_statistics().pinned_bytes, 0);
}

#[test]
fn the_ranges_of_a_buffer_that_the_cache_has_no_room_for_share_one_registration() {
    let Node { bulk, .. } = &pinning(|budgets| budgets.cache_bytes = 0);
    let rows = caloris_bulk::Ranges::stride(0..8000, 8192, 50);
    let column = caloris_bulk::Selected::new(bulk.buffer(50 * 8192).unwrap(), rows).unwrap();
    let exposed = bulk.expose(column).unwrap();
    assert_eq!(counts(bulk).1, 1);
    drop(exposed);
    assert_eq!(bulk.cache_statistics().pinned_bytes, 0);
}
