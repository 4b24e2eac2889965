//! The settings that the core needs.

use std::time::Duration;

use caloris_fabric::sim::Network;
use serde::{Deserialize, Serialize};

use crate::wire::Limits;

/// How a thread that drives an engine waits for work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitStrategy {
    /// Spin briefly and then sleep, and stop spinning while that does not pay.
    #[default]
    Adaptive,
    /// Never sleep. It takes a whole core.
    Spin,
    /// Never spin.
    Sleep,
}

/// Each field means what the `Config` setting of that name does.
pub(crate) struct Settings {
    pub limits: Limits,
    pub max_queued_bytes: usize,
    pub max_buffered_bytes: usize,
    pub max_depth: u32,
    pub call_timeout: Option<Duration>,
    pub stall_timeout: Duration,
    pub silence_timeout: Duration,
    pub wait_strategy: WaitStrategy,
    pub statistics: bool,
    pub call_statistics: bool,
    pub spans: bool,
    pub network: Option<Network>,
}

impl Settings {
    /// Whether this side's calls get a span or a meter.
    pub fn watches_calls(&self) -> bool {
        self.spans || self.call_statistics
    }
}
