//! Memory that peers can reach can be neither touched nor outlived.

use caloris::{Engine, RemoteBulk};

fn use_after_exposing(engine: &Engine, mut memory: Vec<u8>) {
    let _exposed = engine.expose_mut(memory);
    memory[0] = 1;
}

fn write_through_a_read_only_exposure(engine: &Engine, memory: Vec<u8>) {
    engine.expose(memory).unwrap()[0] = 1;
}

fn use_while_a_pull_runs(engine: &Engine, remote: &RemoteBulk, memory: Vec<u8>) -> u8 {
    let _pull = engine.pull(remote, memory).start();
    memory[0]
}

fn write_within_the_scope(engine: &Engine, slice: &mut [u8]) {
    let _ = engine.with_exposed(slice, |_| Ok(slice[0] = 1));
}

fn read_within_a_writable_scope(engine: &Engine, slice: &mut [u8]) {
    let _ = engine.with_exposed_mut(slice, |_| Ok(slice[0]));
}

fn free_within_the_scope(engine: &Engine, memory: Vec<u8>) {
    let _ = engine.with_exposed(&memory, |_| Ok(drop(memory)));
}

fn adopt_what_lives_on_the_stack() -> caloris::Buffer {
    let mut local = [0u8; 8];
    caloris::Buffer::adopt(&mut local)
}

fn main() {}
