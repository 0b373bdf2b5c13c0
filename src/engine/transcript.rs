//! Turns generated tokens into text events and a message.

use super::request::{Form, Request};
use super::{EndReason, Event, ModelFile, ToolChoice};
use crate::Result;
use crate::text::{Message, ReplyEvent, ReplyParser, Stops, Tokenizer};

pub(super) struct Transcript<'a> {
    pub tokenizer: &'a Tokenizer,
    pub parser: ReplyParser<'a>,
    shown: Shown,
    ends_at_first_call: bool,
}

/// The part of the reply that has passed the stop strings.
struct Shown {
    stops: Stops,
    message: Message,
}

impl<'a> Transcript<'a> {
    /// `None` for a reply of ids.
    pub fn new(file: &'a ModelFile, request: &Request) -> Result<Option<Self>> {
        let options = &request.options;
        let parser = match request.form {
            Form::Ids => return Ok(None),
            Form::Text => ReplyParser::plain(file.tokenizer()?),
            Form::Turn => {
                let tools = if options.tool_choice == ToolChoice::None { &[][..] } else { &options.template.tools };
                file.template()?.reply_parser(file.tokenizer()?, &request.prompt).with_tools(tools.to_vec())
            }
        };
        let shown = Shown { stops: Stops::new(options.stop.clone()), message: Message::assistant("") };
        Ok(Some(Self { tokenizer: file.tokenizer()?, parser, shown, ends_at_first_call: options.single_call }))
    }

    /// The events that a token completes, and why the reply ends there, if it does.
    pub fn push(&mut self, id: u32) -> (Vec<Event>, Option<EndReason>) {
        let events = self.shown.pass(self.parser.push(id), self.ends_at_first_call);
        let has_called = self.ends_at_first_call && !self.shown.message.tool_calls.is_empty();
        let is_over = self.tokenizer.is_end(id) || has_called || self.shown.stops.found.is_some();
        (events, is_over.then_some(EndReason::Finished))
    }

    /// The last events, the reason as the text refines it, the stop string and the message.
    pub fn finish(mut self, reason: EndReason) -> (Vec<Event>, EndReason, Option<String>, Message) {
        let mut events = self.shown.pass(self.parser.finish().0, self.ends_at_first_call);
        let held = self.shown.stops.finish();
        events.extend(self.shown.text(held));
        let Shown { stops, message } = self.shown;
        let reason = match reason {
            _ if stops.found.is_some() => EndReason::StopString,
            EndReason::Finished if !message.tool_calls.is_empty() => EndReason::ToolCalls,
            reason => reason,
        };
        (events, reason, stops.found, message)
    }
}

impl Shown {
    fn pass(&mut self, parsed: Vec<ReplyEvent>, single_call: bool) -> Vec<Event> {
        let mut events = Vec::new();
        for event in parsed {
            match event {
                _ if self.stops.found.is_some() => {}
                ReplyEvent::Answer(text) => {
                    let text = self.stops.push(&text);
                    events.extend(self.text(text));
                }
                ReplyEvent::Reasoning(text) => {
                    self.message.reasoning += &text;
                    events.push(Event::Reasoning(text));
                }
                ReplyEvent::ToolCall(_) if single_call && !self.message.tool_calls.is_empty() => {}
                ReplyEvent::ToolCall(call) => {
                    let held = self.stops.finish();
                    events.extend(self.text(held));
                    self.message.tool_calls.push(call.clone());
                    events.push(Event::ToolCall(call));
                }
            }
        }
        events
    }

    fn text(&mut self, text: String) -> Option<Event> {
        self.message.content += &text;
        (!text.is_empty()).then_some(Event::Text(text))
    }
}
