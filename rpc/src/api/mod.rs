//! The public handles, which name each other.
//!
//! Typed calls and handlers, and [`margo`], are built on [`raw`].

pub mod builtin;
pub(crate) mod bulk;
pub(crate) mod call;
pub(crate) mod call_set;
pub(crate) mod channel;
pub(crate) mod config;
pub(crate) mod engine;
pub(crate) mod handler;
pub(crate) mod inspect;
pub mod margo;
pub(crate) mod peer;
pub mod raw;
pub(crate) mod retry;
pub(crate) mod rpc;
pub(crate) mod service;
pub(crate) mod stream;
