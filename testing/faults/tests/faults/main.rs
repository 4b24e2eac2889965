//! Real processes are killed, stopped, flooded and starved, and the survivors are checked.
//!
//! An engine on libfabric takes a tenth of a second and 70 MiB to start, so there the large counts
//! are cut down unless `CALORIS_FULL_COUNTS` is set.

#[macro_use]
extern crate caloris_testing;

/// Runs each of the named functions as a test on one transport of each kind.
macro_rules! on_three_backends {
    ($($test:ident),* $(,)?) => {
        on_backend!(sm, real("sm"), $($test)*);
        on_backend!(tcp, real("tcp://127.0.0.1"), $($test)*);
        on_backend!(ofi_tcp, libfabric("ofi+tcp://127.0.0.1"), $($test)*);
    };
}

mod admission;
mod deaths;
mod floods;
mod latecomers;
mod limits;
mod puppet;
mod shares;
mod surroundings;

use caloris_testing::backends;
