//! What a caller can choose, and the defaults.

use std::path::PathBuf;
use std::str::FromStr;

use bytesize::ByteSize;
use serde_json::Value;

use crate::executor::{MAX_WINDOW, Sampling};
use crate::gguf::Gguf;
use crate::text::ChatOptions;
use crate::{Error, Result, source};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_LIKELIEST: usize = 20;

/// How a model is found and loaded.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// The folder for downloads, imports, tuned tiles and the record of which experts are used.
    pub cache: PathBuf,
    /// The most tokens in a chat; at most what the model was trained for. By default that, or all that fits the GPU.
    pub context: Option<usize>,
    /// The most bytes of GPU memory. By default the least of what the GPU allows, 60 % of RAM where the GPU shares
    /// that, and what is free at the load.
    pub memory: Option<u64>,
    /// Streams the experts through a cache of at most this size, even if they would fit. By default they stream only
    /// if they must, through all the memory that is left.
    pub expert_cache: Option<ExpertCache>,
    /// Cache-aware routing, while experts stream: those in the cache get this bonus on their router scores, after
    /// the first three ranks. [`MOCE_BONUS`](Self::MOCE_BONUS) is usual. It changes the output, so it is off by default.
    pub moce: Option<f32>,
    /// The most bytes of state to keep for later prompts. By default a quarter of the model's size, at most an eighth of
    /// the GPU's budget, and at least 256 MiB. The latest state is kept whatever its size.
    pub chat_memory: Option<u64>,
    /// Where the states of long prompts outlast the process. By default no chat reaches the disk.
    pub prompt_cache: Option<PromptCache>,
    /// Where the block that guesses tokens ahead comes from.
    pub mtp: Mtp,
    /// A folder of WGSL files to use in place of the built-in kernels.
    pub shaders: Option<PathBuf>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            cache: source::default_cache_dir(),
            context: None,
            memory: None,
            expert_cache: None,
            moce: None,
            chat_memory: None,
            prompt_cache: None,
            mtp: Mtp::Own,
            shaders: None,
        }
    }
}

impl LoadOptions {
    /// The usual value of [`moce`](Self::moce).
    pub const MOCE_BONUS: f32 = 0.85;
}

/// The size of the cache that experts stream through. It parses from a size such as `12GiB`, or from `35%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpertCache {
    /// This many bytes.
    Bytes(u64),
    /// This share of the model's experts: 0 to 100.
    Percent(f64),
}

impl FromStr for ExpertCache {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = match text.strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().map(Self::Percent),
            None => text.parse().ok().map(|ByteSize(bytes)| Self::Bytes(bytes)),
        };
        parsed
            .ok_or_else(|| Error::Input("the expert cache must be a size such as 12GiB, or a share such as 35%".into()))
    }
}

/// A folder of states, which only the user can read. Several models and processes may share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PromptCache {
    /// It is made if it is missing. Other files in it are left alone.
    pub folder: PathBuf,
    /// The most bytes of states in it.
    pub bytes: u64,
}

/// A hybrid Qwen's block for multi-token prediction. Without one, drafts come only from look-up in the context.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mtp {
    /// The one in the model's file, if that has one and it fits the device.
    #[default]
    Own,
    /// None, which saves its memory.
    Off,
    /// The one in this GGUF file.
    File(PathBuf),
}

