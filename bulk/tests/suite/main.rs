//! The bulk layer by itself, on every back end.

#[macro_use]
#[path = "../../../fabric/tests/support/backends.rs"]
mod backends;

mod cache;
mod direct;
mod kinds;
mod model;
mod pools;
mod revocation;
mod truncation;
mod world;
