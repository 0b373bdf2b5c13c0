//! How each family writes tool calls.

use serde_json::{Map, Value};

use super::ToolCall;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallFormat {
    /// `<|tool_call|>[{"name": …, "arguments": …}, …]`
    List,
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`
    Json,
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter>…</function></tool_call>`
    Xml,
    /// A message with `to=functions.NAME` in its header, and the arguments as its text.
    Harmony,
}

impl CallFormat {
    pub fn of_template(source: &str) -> Option<Self> {
        let signs = [
            ("<|channel|>", Self::Harmony),
            ("<|tool_call|>", Self::List),
            ("<function=", Self::Xml),
            ("<tool_call>", Self::Json),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, format)| format)
    }

    /// The marker that a call starts with.
    pub fn opener(self) -> &'static str {
        match self {
            Self::List => "<|tool_call|>",
            Self::Json | Self::Xml => "<tool_call>",
            Self::Harmony => "<|channel|>",
        }
    }

    /// The calls in `text`, or `None` if it is not well formed. Only harmony has a `header`.
    pub fn parse(self, header: &str, text: &str, tools: &[Value]) -> Option<Vec<ToolCall>> {
        match self {
            Self::List | Self::Json => match first_json(text)? {
                Value::Array(calls) if !calls.is_empty() => calls.iter().map(json_call).collect(),
                call => Some(vec![json_call(&call)?]),
            },
            Self::Xml => Some(vec![xml_call(text, tools)?]),
            Self::Harmony => {
                let recipient = header.split_once("to=")?.1.split([' ', '<']).next()?;
                let name = recipient.strip_prefix("functions.").unwrap_or(recipient).into();
                Some(vec![ToolCall { name, arguments: first_json(text)?.as_object()?.clone() }])
            }
        }
    }
}

/// Small models go on talking after a call.
fn first_json(text: &str) -> Option<Value> {
    serde_json::Deserializer::from_str(text).into_iter().next()?.ok()
}

fn json_call(call: &Value) -> Option<ToolCall> {
    let arguments = match &call["arguments"] {
        Value::Null => Map::new(),
        Value::String(text) => serde_json::from_str(text).ok()?,
        object => object.as_object()?.clone(),
    };
    Some(ToolCall { name: call["name"].as_str()?.into(), arguments })
}

/// This is not XML: values are raw, so one ends only at a closing tag that the next tag follows.
fn xml_call(text: &str, tools: &[Value]) -> Option<ToolCall> {
    const END: &str = "</parameter>";
    let (name, mut rest) = text.trim().strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let tool = tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name);
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let (key, tail) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (end, _) = tail.match_indices(END).find(|(at, _)| {
            let next = tail[at + END.len()..].trim_start();
            next.is_empty() || next.starts_with("<parameter=")
        })?;
        let value = tail[..end].strip_prefix('\n').unwrap_or(&tail[..end]);
        let schema = tool.map_or(&Value::Null, |tool| &tool["parameters"]["properties"][key]);
        arguments.insert(key.into(), typed(value.strip_suffix('\n').unwrap_or(value), schema));
        rest = &tail[end + END.len()..];
    }
    Some(ToolCall { name: name.into(), arguments })
}

/// A value that is not of its declared type stays text.
fn typed(text: &str, schema: &Value) -> Value {
    if takes_text(schema) {
        return text.into();
    }
    match text.trim() {
        // The templates show earlier calls with Python's spelling.
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        json => serde_json::from_str(json).unwrap_or_else(|_| text.into()),
    }
}

fn takes_text(schema: &Value) -> bool {
    let items = |key| schema[key].as_array().into_iter().flatten();
    schema["type"] == "string"
        || items("type").any(|kind| kind == "string")
        || items("enum").any(Value::is_string)
        || items("anyOf").chain(items("oneOf")).any(takes_text)
}
