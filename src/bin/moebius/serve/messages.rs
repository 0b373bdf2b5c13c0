//! Anthropic's `/v1/messages`.

use moebius::{Counts, EndReason, ReplyOptions, Role, Summary, Thinking, ToolCall, ToolChoice};
use serde_json::{Value, json};

use super::failure::{Dialect, Failure, Outcome};
use super::fields::Fields;
use super::history::{self, History};
use super::relay::{Frames, Piece, Writer, new_id};
use super::request::{self, Prompt, Request};

pub fn translate(body: &mut Fields, model: String, mut options: ReplyOptions) -> Outcome<Request> {
    body.refuse(&[("container", "null")])?;
    for mut tool in body.objects("tools")? {
        // Any other type is one of Anthropic's own tools, which comes without a schema.
        if matches!(tool.kind(), "" | "custom") {
            options.template.tools.push(request::tool(&mut tool, "input_schema")?);
        }
    }
    let mut choice = body.object("tool_choice")?;
    options.single_call = choice.or_default("disable_parallel_tool_use")?;
    options.tool_choice = match choice.kind() {
        "" | "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.required("name")?),
        _ => return Err(choice.unknown_kind()),
    };
    let (mut output, mut thinking) = (body.object("output_config")?, body.object("thinking")?);
    options.schema = request::schema(output.object("format")?)?.or(request::schema(body.object("output_format")?)?);
    options.thinking = match thinking.kind() {
        "" | "adaptive" => request::effort(&mut output, "effort")?.unwrap_or(options.thinking),
        "disabled" => Thinking::Off,
        "enabled" => Thinking::Budget(thinking.required("budget_tokens")?),
        _ => return Err(thinking.unknown_kind()),
    };

    let mut history = History::default();
    history.say(Role::System, &history::content(body, "system")?);
    for mut message in body.objects("messages")? {
        read_message(&mut message, &mut history)?;
    }
    let head = json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model});
    let writer = Box::new(Message { head, blocks: Vec::new() });
    Ok(Request { prompt: Prompt::Messages(history.finish()), options, writer })
}

/// For a reply, as opposed to a count of tokens.
pub fn translate_turn(body: &mut Fields, model: String, options: ReplyOptions) -> Outcome<Request> {
    if body.peek("messages").as_array().and_then(|all| all.last()).is_some_and(|last| last["role"] == "assistant") {
        return Err(body.invalid("messages", "continuing an assistant's message (prefill) is not supported"));
    }
    translate(body, model, options)
}

fn read_message(message: &mut Fields, history: &mut History) -> Outcome<()> {
    if message.peek("content").is_string() {
        return history.message(message);
    }
    let role = history::role(message)?;
    for mut block in message.objects("content")? {
        match block.kind() {
            "thinking" => history.think(&block.required::<String>("thinking")?),
            "tool_use" => {
                let call = ToolCall { name: block.required("name")?, arguments: block.or_default("input")? };
                history.call(block.required("id")?, call);
            }
            "tool_result" => {
                let label = if block.or_default("is_error")? { "Error: " } else { "" };
                let text = label.to_owned() + &history::content(&mut block, "content")?;
                history.result(&block.required::<String>("tool_use_id")?, text);
            }
            // What only Anthropic's servers can read or did run.
            kind if ["redacted_thinking", "server_tool_use"].contains(&kind) || kind.ends_with("_tool_result") => {}
            _ => history.say(role, &history::part(&mut block)?),
        }
    }
    Ok(())
}

struct Message {
    head: Value,
    /// The last is still open.
    blocks: Vec<Value>,
}

impl Message {
    fn close(&self) -> Frames {
        Vec::from_iter(
            self.blocks.len().checked_sub(1).map(|index| json!({"type": "content_block_stop", "index": index})),
        )
    }

    fn object(&self, reason: Option<&str>, stop: Option<&str>, counts: &Counts) -> Value {
        let mut message = self.head.clone();
        (message["content"], message["usage"]) = (self.blocks.clone().into(), usage(counts));
        (message["stop_reason"], message["stop_sequence"]) = (reason.into(), stop.into());
        message
    }
}

impl Writer for Message {
    fn start(&mut self, counts: &Counts) -> Frames {
        vec![json!({"type": "message_start", "message": self.object(None, None, counts)})]
    }

    fn push(&mut self, piece: Piece, _: &Counts) -> Frames {
        let (empty, delta) = match &piece {
            Piece::Reasoning(text) => (
                json!({"type": "thinking", "thinking": "", "signature": ""}),
                json!({"type": "thinking_delta", "thinking": text}),
            ),
            Piece::Text(text, _) => (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text})),
            Piece::Call(call) => (
                json!({"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": {}}),
                json!({"type": "input_json_delta", "partial_json": json!(call.arguments).to_string()}),
            ),
        };
        let mut frames = Vec::new();
        if matches!(piece, Piece::Call(_)) || self.blocks.last().is_none_or(|last| last["type"] != empty["type"]) {
            frames = self.close();
            frames.push(json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": empty}));
            self.blocks.push(empty);
        }
        let index = self.blocks.len() - 1;
        let block = &mut self.blocks[index];
        match piece {
            Piece::Reasoning(text) => append(&mut block["thinking"], &text),
            Piece::Text(text, _) => append(&mut block["text"], &text),
            Piece::Call(call) => block["input"] = call.arguments.into(),
        }
        frames.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        frames
    }

    fn keep_alive(&mut self) -> Value {
        json!({"type": "ping"})
    }

    fn finish(&mut self, summary: &Summary) -> (Frames, Value) {
        let reason = match summary.reason {
            EndReason::ToolCalls => "tool_use",
            EndReason::StopString => "stop_sequence",
            EndReason::MaxTokens => "max_tokens",
            EndReason::ContextFull => "model_context_window_exceeded",
            _ => "end_turn",
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": summary.stop});
        let mut frames = self.close();
        frames.push(json!({"type": "message_delta", "delta": delta, "usage": usage(&summary.counts)}));
        frames.push(json!({"type": "message_stop"}));
        (frames, self.object(Some(reason), summary.stop.as_deref(), &summary.counts))
    }

    fn fail(&mut self, failure: &Failure) -> Value {
        failure.body(Dialect::Anthropic)
    }
}

fn append(text: &mut Value, more: &str) {
    if let Value::String(text) = text {
        text.push_str(more);
    }
}

/// Here the input does not include what came from the cache.
fn usage(counts: &Counts) -> Value {
    json!({
        "input_tokens": counts.prompt - counts.reused,
        "cache_read_input_tokens": counts.reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.generated,
    })
}
