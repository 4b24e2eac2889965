//! What the tests of several caloris crates share.
#![allow(missing_docs, missing_debug_implementations, reason = "only tests use it")]

pub mod backends;
pub mod meter;
pub mod mutate;
pub mod strict;
