//! Each kind of libfabric call fails, at each point of a call, a pull and a push in turn.

use std::ffi::{CStr, c_int};
use std::pin::pin;
use std::time::Duration;

use caloris::{Config, Engine, Peer};
use caloris_testing::strict;
use futures::FutureExt;

use crate::backends::Backend;
use crate::support::*;

const CALLS: [&CStr; 13] = [
    c"open",
    c"fi_bind",
    c"fi_control",
    c"fi_getname",
    c"fi_av_insert",
    c"fi_mr_reg",
    c"fi_recv",
    c"fi_send",
    c"fi_inject",
    c"fi_read",
    c"fi_cq_read",
    c"fi_trywait",
    c"completion",
];
/// Two reads on the provider `strict`, and long enough for a push to be read too.
const LEN: usize = 75_000;

/// Two engines on this thread, to which the failures are confined.
struct Pair {
    client: Engine,
    server: Engine,
    peer: Peer,
}

impl Pair {
    fn new(backend: &Backend) -> Option<Self> {
        let config = Config::default().libfabric(backend.libfabric.clone().unwrap());
        let config = config.silence_timeout(ms(200)).greeting_timeout(ms(200));
        let server = Engine::listen_with(&backend.address, config.clone()).ok()?;
        let client = Engine::new_with(&backend.address, config).ok()?;
        server.handle(ECHO, |value| value).unwrap();
        Some(Self { peer: client.peer(server.address().unwrap()).unwrap(), client, server })
    }

    fn finish<F: IntoFuture>(&self, future: F) -> F::Output {
        let mut future = pin!(future.into_future());
        loop {
            let worked = [&self.client, &self.server].map(|engine| {
                let _ = engine.prepare_wait();
                engine.finish_wait();
                engine.progress(Duration::ZERO).unwrap()
            });
            match future.as_mut().now_or_never() {
                Some(output) => return output,
                None if worked == [false; 2] => std::thread::sleep(ms(1)),
                None => {}
            }
        }
    }

    /// Returns whether all three succeed. Whatever does has the right bytes.
    fn works(&self, timeout: Duration) -> bool {
        let Self { client, server, peer } = self;
        let buffer = |engine: &Engine, byte| {
            let mut buffer = engine.buffer(LEN).unwrap();
            buffer.fill(byte);
            buffer
        };
        let Ok(echo) = self.finish(peer.call(ECHO, &7).timeout(timeout)) else { return false };
        let exposed = server.expose_mut(buffer(server, 1)).unwrap();
        let remote = exposed.remote();
        let pulled = self.finish(client.pull(&remote, buffer(client, 0)).timeout(timeout));
        assert!(echo == 7 && pulled.iter().all(|bytes| **bytes == [1; LEN]));
        let pushed = self.finish(client.push(&remote, buffer(client, 2)).timeout(timeout));
        assert!(pushed.is_err() || *exposed.take_back().unwrap() == [2; LEN]);
        pulled.is_ok() && pushed.is_ok()
    }
}

fn fail_in_turn(backend: &Backend, call: &CStr, count: c_int) {
    // Polls are many, and one is like the next.
    let points = if [c"fi_cq_read", c"fi_trywait"].contains(&call) { 20 } else { 1000 };
    for spared in 0..points {
        strict::fail(backend, call, spared, count);
        let pair = Pair::new(backend);
        let has_worked = pair.as_ref().is_some_and(|pair| pair.works(ms(100)));
        if strict::fail(backend, c"", 0, 0) == 0 && has_worked {
            return assert!(spared > 0, "{call:?} is never called");
        }
        pair.inspect(|pair| eventually(|| pair.works(ms(500))));
    }
}

#[test]
fn whichever_call_of_a_provider_fails_nothing_hangs_and_the_engines_recover() {
    let Some(backend) = Backend::strict("strict") else { return };
    without_deadlock(move || {
        std::thread::scope(|scope| {
            for (call, count) in CALLS.into_iter().flat_map(|call| [(call, 1), (call, c_int::MAX)])
            {
                let (backend, name) = (&backend, format!("{count} of {call:?}"));
                let thread = std::thread::Builder::new().name(name);
                thread.spawn_scoped(scope, move || fail_in_turn(backend, call, count)).unwrap();
            }
        })
    });
}
