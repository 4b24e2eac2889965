//! The threads that a user may ask for.

mod fair_queue;
mod pool;

pub(crate) use self::fair_queue::Lane;
pub use self::pool::ThreadPool;
