//! The threads that a user may ask for.

mod fair_queue;
mod pool;
mod spawner;

pub(crate) use self::fair_queue::Lane;
pub use self::pool::ThreadPool;
pub(crate) use self::pool::{begin_waiting_for_call, end_waiting_for_call};
pub use self::spawner::ThreadBody;
pub(crate) use self::spawner::{Spawner, cpus_exist};
