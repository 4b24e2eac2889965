//! What a `Reader` does to a whole process, which is why this is the only test in its own.

use caloris_bulk::{Budgets, Bulk, ErrorKind, Extent};
use caloris_fabric::{Endpoint, Event, Events, Settings, Time};

fn read_only_arenas() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" r--s ") && line.contains("caloris-arena")).count()
}

/// Whether `check` holds in a forked child.
fn holds_after_fork(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the only other thread is the harness's, which waits. The child ends without unwinding.
    unsafe {
        let (child, mut status) = (libc::fork(), 1);
        if child == 0 {
            libc::_exit((!check()).into());
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

#[test]
fn a_reader_serves_no_forked_child_and_keeps_no_dead_peer_mapped() {
    let listen = || Endpoint::listen(&"sm".parse().unwrap(), Settings::default()).unwrap();
    let (mut owner, mut holder, mut events) = (listen(), listen(), Events::new());
    let [theirs, ours] = [&owner, &holder].map(|it| Bulk::new(it, Budgets::default()));
    let exposed = theirs.expose(theirs.buffer(5000).unwrap()).unwrap();
    let pull = || ours.pull(&exposed.remote(), vec![1u8; 5000], Extent::default()).unwrap();
    holder.connect(owner.address().unwrap(), Time::now()).unwrap();
    let reader = (0..100_000).find_map(|_| {
        owner.poll(Time::now(), &mut events);
        holder.poll(Time::now(), &mut events);
        holder.reader(owner.domain().id(), Time::now())
    });
    let (reader, mut inherited) = (reader.expect("the link opens"), pull());
    assert!(pull().read_step(&reader).unwrap() && read_only_arenas() > 0);

    assert!(holds_after_fork(|| {
        inherited.read_step(&reader).is_err_and(|error| error.kind() == ErrorKind::Forked)
    }));

    drop(owner);
    assert!((0..100_000).any(|_| {
        holder.poll(Time::now(), &mut events);
        events.iter().any(|event| matches!(event, Event::Closed(..)))
    }));
    assert_eq!(read_only_arenas(), 0);
    assert!(!inherited.read_step(&reader).unwrap());
}
