//! What a reply reports.

use std::time::Duration;

use crate::ExpertCounts;
use crate::text::{Message, ToolCall};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The reply has left the queue, or has read a part of its prompt.
    Progress(Counts),
    /// Each generated token, markup and the end token included, before any text that it completes.
    Token(Token),
    /// What the model thinks before it answers.
    Reasoning(String),
    /// Text for the user.
    Text(String),
    /// A whole call to one of the tools on offer.
    ToolCall(ToolCall),
    /// The last event.
    End(Summary),
}

/// A generated token. [`Tokenizer::bytes`](crate::text::Tokenizer::bytes) spells it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// Whether it belongs to [`Event::Text`], rather than to reasoning, a call or markup.
    pub is_text: bool,
    /// If [`ReplyOptions::log_probabilities`](crate::ReplyOptions::log_probabilities) is set.
    pub odds: Option<Odds>,
}

/// Natural logarithms of the model's own probabilities, before any sampling option applies.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Odds {
    /// Of the token that was generated.
    pub log_probability: f32,
    /// The likeliest ids with theirs, the likeliest first.
    pub likeliest: Vec<(u32, f32)>,
}

/// How far a reply has come, in tokens, and how long that took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The whole prompt.
    pub prompt: usize,
    /// The start of the prompt whose state the model already held.
    pub reused: usize,
    /// The part of the prompt that is done, the reused part included.
    pub read: usize,
    /// Tokens generated, an end token included.
    pub generated: usize,
    /// Those of them that were reasoning.
    pub reasoning: usize,
    /// Windows that gave tokens.
    pub windows: usize,
    /// Tokens that were guessed ahead.
    pub drafted: usize,
    /// Guesses that were right.
    pub accepted: usize,
    /// From the call until the reply left the queue.
    pub queue_time: Duration,
    /// From then until the first token.
    pub prompt_time: Duration,
    /// From the first token until the latest.
    pub decode_time: Duration,
    /// If experts stream, that work until the first token. It includes that of other replies which ran meanwhile.
    pub prompt_experts: Option<ExpertCounts>,
    /// The same from the first token until the latest.
    pub decode_experts: Option<ExpertCounts>,
}

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Why it ended.
    pub reason: EndReason,
    /// The stop string that ended it, if one did.
    pub stop: Option<String>,
    /// Its tokens and times.
    pub counts: Counts,
    /// All that was said, to add to the conversation.
    pub message: Message,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndReason {
    /// The model ended its turn.
    Finished,
    /// The model ended its turn, and waits for the results of its calls.
    ToolCalls,
    /// It wrote one of [`ReplyOptions::stop`](crate::ReplyOptions::stop).
    StopString,
    /// It reached [`ReplyOptions::max_tokens`](crate::ReplyOptions::max_tokens).
    MaxTokens,
    /// The context is full.
    ContextFull,
    /// The caller called [`Reply::stop`](crate::Reply::stop).
    Stopped,
}
