//! A mixture-of-experts language-model engine on wgpu.

mod error;

pub use error::{Error, Result};
