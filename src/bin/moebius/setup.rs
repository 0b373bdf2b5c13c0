//! The arguments that several commands share, and opening what they name.

use std::env;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use moebius::{
    Device, DeviceChoice, Drafting, ExpertCache, LoadOptions, Model, ModelFile, Mtp, Penalties, PromptCache,
    ReplyOptions, Thinking,
};

use crate::Result;
use crate::terminal::{note, with_progress};

#[derive(Args, Default, PartialEq)]
pub struct ModelName {
    #[arg(help = format!(
        "A GGUF file, a folder, or a Hugging Face owner/repo[:QUANT] [default: {}]",
        moebius::DEFAULT_MODEL
    ))]
    model: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Every command")]
pub struct Setup {
    /// `cpu`, `gpu` (even a software one) or part of an adapter's name; `auto` takes a hardware GPU, else the CPU
    #[arg(long, global = true, default_value = "auto")]
    pub device: DeviceChoice,
    /// The folder for downloads, imports, checks and tuned tiles [default: $MOEBIUS_CACHE, else the user's cache]
    #[arg(long, global = true, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Keep the states of long prompts on disk, for later runs [default DIR: `prompts` in the cache]
    #[arg(long, global = true, value_name = "DIR")]
    prompt_cache: Option<Option<PathBuf>>,
    /// The most in the prompt cache
    #[arg(long, global = true, value_name = "SIZE", default_value = "8GiB")]
    prompt_cache_size: ByteSize,
    /// The most GPU memory, such as 12GiB [default: what the GPU allows, at most 60 % of shared RAM and what is free]
    #[arg(long, global = true, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Stream the experts through a cache of this size, such as 8GiB or 35% [default: only if they do not fit]
    #[arg(long, global = true, value_name = "SIZE|PERCENT")]
    expert_cache: Option<ExpertCache>,
    /// While experts stream, favour those in the cache; this changes the output [default BONUS: 0.85]
    #[arg(long, global = true, value_name = "BONUS", allow_negative_numbers = true)]
    moce: Option<Option<f32>>,
    /// The most state kept in memory for later prompts [default: a quarter of the model's size]
    #[arg(long, global = true, value_name = "SIZE")]
    chat_memory: Option<ByteSize>,
    /// A GGUF file with the model's MTP block, for drafts [default: the model's own]
    #[arg(long, global = true, value_name = "FILE")]
    mtp: Option<PathBuf>,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Sampling")]
pub struct Sampling {
    /// Divides the logits; 0 always picks the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<u32>,
    /// Keep the likeliest tokens whose probabilities reach P; 1 keeps all
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest; 0 keeps all
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// The same seed gives the same text
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    seed: Option<u64>,
    /// Divides the logits of the latest 64 tokens; 1 is none
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repeat_penalty: Option<f32>,
    /// Lowers the logit of each token that the reply has used
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Lowers a token's logit for each time that the reply has used it
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Reasoning: on, off, low, medium, high, or the most tokens of it
    #[arg(long, value_name = "HOW")]
    think: Option<Thinking>,
    /// Guess tokens ahead, which never changes the text: auto, off, or a fixed 1 to 7 [default: auto]
    #[arg(long, value_name = "HOW")]
    draft: Option<Drafting>,
}

impl Setup {
    pub fn options(&self) -> LoadOptions {
        let defaults = LoadOptions::default();
        let from_environment = env::var_os("MOEBIUS_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let cache = self.cache.clone().or(from_environment).unwrap_or(defaults.cache);
        let prompt_cache = self.prompt_cache.clone().map(|folder| PromptCache {
            folder: folder.unwrap_or_else(|| cache.join("prompts")),
            bytes: self.prompt_cache_size.0,
        });
        LoadOptions {
            cache,
            prompt_cache,
            memory: self.memory.map(|size| size.0),
            expert_cache: self.expert_cache,
            moce: self.moce.map(|bonus| bonus.unwrap_or(LoadOptions::MOCE_BONUS)),
            chat_memory: self.chat_memory.map(|size| size.0),
            mtp: self.mtp.clone().map_or(Mtp::Own, Mtp::File),
            ..defaults
        }
    }

    /// Without a draft block, if such replies would not use it.
    pub fn options_for(&self, replies: &ReplyOptions) -> LoadOptions {
        let options = self.options();
        LoadOptions { mtp: if replies.drafting == Drafting::Off { Mtp::Off } else { options.mtp }, ..options }
    }

    pub fn device(&self) -> Result<Device> {
        let device = Device::open(&self.device, &self.options())?;
        if let Some(cause) = device.fallback() {
            note!("No usable GPU, so running on the CPU: {cause}.");
        }
        Ok(device)
    }

    pub fn file(&self, name: &ModelName) -> Result<ModelFile> {
        with_progress(|progress| ModelFile::open(name.model.as_deref(), &self.options(), progress))
    }

    /// The device comes first, so that a wrong name costs no download.
    pub fn open(&self, name: &ModelName) -> Result<(Device, ModelFile)> {
        Ok((self.device()?, self.file(name)?))
    }
}

pub fn load(file: ModelFile, device: &Device, options: &LoadOptions) -> Result<Model> {
    let model = with_progress(|progress| Model::load(file, device, options, progress))?;
    match model.plan() {
        Some(plan) if plan.expert_cache.is_some() && options.moce.is_some() => {
            note!("Memory: {plan}; routing favours the cache, which changes the output.");
        }
        Some(plan) => note!("Memory: {plan}."),
        None if options.memory.is_some() || options.expert_cache.is_some() || options.moce.is_some() => {
            note!("The CPU reads the mapped file, so --memory, --expert-cache and --moce have no effect.");
        }
        None => {}
    }
    Ok(model)
}

impl Sampling {
    pub fn options(&self) -> Result<ReplyOptions> {
        let Self { temperature, top_k, top_p, min_p, seed, .. } = *self;
        let none = Penalties::default();
        let penalties = Penalties {
            repetition: self.repeat_penalty.unwrap_or(none.repetition),
            presence: self.presence_penalty.unwrap_or(none.presence),
            frequency: self.frequency_penalty.unwrap_or(none.frequency),
        };
        let (thinking, drafting) = (self.think.unwrap_or_default(), self.draft.unwrap_or_default());
        let options = ReplyOptions {
            temperature,
            top_k,
            top_p,
            min_p,
            seed,
            penalties,
            thinking,
            drafting,
            ..ReplyOptions::default()
        };
        options.check()?;
        Ok(options)
    }
}
