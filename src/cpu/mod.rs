//! Runs a graph on the CPU in f64: the oracle for the GPU, and the fallback where there is none.
//!
//! Each sum has one order, so the bits depend neither on the window nor on the threads.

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

pub use executor::CpuExecutor;
pub use route::route;
pub use sample::sample;
