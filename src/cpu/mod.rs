//! Runs a graph on the CPU: in f64 as the oracle for the GPU, and with products and attention in f32 where there is none.
//!
//! Each sum has one order, so the bits depend neither on the window nor on the threads.

mod attend;
mod attention;
mod convolution;
mod delta;
mod executor;
mod halves;
mod indexer;
mod math;
mod moe;
mod ngram_mix;
mod pass;
mod product;
mod project;
mod route;
mod sample;
mod snapshots;
#[cfg(test)]
mod tests;
mod tile;

pub use executor::CpuExecutor;
pub use route::route;
pub use sample::{are_finite, likeliest, log_total, sample};
