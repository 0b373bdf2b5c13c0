//! Experts that do not fit: which are resident, which give way, and reading the others from the model's file.
//!
//! Nothing here knows of a device; `gpu::streaming` holds the buffers and runs the windows.

mod cache;
mod layout;
mod reader;
mod report;
mod source;
#[cfg(test)]
mod tests;
mod usage;

use std::path::PathBuf;

pub use cache::{ABSENT, Cache};
pub use layout::{Division, Footprint, Layer, layers};
pub use reader::{Medium, Read, Reader, Sink, Transfer, Urgency};
pub use report::{ExpertCounts, ExpertMap};
pub use source::Disturbance;
pub use usage::Usage;

/// How to stream a graph's experts.
#[derive(Clone, Debug)]
pub struct Streaming {
    /// The most bytes of experts on the device; at least [`Footprint::least`].
    pub arena: u64,
    /// Cache-aware routing: added to the scores of resident experts after the first three ranks. It changes the output.
    pub bonus: Option<f32>,
    /// Whether to read the experts that the next layer is likely to want.
    pub prefetch: bool,
    /// The file, of this model alone, that keeps how much each expert is used. It need not exist, nor its folder.
    pub profile: Option<PathBuf>,
    /// For tests.
    pub disturbance: Option<Disturbance>,
}

impl Streaming {
    /// Lossless, with prefetching and no profile.
    pub fn new(arena: u64) -> Self {
        Self { arena, bonus: None, prefetch: true, profile: None, disturbance: None }
    }
}
