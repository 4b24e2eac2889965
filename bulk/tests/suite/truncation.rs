//! A mapped file that is truncated under a transfer fails that transfer, and nothing else.

use std::fs::File;

use caloris_bulk::{Buffer, ErrorKind, Extent, MemoryError};

use crate::backends::Backend;
use crate::world::{World, noise};

on_every_backend!(a_truncated_file_fails_only_its_own_transfer);

const LEN: usize = 1_500_000;

pub fn mapped_file() -> (File, Buffer) {
    let flags = rustix::fs::MemfdFlags::CLOEXEC;
    let file = File::from(rustix::fs::memfd_create("file", flags).unwrap());
    file.set_len(LEN as u64).unwrap();
    // SAFETY: the test touches the bytes only before it truncates the file.
    let mut buffer = Buffer::adopt(unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap());
    buffer.fill(1);
    (file, buffer)
}

fn check(error: MemoryError<Buffer>, world: &mut World) {
    let cause = error.error();
    assert!(
        cause.kind() == ErrorKind::OutOfRange && cause.to_string().contains("truncated"),
        "{cause}"
    );
    world.recover(error);
}

fn a_truncated_file_fails_only_its_own_transfer(backend: Backend) {
    let mut world = World::new(backend);
    let sound = world.owner.bulk.expose(noise(100_000, 1)).unwrap();
    // A real card reads the pages that it has pinned, which outlast their file.
    let has_card = world.backend.libfabric.is_none() && world.owner.endpoint.domain().pins(LEN);
    // The file is the source or the destination, on the owner's side or on the holder's.
    for case in 0..8 {
        let (is_pull, is_owners, is_late) = (case & 1 != 0, case & 2 != 0, case & 4 != 0);
        // Nothing can guard a read that a provider has begun.
        if is_late && is_pull != is_owners && world.backend.address.starts_with("ofi+") {
            continue;
        }
        let ((file, mapped), plain) = (mapped_file(), Buffer::from(vec![2; LEN]));
        let (theirs, ours) = if is_owners { (mapped, plain) } else { (plain, mapped) };
        let exposed = world.owner.bulk.expose_mut(theirs).unwrap();
        let beside = world.start_pull(&sound.remote(), vec![0u8; 100_000]);
        let running = match is_pull {
            true => world.start_pull(&exposed.remote(), ours),
            false => world.start_push(&exposed.remote(), ours),
        };
        (0..if is_late { 3 } else { 0 }).for_each(|_| world.step());
        file.set_len(5000).unwrap();
        match world.finish(running) {
            Ok(_) => assert!(is_late || has_card && is_pull == is_owners, "case {case}"),
            Err(error) => check(error, &mut world),
        }
        assert!(world.finish(beside).unwrap() == *sound, "case {case}");
    }
    assert!(world.pull(&sound.remote(), vec![0u8; 100_000], Extent::default()).unwrap() == *sound);
}