/// How a reply is generated.
///
/// A sampling value left out comes from the file's `general.sampling` keys, or else is the default named here.
/// The logits are divided by the temperature; then top-k, top-p and min-p apply in that order.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyOptions {
    /// The most tokens to generate. By default only the context limits a reply.
    pub max_tokens: Option<usize>,
    /// 0 always picks the likeliest token. Default 0.7.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens; 0 keeps all. Default 40.
    pub top_k: Option<u32>,
    /// Keeps the fewest likeliest tokens whose probabilities reach this sum; 1 keeps all. Default 0.95.
    pub top_p: Option<f32>,
    /// Keeps tokens at least this share as likely as the likeliest; 0 keeps all. Default 0.05.
    pub min_p: Option<f32>,
    /// The same seed gives the same text on the same device. Random by default.
    pub seed: Option<u64>,
    /// Against tokens that have appeared already. None by default.
    pub penalties: Penalties,
    /// Token ids, each with a number to add to its logit. Negative infinity bans the token.
    pub logit_bias: Vec<(u32, f32)>,
    /// The answer ends before the first of these: at most 64, of 1 to 1,024 bytes each.
    pub stop: Vec<String>,
    /// Gives every token its [`Odds`](crate::Odds), with this many of the likeliest: 0 to 20.
    pub log_probabilities: Option<usize>,
    /// A JSON schema that the answer must follow. Reasoning and tool calls stay free.
    pub schema: Option<Value>,
    /// How much a model that reasons may do so.
    pub thinking: Thinking,
    /// What the chat template takes besides the messages: the tools, and its own variables.
    pub template: ChatOptions,
    /// Whether the model must call one of the tools.
    pub tool_choice: ToolChoice,
    /// Ends the reply with its first tool call.
    pub single_call: bool,
    /// Whether tokens are guessed ahead. That changes the speed, and never the text.
    pub drafting: Drafting,
    /// Whether to start from the state of an earlier prompt, and keep this one's. Default true.
    pub reuse: bool,
}

impl Default for ReplyOptions {
    fn default() -> Self {
        Self {
            max_tokens: None,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            seed: None,
            penalties: Penalties::default(),
            logit_bias: Vec::new(),
            stop: Vec::new(),
            log_probabilities: None,
            schema: None,
            thinking: Thinking::Default,
            template: ChatOptions::default(),
            tool_choice: ToolChoice::Auto,
            single_call: false,
            drafting: Drafting::Auto,
            reuse: true,
        }
    }
}

/// What makes tokens less likely to come again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides the positive logits, and multiplies the negative ones, of the latest 64 tokens. 1 is none.
    pub repetition: f32,
    /// Subtracted from the logit of each token that the reply has used.
    pub presence: f32,
    /// Subtracted from a token's logit for each time that the reply has used it.
    pub frequency: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

/// How much a model may reason before it answers. It parses from `on`, `off`, an [`Effort`] or a number of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    /// As the chat template has it.
    #[default]
    Default,
    /// Not at all.
    Off,
    /// As the model is told, if its template can tell it. Otherwise a budget of 1,024 or 4,096 tokens, or none.
    Effort(Effort),
    /// After this many tokens, the reasoning is closed for the model.
    Budget(usize),
}

/// How hard a model is to think.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// `low`
    Low,
    /// `medium`
    Medium,
    /// `high`
    High,
}

impl Thinking {
    pub(super) fn budget(self, takes_effort: bool) -> Option<usize> {
        match self {
            Self::Off => Some(0),
            Self::Budget(tokens) => Some(tokens),
            Self::Effort(Effort::Low) if !takes_effort => Some(1024),
            Self::Effort(Effort::Medium) if !takes_effort => Some(4096),
            _ => None,
        }
    }
}

impl FromStr for Thinking {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = |_| Error::Input("thinking must be on, off, low, medium, high or a number of tokens".into());
        Ok(match text {
            "on" => Self::Default,
            "off" => Self::Off,
            "low" => Self::Effort(Effort::Low),
            "medium" => Self::Effort(Effort::Medium),
            "high" => Self::Effort(Effort::High),
            tokens => Self::Budget(tokens.parse().map_err(unknown)?),
        })
    }
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is shown no tools.
    None,
    /// The reply is one call, with no reasoning before it.
    Required,
    /// As [`Required`](Self::Required), to the tool of this name.
    Named(String),
}

impl ToolChoice {
    pub(super) fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

/// How many tokens are guessed ahead. It parses from `auto`, `off` or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Drafting {
    /// As many as pay, by what is measured as the reply goes.
    #[default]
    Auto,
    /// None.
    Off,
    /// This many whenever there is a guess: 1 to 7.
    Fixed(usize),
}

