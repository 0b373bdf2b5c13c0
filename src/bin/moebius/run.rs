//! `moebius run`: one reply, or a chat in the terminal.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use moebius::{Chat, Counts, EndReason, Error, Event, LoadOptions, Message, Reply, ReplyOptions, Summary};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::Result;
use crate::input::{self, Piped};
use crate::setup::{ModelName, Sampling, Setup, load};
use crate::terminal::{bar, note, say, streamed};

const SAMPLE_PROMPT: &str = "In two sentences, what is a mixture-of-experts language model?";

/// Set by Ctrl-C during a chat's reply.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(Args, Default, PartialEq)]
pub struct Run {
    #[command(flatten)]
    model: ModelName,
    /// Answer this and end; piped input is added after it
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Wait for piped input however long it takes to begin
    #[arg(long)]
    stdin: bool,
    /// Instructions for the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the text, with no chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// The most tokens in the chat [default: what the model was trained for, or all that fits]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    context: Option<usize>,
    /// End a reply before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Hold the answers to the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    #[command(flatten)]
    sampling: Sampling,
}

impl Run {
    pub fn execute(self, setup: &Setup) -> Result {
        let (stop, schema) = (self.stop.clone(), self.schema.as_deref().map(read_schema).transpose()?);
        let options = ReplyOptions { max_tokens: self.max_tokens, stop, schema, ..self.sampling.options()? };
        options.check()?;
        let piped = Piped::watch();
        let (device, file) = setup.open(&self.model)?;
        // These can fail, which should not wait for the weights.
        file.check_tokenizer()?;
        if !self.raw {
            file.template()?;
        }
        let model = load(file, &device, &LoadOptions { context: self.context, ..setup.options_for(&options) })?;
        let messages = self.system.iter().map(Message::system).collect();
        let mut session = Session { chat: model.chat(), messages, options, raw: self.raw, device: device.to_string() };
        match self.whole_prompt(piped)? {
            Some(prompt) => session.turn(&prompt),
            None => session.converse(),
        }
    }

    /// `None` if the prompts are to be typed.
    fn whole_prompt(&self, piped: Option<Piped>) -> Result<Option<String>> {
        let Some(piped) = piped else { return Ok(self.prompt.clone()) };
        let piped = piped.read(self.stdin || self.prompt.is_none())?.replace("\r\n", "\n");
        let piped = if self.raw { &piped } else { piped.trim_end() };
        Ok(Some(match (self.prompt.as_deref(), piped) {
            (None, "") => {
                note!("No prompt was given, so here is a sample: {SAMPLE_PROMPT}");
                SAMPLE_PROMPT.into()
            }
            (Some(text), "") | (None | Some(""), text) => text.into(),
            (Some(prompt), piped) => format!("{prompt}\n\n{piped}"),
        }))
    }
}

fn read_schema(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&input::file(path)?).map_err(|cause| format!("{}: {cause}", path.display()).into())
}

struct Session {
    chat: Chat,
    messages: Vec<Message>,
    options: ReplyOptions,
    raw: bool,
    device: String,
}

