//! What streaming tells its users.

use std::ops::Sub;
use std::time::Duration;

/// The work of streaming experts. The difference of two readings is the work between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ExpertCounts {
    /// Experts that a layer wanted and found, counted once for a window or a chunk of a prompt.
    pub hits: u64,
    /// Those that it had to wait for.
    pub misses: u64,
    /// From the model's file, prefetching included and the filling of the arena at load not.
    pub bytes_read: u64,
    /// The time spent waiting for reads.
    pub stalled: Duration,
}

impl ExpertCounts {
    /// The share of hits; `None` if no expert was wanted.
    pub fn hit_rate(&self) -> Option<f64> {
        let wanted = self.hits + self.misses;
        (wanted > 0).then(|| self.hits as f64 / wanted as f64)
    }
}

impl Sub for ExpertCounts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            hits: self.hits.saturating_sub(earlier.hits),
            misses: self.misses.saturating_sub(earlier.misses),
            bytes_read: self.bytes_read.saturating_sub(earlier.bytes_read),
            stalled: self.stalled.saturating_sub(earlier.stalled),
        }
    }
}

/// The experts at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ExpertMap {
    /// `[layer][expert]`: whether it is on the device.
    pub resident: Vec<Vec<bool>>,
    /// Per layer, the experts that the latest window chose, token after token in rank order. A chunk of a prompt
    /// does not change it, and it is empty until a window has run.
    pub routed: Vec<Vec<u32>>,
}
