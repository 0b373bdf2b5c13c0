//! Text in and out of a model: the tokenizer, chat templates and the markup of replies.

mod calls;
mod decoder;
pub(crate) mod fixture;
pub(crate) mod grammar;
mod jinja;
mod literals;
mod message;
mod meter;
mod quote;
mod reply;
mod splitter;
mod stops;
mod template;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;

pub use decoder::Decoder;
pub use message::{ChatOptions, Message, Role, ToolCall};
pub use reply::{ReplyEvent, ReplyParser};
pub(crate) use stops::Stops;
pub use template::Template;
pub use tokenizer::Tokenizer;
