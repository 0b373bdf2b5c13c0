//! What a caller can choose, and the defaults.

use std::path::PathBuf;

use crate::executor::Sampling;
use crate::gguf::Gguf;
use crate::text::ChatOptions;
use crate::{Error, Result, source};

/// How a model is found and loaded.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// The folder for downloads, imports and tuned tiles.
    pub cache: PathBuf,
    /// The most tokens in a chat. By default, and at most, what the model was trained for.
    pub context: Option<usize>,
    /// A folder of WGSL files to use in place of the built-in kernels.
    pub shaders: Option<PathBuf>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { cache: source::default_cache_dir(), context: None, shaders: None }
    }
}

/// How a reply is generated.
///
/// A sampling value left out comes from the file's `general.sampling` keys, or else is the default named here.
/// The logits are divided by the temperature; then top-k, top-p and min-p apply in that order.
#[derive(Clone, Debug, Default, PartialEq)]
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
    /// What the chat template takes besides the messages.
    pub template: ChatOptions,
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
        Ok(())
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
