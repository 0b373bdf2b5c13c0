//! From a model file to replies: devices, sequences, windows and their scheduling.

pub mod bench;
mod chat;
mod device;
mod evaluate;
mod file;
mod model;
mod options;
mod queue;
mod reply;
mod sequence;
#[cfg(test)]
mod tests;
mod tokens;

pub use chat::Chat;
pub use device::{Device, DeviceChoice};
pub use evaluate::{Logits, Perplexity};
pub use file::{FormatShare, ModelFile, ModelInfo};
pub use model::Model;
pub use options::{LoadOptions, ReplyOptions};
pub use reply::{EndReason, Event, Reply, Summary};
pub use tokens::{Counts, Step, Tokens};
