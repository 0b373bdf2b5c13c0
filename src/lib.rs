//! A mixture-of-experts language-model engine on wgpu.

mod error;
pub mod executor;
pub mod gguf;
pub mod graph;
mod progress;
pub mod quant;
pub mod source;
pub mod text;

pub use error::{Error, Result};
pub use progress::{Progress, Stage};
