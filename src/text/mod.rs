//! Text in and out of a model: the tokenizer, chat templates and the markup of replies.

mod decoder;
pub(crate) mod fixture;
mod jinja;
mod literals;
mod message;
mod quote;
mod reply;
mod splitter;
mod template;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;

pub use decoder::Decoder;
pub use message::{ChatOptions, Message, Role, ToolCall};
pub use reply::{ReplyEvent, ReplyParser};
pub use template::Template;
pub use tokenizer::Tokenizer;
