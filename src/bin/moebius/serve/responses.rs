//! OpenAI's `/v1/responses`, without stored state.

use std::collections::HashMap;

use moebius::{Counts, EndReason, ReplyOptions, Role, Summary, ToolCall};
use serde_json::{Map, Value, json};

use super::failure::{Dialect, Failure, Outcome};
use super::fields::Fields;
use super::history::{self, History};
use super::relay::{Frames, Piece, Writer, new_id};
use super::request::{self, Prompt, Request};

const UNSUPPORTED: [(&str, &str); 6] = [
    ("previous_response_id", "null"),
    ("conversation", "null"),
    ("prompt", "null"),
    ("background", "false"),
    ("truncation", "\"disabled\""),
    ("context_management", "[]"),
];

/// A tool as the client knows it. The model knows only functions, each by one name.
struct Declared {
    name: String,
    namespace: Option<String>,
    /// It takes free text, which the model gives as the argument `input`.
    is_custom: bool,
}

pub fn translate(body: &mut Fields, model: String, mut options: ReplyOptions) -> Outcome<Request> {
    body.refuse(&UNSUPPORTED)?;
    let echo = |name, default| Some(body.peek(name).clone()).filter(|value| !value.is_null()).unwrap_or(default);
    let head = json!({
        "id": new_id("resp_"), "object": "response", "created_at": jiff::Timestamp::now().as_second(), "model": model,
        "status": "in_progress", "output": [], "error": null, "incomplete_details": null, "store": false,
        "parallel_tool_calls": !options.single_call,
        "tools": echo("tools", json!([])), "tool_choice": echo("tool_choice", "auto".into()),
    });
    let mut declared = HashMap::new();
    read_tools(body, None, &mut options.template.tools, &mut declared)?;
    options.tool_choice = request::tool_choice(body)?;
    options.thinking = request::effort(&mut body.object("reasoning")?, "effort")?.unwrap_or(options.thinking);
    let mut text = body.object("text")?;
    text.refuse(&[("verbosity", "\"medium\"")])?;
    options.schema = request::schema(text.object("format")?)?;
    let wants_odds =
        body.or_default::<Vec<String>>("include")?.iter().any(|part| part == "message.output_text.logprobs");
    options.log_probabilities = wants_odds.then_some(body.or_default("top_logprobs")?);

    let mut history = History::default();
    history.say(Role::System, &history::content(body, "instructions")?);
    if let Some(text) = body.if_text("input") {
        history.say(Role::User, &text);
    }
    for mut item in body.objects("input")? {
        read_item(&mut item, &mut history)?;
    }
    let writer = Box::new(Response { head, declared, output: Vec::new(), open: None, sequence: 0 });
    Ok(Request { prompt: Prompt::Messages(history.finish()), options, writer })
}

fn read_tools(
    owner: &mut Fields,
    namespace: Option<&str>,
    tools: &mut Vec<Value>,
    declared: &mut HashMap<String, Declared>,
) -> Outcome<()> {
    for mut fields in owner.objects("tools")? {
        let is_custom = match fields.kind() {
            "function" => false,
            "custom" => true,
            "namespace" => {
                let name: String = fields.required("name")?;
                read_tools(&mut fields, Some(&name), tools, declared)?;
                continue;
            }
            _hosted => continue,
        };
        let name = fields.peek("name").as_str().unwrap_or_default().to_owned();
        let (mut tool, known_as) = (request::tool(&mut fields, "parameters")?, qualified(namespace, &name));
        tool["function"]["name"] = known_as.as_str().into();
        if is_custom {
            let input =
                json!({"type": "string", "description": fields.object("format")?.or_default::<String>("definition")?});
            tool["function"]["parameters"] =
                json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
        }
        tools.push(tool);
        declared.insert(known_as, Declared { name, namespace: namespace.map(str::to_owned), is_custom });
    }
    Ok(())
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.to_owned(), |namespace| format!("{namespace}__{name}"))
}

fn read_item(item: &mut Fields, history: &mut History) -> Outcome<()> {
    match item.kind() {
        "" | "message" => history.message(item)?,
        "reasoning" => {
            let whole = history::content(item, "content")?;
            history.think(&if whole.is_empty() { history::content(item, "summary")? } else { whole });
        }
        "function_call" | "custom_tool_call" => {
            let ToolCall { name, arguments } = history::call_of(item)?;
            let name = qualified(item.if_text("namespace").as_deref(), &name);
            let input = item.if_text("input").map(|input| Map::from_iter([("input".into(), input.into())]));
            history.call(item.required("call_id")?, ToolCall { name, arguments: input.unwrap_or(arguments) });
        }
        "function_call_output" | "custom_tool_call_output" => {
            history.result(&item.required::<String>("call_id")?, history::content(item, "output")?);
        }
        hosted if hosted.ends_with("_call") => {}
        _ => return Err(item.unknown_kind()),
    }
    Ok(())
}

struct Response {
    head: Value,
    declared: HashMap<String, Declared>,
    output: Vec<Value>,
    open: Option<Passage>,
    sequence: usize,
}

/// An item of reasoning or text that is still being written.
struct Passage {
    id: String,
    is_reasoning: bool,
    text: String,
    odds: Vec<Value>,
}

