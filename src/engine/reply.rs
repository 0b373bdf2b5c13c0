//! Generation, as text.

use std::collections::VecDeque;

use super::{Counts, Step, Tokens};
use crate::Result;
use crate::text::{Message, ReplyEvent, ReplyParser, Tokenizer};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A window ran that gave no text: a part of the prompt, markup, or the start of a character.
    Progress(Counts),
    /// What the model thinks before it answers.
    Reasoning(String),
    /// Text for the user.
    Text(String),
    /// The last event.
    End(Summary),
}

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Why it ended.
    pub reason: EndReason,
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
    /// It reached [`ReplyOptions::max_tokens`](crate::ReplyOptions::max_tokens).
    MaxTokens,
    /// The context is full.
    ContextFull,
    /// The caller called [`Reply::stop`].
    Stopped,
}

/// A reply, generated as it is read. Its last item is [`Event::End`] or an error.
///
/// Each item waits for at most one window. Dropping the reply cancels it, and the chat stays usable.
pub struct Reply<'a> {
    tokens: Tokens<'a>,
    tokenizer: &'a Tokenizer,
    max_tokens: Option<usize>,
    /// `None` once the reply has ended.
    parser: Option<ReplyParser<'a>>,
    events: VecDeque<Event>,
}

impl<'a> Reply<'a> {
    pub(super) fn new(
        tokens: Tokens<'a>,
        tokenizer: &'a Tokenizer,
        parser: ReplyParser<'a>,
        max_tokens: Option<usize>,
    ) -> Self {
        Self { tokens, tokenizer, max_tokens, parser: Some(parser), events: VecDeque::new() }
    }

    /// Generates no more. Any text held back and [`Event::End`] still follow.
    pub fn stop(&mut self) {
        self.end(EndReason::Stopped);
    }

    fn advance(&mut self) -> Result<()> {
        let Some(parser) = &mut self.parser else { return Ok(()) };
        match self.tokens.next().transpose()? {
            Some(Step::Token(id)) if self.tokenizer.is_end(id) => self.end(EndReason::Finished),
            Some(Step::Token(id)) => self.events.extend(parser.push(id).into_iter().map(text_event)),
            Some(Step::Prompt) => {}
            None if self.max_tokens == Some(self.tokens.counts().generated) => self.end(EndReason::MaxTokens),
            None => self.end(EndReason::ContextFull),
        }
        if self.events.is_empty() {
            self.events.push_back(Event::Progress(self.tokens.counts()));
        }
        Ok(())
    }

    fn end(&mut self, reason: EndReason) {
        if let Some((rest, message)) = self.parser.take().map(ReplyParser::finish) {
            self.events.extend(rest.into_iter().map(text_event));
            self.events.push_back(Event::End(Summary { reason, counts: self.tokens.counts(), message }));
        }
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.events.is_empty()
            && let Err(error) = self.advance()
        {
            self.parser = None;
            return Some(Err(error));
        }
        self.events.pop_front().map(Ok)
    }
}

fn text_event(event: ReplyEvent) -> Event {
    match event {
        ReplyEvent::Reasoning(text) => Event::Reasoning(text),
        ReplyEvent::Answer(text) => Event::Text(text),
    }
}
