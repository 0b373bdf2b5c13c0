//! A mixture-of-experts language-model engine on wgpu.

pub mod cpu;
mod error;
pub mod executor;
pub mod gguf;
pub mod graph;
pub mod models;
mod progress;
pub mod quant;
pub mod source;
pub mod text;

pub use error::{Error, Result};
pub use progress::{Progress, Stage};
