//! Calls and handlers without types: a name that is known only at run time, and bytes.
//!
//! The bytes travel as they are, with no prefix. So a raw caller can call a typed handler, and a raw
//! handler can serve a typed caller, if the bytes are those of the types; [`Payload::encode`] and
//! the two `decode` methods give and take those. Everything else, such as deadlines, flow control
//! and large values, works as it does for typed calls, which are built on this module.
//!
//! A program that learns types only at run time gets their [`Shape`]s from a [`Description`], and
//! turns bytes into [`Dynamic`] values and back.
//!
//! ```
//! use caloris::raw;
//!
//! # let engine = caloris::Engine::listen("sm")?;
//! # let peer = engine.peer(engine.address().unwrap())?;
//! let shout = raw::Rpc::new(&format!("shout.v{}", 2));
//! let handler = raw::Handler::inline(|text| Ok(text.to_ascii_uppercase().into()));
//! engine.handle_raw(&shout, handler)?;
//! assert_eq!(*peer.call_raw(&shout, &b"hello"[..]).wait()?, *b"HELLO");
//! # engine.shutdown().wait()?;
//! # Ok::<(), caloris::Error>(())
//! ```

mod attempts;
mod call;
mod channel;
mod description;
mod handler;
mod registration;
mod responder;
mod rpc;
mod serve_channel;
mod value;

pub(crate) use self::call::CallSettings;
pub use self::call::{Call, PendingCall};
pub use self::channel::{Item, Opening, Receiver, Sender};
pub use self::description::Description;
pub(crate) use self::description::describe;
pub use self::handler::Handler;
pub use self::responder::Responder;
pub(crate) use self::rpc::Mode;
pub use self::rpc::Rpc;
pub use self::value::{Arguments, Lease, Reply};
pub use crate::codec::Dynamic;
pub use crate::wire::{Member, Payload, Shape};
