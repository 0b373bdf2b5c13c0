//! From a model file to replies.
//!
//! A caller's thread turns a call into a `request`. Each model has one `worker` thread, whose `scheduler` runs
//! requests as `job`s on the executor's sequences, and keeps their states as `prefixes` for later ones.

pub mod bench;
mod budget;
mod chat;
mod device;
mod draft;
mod evaluate;
mod event;
mod file;
mod job;
mod layout;
mod model;
mod options;
mod prefixes;
mod reply;
mod request;
mod scheduler;
mod sequence;
mod steering;
mod store;
#[cfg(test)]
mod tests;
mod transcript;
mod worker;

pub use budget::{Bound, MemoryPlan};
pub use chat::Chat;
pub use device::{Device, DeviceChoice};
pub use evaluate::{Logits, Perplexity};
pub use event::{Counts, EndReason, Event, Odds, Summary, Token};
pub use file::{FormatShare, ModelFile, ModelInfo};
pub use model::{Model, Pause};
pub use options::{
    Drafting, Effort, ExpertCache, LoadOptions, Mtp, Penalties, PromptCache, ReplyOptions, Thinking, ToolChoice,
};
pub use reply::Reply;
#[cfg(any(test, fuzzing))]
pub(crate) use store::file as saved;
pub use worker::Activity;
