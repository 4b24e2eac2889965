//! The lowest layer of caloris: messages and remote memory, moved only by the caller's thread.
//!
//! An [`Endpoint`] keeps *links* to its peers. A link carries messages, in order, and transfers
//! between memory that the two sides have exposed in their [`Domain`]s. Nothing moves outside
//! [`Endpoint::poll`] and [`Endpoint::flush`], and neither of them blocks. Unless its page says
//! otherwise, a function runs on its caller's thread and does not block.
//!
//! ```
//! use caloris_fabric::{Endpoint, Event, Events, Settings, Time};
//!
//! let mut server = Endpoint::listen(&"sm".parse()?, Settings::default())?;
//! let mut client = Endpoint::new(&"sm".parse()?, Settings::default())?;
//! client.connect(server.address().unwrap(), Time::now())?;
//!
//! let mut events = Events::new();
//! loop {
//!     client.poll(Time::now(), &mut events);
//!     if let Some(Event::Opened(link, _)) = events.get(0) {
//!         client.send(link, &[b"hello"])?;
//!         client.flush();
//!     }
//!     server.poll(Time::now(), &mut events);
//!     if events.iter().any(|event| matches!(event, Event::Message(_, b"hello"))) {
//!         break;
//!     }
//! }
//! # Ok::<(), caloris_fabric::Error>(())
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("caloris runs on 64-bit Linux only");

mod address;
mod deadlines;
mod endpoint;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod ids;
mod link;
mod memory;
mod network;
mod secret;
mod settings;
mod survey;
mod sys;
mod time;
mod transport;
mod unwind;

pub use address::{Address, Subnet};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Printable};
pub use ids::{LinkId, PeerId, TransferId};
pub use link::{Direction, Event, Events, MAX_MESSAGE, PeerInfo, Traffic, Transfer};
pub use memory::{Access, Arena, Domain, Exposure, Key, Place, Registration, Span, Writes};
pub use secret::SharedKey;
pub use settings::Settings;
pub use survey::survey;
pub use sys::{Bell, Credentials};
pub use time::{Time, Wait};
pub use transport::{TransportInfo, sim};

/// For the layers above, whose versions are tied to this one. It is not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::deadlines::Deadlines;
    pub use crate::endpoint::{Lookout, ReadCursor, Reader, Sent};
    pub use crate::ids::ByLink;
    pub use crate::link::RangeIter;
    pub use crate::network::attachment;
    pub use crate::sys::{are_backed, backed_len, is_stack_low, page_size, preemptions};
    pub use crate::unwind::{CatchDrop, catch_panic};
}
use __private::{ByLink, CatchDrop, Deadlines};
