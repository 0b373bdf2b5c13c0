//! Builds the messages of a chat from the pieces in which the APIs send them.

use std::collections::HashMap;

use moebius::{Message, Role, ToolCall};
use serde_json::Map;

use super::failure::Outcome;
use super::fields::Fields;

/// Opens a coding agent's system prompt with values that differ in every request, and mean nothing to the model.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct History {
    messages: Vec<Message>,
    /// The place of each call in its message, by id.
    calls: HashMap<String, usize>,
    /// For a tool's result, the place of its call. One for each message.
    places: Vec<usize>,
}

impl History {
    /// Text that follows text of the same role joins it, since many templates insist that the roles take turns.
    pub fn say(&mut self, role: Role, text: &str) {
        if role == Role::System && text.is_empty() {
            return;
        }
        join(&mut self.turn(role).content, text);
    }

    /// A message with `role` and `content`, of any role but a tool's.
    pub fn message(&mut self, message: &mut Fields) -> Outcome<()> {
        let role = role(message)?;
        self.say(role, &content(message, "content")?);
        Ok(())
    }

    pub fn think(&mut self, text: &str) {
        join(&mut self.turn(Role::Assistant).reasoning, text);
    }

    pub fn call(&mut self, id: String, call: ToolCall) {
        let calls = &mut self.turn(Role::Assistant).tool_calls;
        calls.push(call);
        let place = calls.len() - 1;
        self.calls.insert(id, place);
    }

    pub fn result(&mut self, id: &str, text: String) {
        self.messages.push(Message::tool(text));
        self.places.push(self.calls.get(id).copied().unwrap_or(usize::MAX));
    }

    /// Templates show no ids, so the results of parallel calls are put in the order of the calls.
    pub fn finish(self) -> Vec<Message> {
        let mut placed: Vec<_> = self.messages.into_iter().zip(self.places).collect();
        for run in placed.chunk_by_mut(|(left, _), (right, _)| left.role == right.role) {
            run.sort_by_key(|(_, place)| *place);
        }
        placed.into_iter().map(|(message, _)| message).collect()
    }

    fn turn(&mut self, role: Role) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message::new(role, ""));
            self.places.push(0);
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }
}

pub fn role(message: &mut Fields) -> Outcome<Role> {
    match message.required::<String>("role")?.as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        other => Err(message.invalid("role", format!("{other:?} is not supported"))),
    }
}

/// A string, or the parts of a list joined.
pub fn content(fields: &mut Fields, name: &str) -> Outcome<String> {
    if let Some(text) = fields.if_text(name) {
        return Ok(without_header(&text).to_owned());
    }
    let mut whole = String::new();
    for mut piece in fields.objects(name)? {
        join(&mut whole, &part(&mut piece)?);
    }
    Ok(whole)
}

/// The text of a part. For what is not text, the model is told that something is missing.
pub fn part(part: &mut Fields) -> Outcome<String> {
    let omitted = |what| Ok(format!("[{what} omitted: this model reads only text]"));
    match part.kind() {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            Ok(without_header(&part.required::<String>("text")?).to_owned())
        }
        "refusal" => part.required("refusal"),
        "tool_reference" => part.required("tool_name"),
        "search_result" => content(part, "content"),
        "document" if part.peek("source")["type"] == "text" => part.object("source")?.required("data"),
        "document" if part.peek("source")["type"] == "content" => content(&mut part.object("source")?, "content"),
        "image" | "image_url" | "input_image" => omitted("image"),
        "input_audio" => omitted("audio"),
        "document" | "file" | "input_file" => omitted("file"),
        _ => Err(part.unknown_kind()),
    }
}

/// A call whose arguments are a string of JSON. If they are no object, the model still sees what it wrote.
pub fn call_of(function: &mut Fields) -> Outcome<ToolCall> {
    let name = function.required("name")?;
    let arguments = match function.if_text("arguments") {
        None => function.or_default("arguments")?,
        Some(text) if text.trim().is_empty() => Map::new(),
        Some(text) => serde_json::from_str(&text).unwrap_or_else(|_| Map::from_iter([("input".into(), text.into())])),
    };
    Ok(ToolCall { name, arguments })
}

/// Left in, the header would make every prompt differ from its first tokens on.
fn without_header(text: &str) -> &str {
    let Some(mut rest) = text.strip_prefix(BILLING_HEADER) else { return text };
    while let Some((pair, after)) = rest.split_once(';')
        && pair.contains('=')
        && !pair.trim_start_matches(' ').contains(char::is_whitespace)
    {
        rest = after;
    }
    rest.trim_start()
}

fn join(whole: &mut String, text: &str) {
    if !whole.is_empty() && !text.is_empty() {
        whole.push_str("\n\n");
    }
    whole.push_str(text);
}
