//! The threads that a user may ask for, and other ways to drive engines.

mod fair_queue;
mod group;
mod pool;
mod spawner;
#[cfg(feature = "tokio")]
mod tokio;

pub(crate) use self::fair_queue::Lane;
pub use self::group::Group;
pub use self::pool::ThreadPool;
pub use self::spawner::ThreadBody;
pub(crate) use self::spawner::{Spawner, cpus_exist};
