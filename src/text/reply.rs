//! Splits a reply into reasoning, answer and tool calls while it is generated.

use std::mem::take;

use serde_json::Value;

use super::calls::CallFormat;
use super::{Decoder, Message, Tokenizer, ToolCall};

/// A piece of a reply, without markup and never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// What the model thinks before it answers.
    Reasoning(String),
    /// Text for the user.
    Answer(String),
    /// A whole call.
    ToolCall(ToolCall),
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
    /// Withheld until it is whole.
    Call,
}

/// Reads one reply, token by token. [`Template::reply_parser`](super::Template::reply_parser) makes one.
pub struct ReplyParser<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder<'a>,
    markup: Markup,
    calls: Option<CallFormat>,
    tools: Vec<Value>,
    /// Whether reasoning may yet begin with a tag.
    may_think: bool,
    section: Section,
    header: String,
    call: String,
    /// Newlines that are shown only if more text follows in this section.
    gap: String,
    message: Message,
    events: Vec<ReplyEvent>,
}

impl<'a> ReplyParser<'a> {
    pub(super) fn new(markup: Markup, calls: Option<CallFormat>, tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let last_visible = prompt.iter().copied().rfind(|&id| !tokenizer.bytes(id).trim_ascii().is_empty());
        let last_marker = last_visible.and_then(|id| tokenizer.marker(id));
        let section = match markup {
            Markup::Harmony => Section::Header,
            Markup::Think if last_marker == Some("<think>") => Section::Reasoning,
            _ => Section::Answer,
        };
        Self {
            tokenizer,
            decoder: Decoder::new(tokenizer),
            markup,
            calls,
            tools: Vec::new(),
            may_think: markup == Markup::Think && last_marker != Some("</think>"),
            section,
            call: String::new(),
            header: String::new(),
            gap: String::new(),
            message: Message::assistant(""),
            events: Vec::new(),
        }
    }

    /// A parser for text without markup.
    pub(crate) fn plain(tokenizer: &'a Tokenizer) -> Self {
        Self::new(Markup::Plain, None, tokenizer, &[])
    }

    /// Reads calls to `tools`, given as in [`ChatOptions::tools`](super::ChatOptions::tools). With none on offer,
    /// the markup of a call is text.
    pub fn with_tools(self, tools: Vec<Value>) -> Self {
        Self { tools, ..self }
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning
    }

    pub(crate) fn is_answering(&self) -> bool {
        self.section == Section::Answer
    }

    pub(crate) fn is_calling(&self) -> bool {
        self.section == Section::Call || !self.message.tool_calls.is_empty()
    }

    /// The markers that may come in place of the answer's first token.
    pub(crate) fn detours(&self) -> impl Iterator<Item = u32> {
        let think = self.may_think.then_some("<think>");
        let markers = think.into_iter().chain(self.call_opener()).filter(|_| self.message.content.is_empty());
        markers.filter_map(|marker| self.tokenizer.markers.id(marker))
    }

    /// The tokens that end the reasoning.
    pub(crate) fn conclusion(&self) -> Vec<u32> {
        self.tokenizer.encode_markup(match self.markup {
            Markup::Harmony if self.tools.is_empty() => "<|end|><|start|>assistant<|channel|>final<|message|>",
            Markup::Harmony => "<|end|>",
            _ => "\n</think>\n\n",
        })
    }

    fn call_opener(&self) -> Option<&'static str> {
        self.calls.filter(|&format| format != CallFormat::Harmony && !self.tools.is_empty()).map(CallFormat::opener)
    }

    /// Takes the next token, and returns what it completes. Tokens that end generation show nothing.
    pub fn push(&mut self, id: u32) -> Vec<ReplyEvent> {
        match (self.markup, self.section, self.tokenizer.marker(id)) {
            _ if self.tokenizer.is_end(id) => {}
            (_, Section::Reasoning | Section::Answer, Some(marker)) if Some(marker) == self.call_opener() => {
                self.enter(Section::Call);
            }
            (_, Section::Call, Some("</tool_call>")) => self.enter(Section::Answer),
            // Once the answer has begun, a tag is something that the model quotes.
            (Markup::Think, Section::Answer, Some("<think>")) if self.message.content.is_empty() => {
                self.enter(Section::Reasoning);
            }
            (Markup::Think, Section::Reasoning | Section::Answer, Some("</think>"))
                if self.message.content.is_empty() =>
            {
                self.enter(Section::Answer)
            }
            (Markup::Harmony, _, Some("<|start|>" | "<|end|>")) => self.enter(Section::Header),
            (Markup::Harmony, Section::Reasoning | Section::Answer, Some("<|channel|>")) => self.enter(Section::Header),
            (Markup::Harmony, Section::Header, Some("<|message|>")) => {
                // Commentary is meant for the user, unless it is addressed to a tool.
                self.enter(match self.header.contains("to=") {
                    true if !self.tools.is_empty() => Section::Call,
                    false if !self.header.contains("analysis") => Section::Answer,
                    _ => Section::Reasoning,
                });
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
        if self.section == Section::Call {
            self.end_call();
        }
        (self.section, self.may_think) = (section, false);
        if section != Section::Call {
            self.header.clear();
        }
        self.gap = if self.text().is_empty() { "" } else { "\n\n" }.into();
    }

    /// A call that cannot be read is shown as text, so that nothing is lost.
    fn end_call(&mut self) {
        let text = take(&mut self.call);
        match self.calls.and_then(|format| format.parse(&self.header, &text, &self.tools)) {
            Some(calls) => {
                self.events.extend(calls.iter().cloned().map(ReplyEvent::ToolCall));
                self.message.tool_calls.extend(calls);
            }
            None => {
                self.section = Section::Answer;
                self.write(&text);
            }
        }
    }

    fn write(&mut self, mut text: &str) {
        if matches!(self.section, Section::Header | Section::Call) {
            return self.text().push_str(text);
        }
        // The newlines around the tags are markup: the template puts them back.
        let mut trailing = "";
        if self.markup == Markup::Think && self.text().is_empty() || self.is_calling() && !self.gap.is_empty() {
            text = text.trim_start_matches('\n');
        }
        if self.markup == Markup::Think && self.is_reasoning() || self.call_opener().is_some() {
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
            Section::Call => &mut self.call,
            Section::Reasoning => &mut self.message.reasoning,
            Section::Answer => &mut self.message.content,
        }
    }
}
