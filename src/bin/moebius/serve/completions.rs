//! OpenAI's `/v1/chat/completions` and `/v1/completions`.

use moebius::{Counts, EndReason, ReplyOptions, Summary};
use serde_json::{Map, Value, json};

use super::failure::{Dialect, Failure, Outcome};
use super::fields::Fields;
use super::history::{self, History};
use super::relay::{Frames, Piece, Writer, new_id};
use super::request::{self, Prompt, Request};

pub fn chat(body: &mut Fields, model: String, mut options: ReplyOptions) -> Outcome<Request> {
    let unsupported =
        [("audio", "null"), ("modalities", "[\"text\"]"), ("functions", "[]"), ("verbosity", "\"medium\"")];
    body.refuse(&unsupported)?;
    for mut tool in body.objects("tools")? {
        match tool.kind() {
            "function" => options.template.tools.push(request::tool(&mut tool.object("function")?, "parameters")?),
            "custom" | "" => return Err(tool.unknown_kind()),
            _hosted => {}
        }
    }
    options.tool_choice = request::tool_choice(body)?;
    options.thinking = request::effort(body, "reasoning_effort")?.unwrap_or(options.thinking);
    options.schema = request::schema(body.object("response_format")?)?;
    options.log_probabilities = body.or_default::<bool>("logprobs")?.then_some(body.or_default("top_logprobs")?);

    let mut history = History::default();
    for mut message in body.objects("messages")? {
        if message.peek("role") == "tool" {
            let id: String = message.or_default("tool_call_id")?;
            history.result(&id, history::content(&mut message, "content")?);
            continue;
        }
        history.message(&mut message)?;
        if let Some(thought) = message.if_text("reasoning_content").or_else(|| message.if_text("reasoning")) {
            history.think(&thought);
        }
        for mut call in message.objects("tool_calls")? {
            history.call(call.or_default("id")?, history::call_of(&mut call.object("function")?)?);
        }
    }
    let writer = Box::new(Completion::new(body, model, true, &options)?);
    Ok(Request { prompt: Prompt::Messages(history.finish()), options, writer })
}

pub fn text(body: &mut Fields, model: String, mut options: ReplyOptions) -> Outcome<Request> {
    body.refuse(&[("echo", "false"), ("suffix", "\"\"")])?;
    options.log_probabilities = body.optional("logprobs")?;
    options.max_tokens = options.max_tokens.or(Some(16));
    options.schema = request::schema(body.object("response_format")?)?;
    let prompt = match body.required("prompt")? {
        Value::Array(mut prompts) if prompts.len() == 1 && !prompts[0].is_number() => prompts.remove(0),
        prompt => prompt,
    };
    let refuse = |_| body.invalid("prompt", "must be one string or one list of token ids");
    let prompt = match prompt {
        Value::String(text) => Prompt::Text(text),
        ids => Prompt::Ids(serde_json::from_value(ids).map_err(refuse)?),
    };
    Ok(Request { prompt, writer: Box::new(Completion::new(body, model, false, &options)?), options })
}

struct Completion {
    /// What every chunk repeats.
    head: Value,
    is_chat: bool,
    ends_with_usage: bool,
    always_has_usage: bool,
    calls: Vec<Value>,
    odds: Option<Vec<Value>>,
    /// Characters in the tokens of `odds`.
    offset: usize,
}

impl Completion {
    fn new(body: &mut Fields, model: String, is_chat: bool, options: &ReplyOptions) -> Outcome<Self> {
        let (prefix, object) =
            if is_chat { ("chatcmpl-", "chat.completion.chunk") } else { ("cmpl-", "text_completion") };
        let created = jiff::Timestamp::now().as_second();
        let mut stream = body.object("stream_options")?;
        Ok(Self {
            head: json!({"id": new_id(prefix), "object": object, "created": created, "model": model}),
            is_chat,
            ends_with_usage: stream.or_default("include_usage")?,
            always_has_usage: stream.or_default("continuous_usage_stats")?,
            calls: Vec::new(),
            odds: options.log_probabilities.map(|_| Vec::new()),
            offset: 0,
        })
    }

