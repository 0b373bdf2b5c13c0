//! Splits a reply into reasoning and answer while it is generated.

use std::mem::take;

use super::{Decoder, Message, Tokenizer};

/// A piece of a reply, without markup and never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// What the model thinks before it answers.
    Reasoning(String),
    /// Text for the user.
    Answer(String),
}

/// How a model marks the parts of its reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Markup {
    Plain,
    /// `<think>REASONING</think>ANSWER`
    Think,
    /// `<|start|>ROLE<|channel|>CHANNEL<|message|>TEXT<|end|>`, repeated.
    Harmony,
}

impl Markup {
    pub fn of_template(source: &str) -> Self {
        if source.contains("<|channel|>") {
            Self::Harmony
        } else if source.contains("<think>") || source.contains("</think>") {
            Self::Think
        } else {
            Self::Plain
        }
    }
}

/// The part of the reply that text now belongs to.
#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// Harmony's role, channel and recipient.
    Header,
    Reasoning,
    Answer,
}

/// Reads one reply, token by token. [`Template::reply_parser`](super::Template::reply_parser) makes one.
pub struct ReplyParser<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder<'a>,
    markup: Markup,
    section: Section,
    header: String,
    /// Newlines that are shown only if more text follows in this section.
    gap: String,
    message: Message,
    events: Vec<ReplyEvent>,
}

impl<'a> ReplyParser<'a> {
    pub(super) fn new(markup: Markup, tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let last_visible = prompt.iter().copied().rfind(|&id| !tokenizer.bytes(id).trim_ascii().is_empty());
        let section = match markup {
            Markup::Harmony => Section::Header,
            Markup::Think if last_visible.and_then(|id| marker(tokenizer, id)) == Some("<think>") => Section::Reasoning,
            _ => Section::Answer,
        };
        Self {
            tokenizer,
            decoder: Decoder::new(tokenizer),
            markup,
            section,
            header: String::new(),
            gap: String::new(),
            message: Message::assistant(""),
            events: Vec::new(),
        }
    }

    /// A parser for text without markup.
    pub(crate) fn plain(tokenizer: &'a Tokenizer) -> Self {
        Self::new(Markup::Plain, tokenizer, &[])
    }

    /// Takes the next token, and returns what it completes. Tokens that end generation show nothing.
    pub fn push(&mut self, id: u32) -> Vec<ReplyEvent> {
        match (self.markup, self.section, marker(self.tokenizer, id)) {
            _ if self.tokenizer.is_end(id) => {}
            // Once the answer has begun, a tag is something that the model quotes.
            (Markup::Think, Section::Answer, Some("<think>")) if self.message.content.is_empty() => {
                self.enter(Section::Reasoning);
            }
            (Markup::Think, _, Some("</think>")) if self.message.content.is_empty() => self.enter(Section::Answer),
            (Markup::Harmony, _, Some("<|start|>" | "<|end|>")) => self.enter(Section::Header),
            (Markup::Harmony, Section::Reasoning | Section::Answer, Some("<|channel|>")) => self.enter(Section::Header),
            (Markup::Harmony, Section::Header, Some("<|message|>")) => {
                // Commentary is meant for the user, unless it is addressed to a tool.
                let is_private = self.header.contains("analysis") || self.header.contains("to=");
                self.enter(if is_private { Section::Reasoning } else { Section::Answer });
            }
            _ => {
                let text = self.decoder.push(id);
                self.write(&text);
            }
        }
        take(&mut self.events)
    }

    /// Ends the reply, wherever it stopped. Returns the last events, and the whole message for the history.
    pub fn finish(mut self) -> (Vec<ReplyEvent>, Message) {
        self.enter(Section::Answer);
        (self.events, self.message)
    }

    fn enter(&mut self, section: Section) {
        let rest = self.decoder.finish();
        self.write(&rest);
        self.section = section;
        self.header.clear();
        self.gap = if self.text().is_empty() { "" } else { "\n\n" }.into();
    }

    fn write(&mut self, mut text: &str) {
        if self.section == Section::Header {
            return self.header.push_str(text);
        }
        // The newlines around the tags are markup: the template puts them back.
        let mut trailing = "";
        if self.markup == Markup::Think && self.text().is_empty() {
            text = text.trim_start_matches('\n');
        }
        if self.markup == Markup::Think && self.section == Section::Reasoning {
            (text, trailing) = text.split_at(text.trim_end_matches('\n').len());
        }
        if !text.is_empty() {
            let piece = take(&mut self.gap) + text;
            self.text().push_str(&piece);
            let event = if self.section == Section::Reasoning { ReplyEvent::Reasoning } else { ReplyEvent::Answer };
            self.events.push(event(piece));
        }
        self.gap.push_str(trailing);
    }

    /// All that the current kind of section holds so far.
    fn text(&mut self) -> &mut String {
        match self.section {
            Section::Header => &mut self.header,
            Section::Reasoning => &mut self.message.reasoning,
            Section::Answer => &mut self.message.content,
        }
    }
}

/// The spelling of a token, if it is a marker.
fn marker(tokenizer: &Tokenizer, id: u32) -> Option<&str> {
    str::from_utf8(tokenizer.bytes(id)).ok().filter(|spelling| tokenizer.markers.id(spelling) == Some(id))
}
