//! The RPC layer through its public API: on real transports with real threads, and on the
//! simulated network where the order of events matters.

#[macro_use]
extern crate caloris_testing;

mod bad_input;
mod calls;
mod channels;
mod config;
mod deadlines;
mod driving;
mod evolving;
mod flow_control;
mod inspecting;
mod interceptors;
mod margo;
mod panics;
mod provider_failures;
mod publishing;
mod raw;
mod retries;
mod services;
mod shards;
mod shares;
mod shutdown;
mod simulating;
mod streams;
mod support;
mod threads;
mod transfers;
mod values;

use caloris_testing::backends;
