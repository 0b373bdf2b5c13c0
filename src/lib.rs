//! A mixture-of-experts language-model engine on wgpu.
//!
//! A [`Model`] holds the weights and is shared. A [`Chat`] holds the state of one conversation. Its [`Reply`] is an
//! iterator of [`Event`]s, which the model's own thread generates.
//!
//! ```no_run
#![doc = include_str!("../examples/chat.rs")]
//! ```
//!
//! To choose the device or show progress, open a [`ModelFile`] and a [`Device`], and pass both to [`Model::load`].
//!
//! | feature | adds |
//! |---|---|
//! | `cli` (default) | The `moebius` program |
//! | `server` (default) | `moebius serve` |
//! | `download` (default) | Models named `owner/repo`, fetched from Hugging Face |

mod cpu;
mod engine;
mod error;
mod progress;
mod source;
pub mod text;

// Not part of the API: public only for this package's benches and tests.
#[doc(hidden)]
pub mod executor;
#[doc(hidden)]
pub mod experts;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
#[doc(hidden)]
pub mod gguf;
#[doc(hidden)]
pub mod gpu;
#[doc(hidden)]
pub mod graph;
#[doc(hidden)]
pub mod models;
#[doc(hidden)]
pub mod quant;

pub use engine::{
    Activity, Bound, Chat, Counts, Device, DeviceChoice, Drafting, Effort, EndReason, Event, ExpertCache, FormatShare,
    LoadOptions, Logits, MemoryPlan, Model, ModelFile, ModelInfo, Mtp, Odds, Pause, Penalties, Perplexity, PromptCache,
    Reply, ReplyOptions, Summary, Thinking, Token, ToolChoice, bench,
};
pub use error::{Error, Result};
pub use experts::{ExpertCounts, ExpertMap};
pub use gpu::{AdapterInfo, CheckReport, Finding, KernelSpeed, Memory, Outcome, Tuned};
pub use progress::{Progress, Stage};
pub use source::{DEFAULT_MODEL, shelf};
pub use text::{ChatOptions, Message, Role, ToolCall};
/// The version of wgpu that a [lent](Device::lent) device must come from.
pub use wgpu;
