//! The limit on locked memory. It holds for a whole process, so this is the only test in its own.

use caloris_bulk::{Budgets, Bulk, ErrorKind};
use caloris_fabric::{Endpoint, Settings};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

#[test]
fn at_the_limit_idle_entries_go_first_and_then_the_error_names_it() {
    const UNIT: usize = 256 << 10;
    let mut held = capabilities(None).unwrap();
    held.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, held).unwrap();
    let limit = Some(3 * UNIT as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    let mut settings = Settings::default();
    settings.pin = true;
    let endpoint = Endpoint::new(&"sm".parse().unwrap(), settings).unwrap();
    let bulk = Bulk::new(&endpoint, Budgets::default());
    let expose = |units| bulk.expose(bulk.buffer(units * UNIT).unwrap());

    let (_in_use, _idle) =
        (expose(1).unwrap(), [expose(1), expose(1)].map(|exposed| exposed.unwrap().take_back()));
    let made_room_for = expose(2).unwrap();
    assert_eq!(
        (bulk.cache_statistics().evictions, bulk.cache_statistics().pinned_bytes),
        (2, 3 * UNIT)
    );

    let refused = expose(1).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::Exhausted);
    assert!(
        ["RLIMIT_MEMLOCK", "786432 bytes", "ulimit -l"]
            .iter()
            .all(|part| refused.to_string().contains(part)),
        "{refused}"
    );
    assert_eq!(bulk.buffer_pool(&[(1, UNIT)]).unwrap_err().kind(), ErrorKind::Exhausted);
    drop(made_room_for);
    assert_eq!(bulk.expose(refused.into_memory().unwrap()).unwrap().len(), UNIT);
}
