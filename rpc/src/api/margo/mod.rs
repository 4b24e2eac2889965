//! Serving and calling programs that are written for Margo, and built on caloris's Mercury library.
//!
//! A `MERCURY_GEN_PROC` struct is a serde struct with the same fields in the same order:
//!
//! | in C | in Rust |
//! |---|---|
//! | `uint32_t`, `hg_size_t` and other numbers | the same number |
//! | `hg_bool_t` | `u8`, or `bool` if it is only ever 0 or 1 |
//! | `hg_string_t`, `hg_const_string_t` | `Option<String>`, or `Option<Bytes>` if it need not be UTF-8 |
//! | `hg_bulk_t` | `Option<`[`Bulk`]`>` |
//! | `void` | `()` |
//! | a `uint64_t` count and then so many things, by a proc of your own | a `Vec` |
//!
//! Nothing checks that the two sides agree, except that the bytes have to decode.
//!
//! ```
//! use caloris::margo;
//!
//! // MERCURY_GEN_PROC(repeat_in_t, ((hg_const_string_t)(text))((uint32_t)(times)))
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Repeat {
//!     text: Option<String>,
//!     times: u32,
//! }
//! const REPEAT: margo::Rpc<Repeat, Option<String>> = margo::Rpc::new("repeat");
//!
//! # let engine = caloris::Engine::listen("sm")?;
//! # let peer = engine.peer(engine.address().unwrap())?;
//! REPEAT.handle_async(&engine, async |_request, Repeat { text, times }| {
//!     Ok(text.map(|text| text.repeat(times as usize)))
//! })?;
//! let reply = REPEAT.call(&peer, &Repeat { text: Some("ab".into()), times: 2 }).wait()?;
//! assert_eq!(reply.as_deref(), Some("abab"));
//! # engine.shutdown().wait()?;
//! # Ok::<(), caloris::Error>(())
//! ```

mod bulk;
mod call;
mod header;
mod id;
mod rpc;

pub use self::bulk::Bulk;
pub use self::call::{Call, PendingCall};
pub use self::id::raw_rpc;
pub use self::rpc::Rpc;

/// What `margo_shutdown_remote_instance` calls. The reply is 0 if the server will shut down.
pub const SHUTDOWN: Rpc<(), i32> = Rpc::new("__shutdown__");

/// What `margo_provider_get_identity` calls, at the provider in question.
pub const IDENTITY: Rpc<(), Option<String>> = Rpc::new("__identity__");