impl Passage {
    fn kind(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(&self) -> Value {
        match self.is_reasoning {
            true => json!({"type": self.kind(), "text": self.text}),
            false => json!({"type": self.kind(), "text": self.text, "annotations": [], "logprobs": self.odds}),
        }
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        match self.is_reasoning {
            true => json!({"type": "reasoning", "id": self.id, "status": status, "summary": [], "content": content}),
            false => {
                json!({"type": "message", "id": self.id, "status": status, "role": "assistant", "content": content})
            }
        }
    }
}

impl Response {
    fn event(&mut self, kind: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) = (format!("response.{kind}").into(), self.sequence.into());
        self.sequence += 1;
        fields
    }

    fn item_event(&mut self, stage: &str, item: &Value) -> Value {
        self.event(&format!("output_item.{stage}"), json!({"output_index": self.output.len(), "item": item}))
    }

    fn part_event(&mut self, kind: &str, id: &str, mut fields: Value) -> Value {
        (fields["item_id"], fields["output_index"]) = (id.into(), self.output.len().into());
        fields["content_index"] = 0.into();
        self.event(kind, fields)
    }

    fn write(&mut self, is_reasoning: bool, text: String, odds: Vec<Value>) -> Frames {
        let mut frames = Vec::new();
        let mut passage = self.open.take_if(|open| open.is_reasoning == is_reasoning).unwrap_or_else(|| {
            frames = self.close("completed");
            let id = new_id(if is_reasoning { "rs_" } else { "msg_" });
            let passage = Passage { id, is_reasoning, text: String::new(), odds: Vec::new() };
            frames.push(self.item_event("added", &passage.item("in_progress", &[])));
            frames.push(self.part_event("content_part.added", &passage.id, json!({"part": passage.part()})));
            passage
        });
        let delta = json!({"delta": text, "logprobs": odds});
        frames.push(self.part_event(&format!("{}.delta", passage.kind()), &passage.id, delta));
        passage.text += &text;
        passage.odds.extend(odds);
        self.open = Some(passage);
        frames
    }

    fn close(&mut self, status: &str) -> Frames {
        let Some(passage) = self.open.take() else { return Vec::new() };
        let (item, text) =
            (passage.item(status, &[passage.part()]), json!({"text": passage.text, "logprobs": passage.odds}));
        let frames = vec![
            self.part_event(&format!("{}.done", passage.kind()), &passage.id, text),
            self.part_event("content_part.done", &passage.id, json!({"part": passage.part()})),
            self.item_event("done", &item),
        ];
        self.output.push(item);
        frames
    }

    fn call(&mut self, call: ToolCall) -> Frames {
        let (id, declared) = (new_id("fc_"), self.declared.get(&call.name));
        let arguments = Value::from(call.arguments);
        let (kind, events, key, text) = match arguments["input"].as_str() {
            Some(input) if declared.is_some_and(|tool| tool.is_custom) => {
                ("custom_tool_call", "custom_tool_call_input", "input", input.to_owned())
            }
            _ => ("function_call", "function_call_arguments", "arguments", arguments.to_string()),
        };
        let name = declared.map_or(&call.name, |tool| &tool.name);
        let mut item =
            json!({"type": kind, "id": id, "call_id": new_id("call_"), "name": name, "status": "in_progress", key: ""});
        if let Some(namespace) = declared.and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        let mut frames = self.close("completed");
        frames.push(self.item_event("added", &item));
        frames.push(self.part_event(&format!("{events}.delta"), &id, json!({"delta": text})));
        frames.push(self.part_event(&format!("{events}.done"), &id, json!({key: text, "name": item["name"]})));
        (item[key], item["status"]) = (text.into(), "completed".into());
        frames.push(self.item_event("done", &item));
        self.output.push(item);
        frames
    }

    fn object(&self, status: &str) -> Value {
        let mut response = self.head.clone();
        (response["status"], response["output"]) = (status.into(), self.output.clone().into());
        response
    }
}

impl Writer for Response {
    fn start(&mut self, _: &Counts) -> Frames {
        vec![self.event("created", json!({"response": self.head})), self.keep_alive()]
    }

    fn push(&mut self, piece: Piece, _: &Counts) -> Frames {
        match piece {
            Piece::Reasoning(text) => self.write(true, text, Vec::new()),
            Piece::Text(text, odds) => self.write(false, text, odds),
            Piece::Call(call) => self.call(call),
        }
    }

    /// An event, since a client may time out on comments.
    fn keep_alive(&mut self) -> Value {
        self.event("in_progress", json!({"response": self.head}))
    }

    fn finish(&mut self, summary: &Summary) -> (Frames, Value) {
        let is_cut = matches!(summary.reason, EndReason::MaxTokens | EndReason::ContextFull);
        let status = if is_cut { "incomplete" } else { "completed" };
        let mut frames = self.close(status);
        let (mut response, counts) = (self.object(status), summary.counts);
        response["incomplete_details"] = is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        response["usage"] = json!({
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.reused, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.generated,
        });
        frames.push(self.event(status, json!({"response": response})));
        (frames, response)
    }

    fn fail(&mut self, failure: &Failure) -> Value {
        let (mut response, body) = (self.object("failed"), failure.body(Dialect::OpenAi));
        let code = body["error"]["code"].as_str().unwrap_or("server_error");
        response["error"] = json!({"code": code, "message": body["error"]["message"]});
        self.event("failed", json!({"response": response}))
    }

    fn streams_overflow(&self) -> bool {
        true
    }
}
