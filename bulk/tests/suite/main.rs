//! The bulk layer by itself, on every back end.

#[macro_use]
extern crate caloris_testing;

mod cache;
mod direct;
mod kinds;
mod model;
mod pools;
mod revocation;
mod truncation;
mod world;

use caloris_testing::backends;