impl Session {
    fn converse(&mut self) -> Result {
        ctrlc::set_handler(|| {
            // A second press means that the first was not heard.
            if INTERRUPTED.swap(true, Ordering::Relaxed) {
                process::exit(130);
            }
        })?;
        // The line editor writes to the terminal, so that redirected output holds only the replies.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let mut editor = DefaultEditor::with_config(config)?;
        note!("Ctrl-C stops a reply, /clear starts a new chat, and /exit or Ctrl-D leaves.");
        let opening = self.messages.len();
        let mut was_interrupted = false;
        loop {
            let line = match editor.readline("> ") {
                Err(ReadlineError::Interrupted) if !was_interrupted => {
                    was_interrupted = true;
                    note!("Press Ctrl-C again to leave.");
                    continue;
                }
                Err(ReadlineError::Interrupted | ReadlineError::Eof) => return Ok(()),
                line => line?,
            };
            was_interrupted = false;
            INTERRUPTED.store(false, Ordering::Relaxed);
            match line.trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => self.messages.truncate(opening),
                _ => self.turn(&line).or_else(|error| {
                    match error.downcast_ref() {
                        Some(Error::ContextOverflow { .. }) => note!("error: {error}; /clear starts a new chat"),
                        Some(Error::Template(_) | Error::NotFinite(_)) => note!("error: {error}"),
                        _ => return Err(error),
                    }
                    Ok(())
                })?,
            }
        }
    }

    /// A turn that fails leaves the conversation as it was.
    fn turn(&mut self, prompt: &str) -> Result {
        let mut messages = self.messages.clone();
        let reply = if self.raw {
            self.chat.complete(prompt, &self.options)?
        } else {
            messages.push(Message::user(prompt));
            self.chat.reply(&messages, &self.options)?
        };
        let Summary { reason, counts, message, .. } = show(reply)?;
        note!("[{}{}; {}]", ending(reason), speeds(counts), self.device);
        if let Some(prompt) = counts.prompt_experts {
            let reply =
                counts.decode_experts.map_or(String::new(), |reply| format!("; for the reply: {}", streamed(reply)));
            note!("[experts for the prompt: {}{reply}]", streamed(prompt));
        }
        messages.push(message);
        self.messages = messages;
        Ok(())
    }
}

/// Streams the answer to standard output, and any reasoning to standard error.
fn show(mut reply: Reply) -> Result<Summary> {
    let (dim, plain) = if io::stderr().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let mut reading = None;
    let mut is_reasoning = false;
    loop {
        if INTERRUPTED.load(Ordering::Relaxed) {
            reply.stop();
        }
        let event = reply.next().expect("a reply's last item is its end or an error")?;
        if let Event::Progress(counts) = event {
            if counts.read < counts.prompt {
                let bar = reading.get_or_insert_with(|| bar("Reading the prompt", "{pos} of {len} tokens"));
                bar.set_length((counts.prompt - counts.reused) as u64);
                bar.set_position((counts.read - counts.reused) as u64);
            }
            continue;
        }
        reading = None;
        if let Event::Token(_) = event {
            continue;
        }
        if std::mem::replace(&mut is_reasoning, matches!(event, Event::Reasoning(_))) && !is_reasoning {
            note!("\n");
        }
        match event {
            Event::Reasoning(text) => _ = write!(io::stderr(), "{dim}{text}{plain}"),
            Event::Text(text) => {
                io::stdout().write_all(text.as_bytes())?;
                io::stdout().flush()?;
            }
            Event::End(summary) => {
                say!();
                return Ok(summary);
            }
            _ => {}
        }
    }
}

fn ending(reason: EndReason) -> &'static str {
    match reason {
        EndReason::MaxTokens => "reached the token limit; ",
        EndReason::ContextFull => "the context is full; ",
        EndReason::Stopped => "stopped; ",
        _ => "",
    }
}

fn speeds(counts: Counts) -> String {
    let rate = |tokens: usize, seconds: f64| match tokens {
        0 => String::new(),
        _ => format!(" at {:.1}/s", tokens as f64 / seconds),
    };
    let read = counts.read - counts.reused;
    let reused = if counts.reused > 0 { format!(", {} reused", counts.reused) } else { String::new() };
    let Counts { accepted, drafted, .. } = counts;
    let drafts = if drafted > 0 { format!(", {accepted} of {drafted} drafts right") } else { String::new() };
    format!(
        "prompt: {read} tokens{}{reused}; reply: {} tokens{}{drafts}",
        rate(read, counts.prompt_time.as_secs_f64()),
        counts.generated,
        rate(counts.generated.saturating_sub(1), counts.decode_time.as_secs_f64()),
    )
}
