//! `caloris._native`, which the Python package wraps. It is a user of `caloris::raw` like any other.
//!
//! No Python code runs inside the engine. Handlers only queue jobs, and whatever can wait is
//! an `Operation`, which Python blocks on or polls.
#![cfg(feature = "extension")]
#![allow(missing_debug_implementations, reason = "no Rust program uses its types")]

mod channel;
mod engine;
mod error;
mod event_loop;
mod jobs;
mod memory;
mod operation;
mod peer;
mod request;
mod rpc;
mod values;
mod waiting;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        channel::Channel,
        engine::Engine,
        event_loop::LoopState,
        memory::{Buffer, Exposure, RemoteBulk},
        operation::Operation,
        peer::Peer,
        request::Request,
        rpc::{Rpc, remote_bulk_shape},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
