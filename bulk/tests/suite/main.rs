//! The bulk layer by itself, on every back end.

#[macro_use]
extern crate caloris_testing;

mod cache;
mod direct;
mod kinds;
mod model;
mod own_memory;
mod pools;
mod revocation;
mod trips;
mod truncation;
mod world;

use caloris_testing::backends;