    /// `key` is where a chat's `message` goes. A text completion takes only its content.
    fn object(&self, key: &str, message: Value, logprobs: Value, reason: Option<&str>) -> Value {
        let mut choice = json!({"index": 0, "logprobs": logprobs, "finish_reason": reason});
        match self.is_chat {
            true => choice[key] = message,
            false => choice["text"] = message["content"].as_str().unwrap_or_default().into(),
        }
        let mut object = self.head.clone();
        object["choices"] = json!([choice]);
        object
    }

    fn logprobs(&self, odds: &[Value], mut offset: usize) -> Value {
        match (&self.odds, self.is_chat) {
            (None, _) => return Value::Null,
            (_, true) => return json!({"content": odds}),
            _ => {}
        }
        let column = |key| Value::from_iter(odds.iter().map(|entry| entry[key].clone()));
        let likeliest = odds.iter().map(|entry| {
            let entries = entry["top_logprobs"].as_array().into_iter().flatten();
            Map::from_iter(entries.map(|other| (spelling(other).to_owned(), other["logprob"].clone())))
        });
        let offsets = odds.iter().map(|entry| {
            let start = offset;
            offset += spelling(entry).chars().count();
            start
        });
        let (likeliest, offsets) = (Value::from_iter(likeliest), Value::from_iter(offsets));
        json!({"tokens": column("token"), "token_logprobs": column("logprob"), "top_logprobs": likeliest, "text_offset": offsets})
    }
}

impl Writer for Completion {
    fn start(&mut self, _: &Counts) -> Frames {
        vec![self.object("delta", json!({"role": "assistant", "content": ""}), Value::Null, None)]
    }

    fn push(&mut self, piece: Piece, counts: &Counts) -> Frames {
        let (delta, logprobs) = match piece {
            Piece::Reasoning(text) => (json!({"reasoning_content": text}), Value::Null),
            Piece::Text(text, odds) => {
                let logprobs = self.logprobs(&odds, self.offset);
                self.offset += odds.iter().map(|entry| spelling(entry).chars().count()).sum::<usize>();
                if let Some(all) = &mut self.odds {
                    all.extend(odds);
                }
                (json!({"content": text}), logprobs)
            }
            Piece::Call(call) => {
                let function = json!({"name": call.name, "arguments": Value::from(call.arguments).to_string()});
                let mut call = json!({"id": new_id("call_"), "type": "function", "function": function});
                self.calls.push(call.clone());
                call["index"] = (self.calls.len() - 1).into();
                (json!({"tool_calls": [call]}), Value::Null)
            }
        };
        let mut chunk = self.object("delta", delta, logprobs, None);
        if self.always_has_usage {
            chunk["usage"] = usage(counts);
        }
        vec![chunk]
    }

    fn keep_alive(&mut self) -> Value {
        Value::Null
    }

    fn finish(&mut self, summary: &Summary) -> (Frames, Value) {
        let reason = Some(match summary.reason {
            EndReason::ToolCalls => "tool_calls",
            EndReason::MaxTokens | EndReason::ContextFull => "length",
            _ => "stop",
        });
        let mut frames = vec![self.object("delta", json!({}), Value::Null, reason)];
        if self.ends_with_usage {
            let mut chunk = self.head.clone();
            (chunk["choices"], chunk["usage"]) = (json!([]), usage(&summary.counts));
            frames.push(chunk);
        }
        frames.push("[DONE]".into());

        let content = Some(&summary.message.content).filter(|text| !text.is_empty() || self.calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content});
        if !summary.message.reasoning.is_empty() {
            message["reasoning_content"] = summary.message.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.clone().into();
        }
        let mut whole =
            self.object("message", message, self.logprobs(self.odds.as_deref().unwrap_or_default(), 0), reason);
        whole["usage"] = usage(&summary.counts);
        if self.is_chat {
            whole["object"] = "chat.completion".into();
        }
        (frames, whole)
    }

    fn fail(&mut self, failure: &Failure) -> Value {
        failure.body(Dialect::OpenAi)
    }
}

fn spelling(entry: &Value) -> &str {
    entry["token"].as_str().unwrap_or_default()
}

fn usage(counts: &Counts) -> Value {
    json!({
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.generated,
        "total_tokens": counts.prompt + counts.generated,
        "prompt_tokens_details": {"cached_tokens": counts.reused},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    })
}