impl FromStr for Drafting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = |_| Error::Input("drafts must be auto, off or a number of tokens".into());
        Ok(match text {
            "auto" => Self::Auto,
            "off" => Self::Off,
            length => Self::Fixed(length.parse().map_err(unknown)?),
        })
    }
}

impl ReplyOptions {
    /// Checks the values that are set. Generating does so too; this needs no model.
    ///
    /// # Errors
    /// Names the value that is out of range.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, f32::MAX, "a finite number, 0 or more"),
            ("top-p", self.top_p, 1.0, "between 0 and 1"),
            ("min-p", self.min_p, 1.0, "between 0 and 1"),
        ];
        for (name, value, most, expected) in ranges {
            if let Some(value) = value.filter(|value| !(0.0..=most).contains(value)) {
                return Err(Error::Input(format!("{name} must be {expected}, but is {value}")));
            }
        }
        let Penalties { repetition, presence, frequency } = self.penalties;
        let rules = [
            (repetition > 0.0 && repetition.is_finite(), "the repetition penalty must be finite and above 0".into()),
            (presence.is_finite() && frequency.is_finite(), "presence and frequency penalties must be finite".into()),
            (self.logit_bias.iter().all(|(_, bias)| !bias.is_nan()), "a logit bias must be a number".into()),
            (self.stop.len() <= MAX_STOPS, format!("there may be at most {MAX_STOPS} stop strings")),
            (
                self.stop.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())),
                format!("a stop string must have 1 to {MAX_STOP_BYTES} bytes"),
            ),
            (
                self.log_probabilities.is_none_or(|count| count <= MAX_LIKELIEST),
                format!("log-probabilities are given for at most {MAX_LIKELIEST} of the likeliest tokens"),
            ),
            (
                !matches!(self.drafting, Drafting::Fixed(0 | MAX_WINDOW..)),
                format!("a draft must have 1 to {} tokens", MAX_WINDOW - 1),
            ),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(Error::Input(rule)))
    }

    /// A call that is forced leaves no room for reasoning.
    pub(super) fn thinking(&self) -> Thinking {
        if self.tool_choice.is_forced() { Thinking::Off } else { self.thinking }
    }

    /// The template's options, with what the others imply. Variables that the caller has set stay.
    pub(super) fn for_template(&self) -> ChatOptions {
        let mut options = self.template.clone();
        if self.tool_choice == ToolChoice::None {
            options.tools.clear();
        }
        let (is_on, effort) = match self.thinking() {
            Thinking::Default => return options,
            Thinking::Off | Thinking::Budget(0) => (false, "low"),
            Thinking::Effort(Effort::Low) => (true, "low"),
            Thinking::Effort(Effort::Medium) | Thinking::Budget(_) => (true, "medium"),
            Thinking::Effort(Effort::High) => (true, "high"),
        };
        options.variables.entry("enable_thinking").or_insert(is_on.into());
        options.variables.entry("reasoning_effort").or_insert(effort.into());
        options
    }

    pub(super) fn sampling(&self, gguf: &Gguf) -> Result<Sampling> {
        self.check()?;
        let or_key = |value: Option<f32>, key| value.map_or_else(|| gguf.optional(key), |value| Ok(Some(value)));
        let merged = Self {
            temperature: or_key(self.temperature, "general.sampling.temp")?,
            top_p: or_key(self.top_p, "general.sampling.top_p")?,
            min_p: or_key(self.min_p, "general.sampling.min_p")?,
            ..Self::default()
        };
        merged.check().map_err(|error| gguf.error(format!("in general.sampling, {error}")))?;
        let top_k = match self.top_k {
            Some(top_k) => top_k,
            // Files write -1 as well as 0 for no limit.
            None => gguf.optional("general.sampling.top_k")?.map_or(40, |top_k: i32| top_k.max(0) as u32),
        };
        Ok(Sampling {
            temperature: merged.temperature.unwrap_or(0.7),
            top_k,
            top_p: merged.top_p.unwrap_or(0.95),
            min_p: merged.min_p.unwrap_or(0.05),
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        })
    }
}
