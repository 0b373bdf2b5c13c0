//! A model's chat template: messages in, a prompt out.

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::calls::CallFormat;
use super::meter::Program;
use super::quote::{Quoter, Unquoted};
use super::reply::Markup;
use super::tokenizer::token_in_role;
use super::{ChatOptions, Message, ReplyParser, Role, Tokenizer, jinja};
use crate::gguf::Gguf;
use crate::{Error, Result};

/// Lays a conversation out as the model was trained to read it.
pub struct Template {
    jinja: Environment<'static>,
    source: String,
    markup: Markup,
    pub(super) calls: Option<CallFormat>,
    /// Whether the model is told how hard to think.
    pub(crate) takes_effort: bool,
    /// Whether a system message after the first turn reaches the prompt. Some templates refuse or drop it.
    keeps_late_system: bool,
}

impl Template {
    /// Compiles the file's template.
    ///
    /// # Errors
    /// If the file has no template, or its syntax is not supported.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let source = gguf.optional::<&str>("tokenizer.chat_template")?.filter(|source| !source.trim().is_empty());
        let source =
            source.ok_or_else(|| gguf.error("has no chat template; use raw mode (--raw) to continue a text"))?;
        let mut jinja = jinja::environment().map_err(explain)?;
        let source = &jinja::respell(&jinja, source);
        Program::compile(&jinja, source).map_err(explain)?;
        let tokens: Vec<&str> = gguf.optional("tokenizer.ggml.tokens")?.unwrap_or_default();
        for (variable, role) in [("bos_token", "bos"), ("eos_token", "eos")] {
            if let Some(id) = token_in_role(gguf, role, tokens.len())? {
                jinja.add_global(variable, tokens[id as usize].to_owned());
            }
        }

        let mut template = Self {
            jinja,
            source: source.clone(),
            markup: Markup::of_template(source),
            calls: CallFormat::of_template(source),
            takes_effort: source.contains("reasoning_effort"),
            keeps_late_system: true,
        };
        let late = "A late instruction.";
        let probe = [Message::user("a"), Message::assistant("b"), Message::system(late), Message::user("c")];
        template.keeps_late_system = template.render(&probe, &ChatOptions::default()).is_ok_and(|p| p.contains(late));
        Ok(template)
    }

    /// The prompt for the assistant's next turn, as text to read. In it the messages can no longer be told
    /// from the markup, so a model is given [`encode`](Self::encode)'s ids instead.
    ///
    /// # Errors
    /// If there are no messages, or the template refuses them, fails or does not finish.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        Ok(self.run(messages, options, &Quoter::default())?.text)
    }

    /// The prompt for the assistant's next turn. Only the template's own text becomes markers.
    /// If the file asks for a BOS token and the template writes none, it is added.
    ///
    /// # Errors
    /// As for [`render`](Self::render).
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let prompt = self.run(messages, options, &Quoter::new(&tokenizer.markers))?;
        Ok(tokenizer.encode_marked_prompt(&prompt.text, prompt.own_markers(&tokenizer.markers)))
    }

    /// A parser for the reply to `prompt`, which came from [`encode`](Self::encode).
    pub fn reply_parser<'a>(&self, tokenizer: &'a Tokenizer, prompt: &[u32]) -> ReplyParser<'a> {
        ReplyParser::new(self.markup, self.calls, tokenizer, prompt)
    }

    fn run(&self, messages: &[Message], options: &ChatOptions, quoter: &Quoter) -> Result<Unquoted> {
        if messages.is_empty() {
            return Err(Error::Input("a chat needs at least one message".into()));
        }
        let context = self.context(messages, options, quoter);
        let size = context.to_string().len();
        let mut jinja = self.jinja.clone();
        jinja.set_fuel(Some(fuel(size, messages.len())));
        let program = Program::compile(&jinja, &self.source).map_err(explain)?;
        let prompt = program.render(&jinja, Serde(&context).into()).map_err(explain)?;
        let limit = (1 << 20) + 16 * size;
        if prompt.len() > limit {
            return Err(Error::Template(format!("its output exceeds the limit of {limit} bytes for these messages")));
        }
        Ok(Unquoted::new(&prompt))
    }

    /// The variables that transformers passes.
    fn context(&self, messages: &[Message], options: &ChatOptions, quoter: &Quoter) -> Value {
        let (moved, kept): (Vec<_>, Vec<_>) =
            messages.iter().partition(|message| message.role == Role::System && !self.keeps_late_system);
        let moved: Vec<_> = moved.iter().map(|message| message.content.as_str()).collect();
        let opening = (!moved.is_empty()).then(|| Message::system(moved.join("\n\n")));

        let mut context = json!({"add_generation_prompt": true, "tools": null, "documents": null});
        for (name, value) in &options.variables {
            context[name] = quoter.json(value);
        }
        context["messages"] = opening.iter().chain(kept).map(|message| message_json(message, quoter)).collect();
        if !options.tools.is_empty() {
            context["tools"] = options.tools.iter().map(|tool| quoter.json(tool)).collect();
        }
        context
    }
}

/// Empty fields are left out, because templates test for their presence.
fn message_json(message: &Message, quoter: &Quoter) -> Value {
    let mut object = json!({"role": message.role, "content": quoter.text(&message.content)});
    if !message.reasoning.is_empty() {
        // Qwen's name for it, and gpt-oss's.
        for key in ["reasoning_content", "thinking"] {
            object[key] = quoter.text(&message.reasoning).into();
        }
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            let function = json!({"name": quoter.text(&call.name), "arguments": quoter.object(&call.arguments)});
            json!({"type": "function", "function": function})
        });
        object["tool_calls"] = calls.collect();
    }
    object
}

/// The budget of a render. A unit pays for one instruction or 64 bytes, so it bounds both time and memory.
fn fuel(input_bytes: usize, messages: usize) -> u64 {
    // gpt-oss's template looks through all later messages at every tool call.
    let per_message = 2000 + 32 * messages.min(4096) as u64;
    1_000_000 + input_bytes as u64 + per_message * messages as u64
}

fn explain(error: minijinja::Error) -> Error {
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => "stopped, because it takes far more time or memory than these messages need".into(),
        _ => Unquoted::new(&error.to_string()).text,
    })
}
