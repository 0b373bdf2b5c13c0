//! A model's file, before any of it is on a device.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::OnceLock;

use super::LoadOptions;
use crate::gguf::Gguf;
use crate::quant::Format;
use crate::text::grammar::Grammars;
use crate::text::{Template, Tokenizer};
use crate::{Progress, Result, models, source};

/// An open GGUF file. Its weights are mapped, not read, so this is cheap.
pub struct ModelFile {
    pub(super) gguf: Gguf,
    tokenizer: OnceLock<Tokenizer>,
    template: OnceLock<Template>,
    grammars: OnceLock<Grammars>,
}

/// What a model is made of.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The file's `general.architecture`.
    pub architecture: &'static str,
    /// The number of layers.
    pub layers: usize,
    /// Experts in a layer.
    pub experts: usize,
    /// Experts that a token uses in a layer.
    pub active_experts: usize,
    /// Logits at each position.
    pub vocabulary: usize,
    /// The most tokens that the model was trained for.
    pub context: usize,
    /// Bytes of weights that one token reads.
    pub bytes_per_token: u64,
    /// The file's tensors by format, the most bytes first.
    pub formats: Vec<FormatShare>,
}

/// All the tensors of one format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FormatShare {
    /// Such as `Q4_K`.
    pub format: &'static str,
    /// How many tensors have it.
    pub tensors: usize,
    /// The weights in them.
    pub weights: u64,
    /// Their size.
    pub bytes: u64,
}

impl ModelFile {
    /// Opens a GGUF file, a folder, or a Hugging Face `owner/repo[:QUANT]`; `None` is [`DEFAULT_MODEL`].
    /// What has to be downloaded or imported goes to the cache, once.
    ///
    /// # Errors
    /// If the model cannot be found or fetched, or its file is damaged.
    ///
    /// [`DEFAULT_MODEL`]: crate::DEFAULT_MODEL
    pub fn open(name: Option<&str>, options: &LoadOptions, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        let gguf = Gguf::open(&source::locate(name, &options.cache, progress)?)?;
        Ok(Self { gguf, tokenizer: OnceLock::new(), template: OnceLock::new(), grammars: OnceLock::new() })
    }

    /// The GGUF file, or its first shard.
    pub fn path(&self) -> &Path {
        self.gguf.path()
    }

    /// The tokenizer, built on first use or while the model loads.
    ///
    /// # Errors
    /// If the file has none, or one that is not supported.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        get_or_build(&self.tokenizer, || Tokenizer::from_gguf(&self.gguf))
    }

    /// Fails at once where [`tokenizer`](Self::tokenizer) would, unless the fault is in its vocabulary.
    ///
    /// # Errors
    /// If the file has no tokenizer, or one of a kind that is not supported.
    pub fn check_tokenizer(&self) -> Result<()> {
        Tokenizer::check_kind(&self.gguf)
    }

    /// The chat template, compiled on first use.
    ///
    /// # Errors
    /// If the file has none, or one that is not supported.
    pub fn template(&self) -> Result<&Template> {
        get_or_build(&self.template, || Template::from_gguf(&self.gguf))
    }

    pub(super) fn grammars(&self) -> Result<&Grammars> {
        get_or_build(&self.grammars, || Grammars::new(self.tokenizer()?))
    }

    /// Checks the model as loading would, and describes it.
    ///
    /// # Errors
    /// If the model is inconsistent or not supported.
    pub fn info(&self) -> Result<ModelInfo> {
        Ok(self.describe(&models::build(&self.gguf)?))
    }

    pub(super) fn describe(&self, architecture: &models::Architecture) -> ModelInfo {
        let share = |format: Format| {
            let tensors = || self.gguf.tensors().iter().filter(move |tensor| tensor.format == format);
            FormatShare {
                format: format.name(),
                tensors: tensors().count(),
                weights: tensors().map(|tensor| tensor.shape.iter().product::<usize>() as u64).sum(),
                bytes: tensors().map(|tensor| tensor.bytes().len() as u64).sum(),
            }
        };
        let mut formats: Vec<_> = Format::ALL.into_iter().map(share).filter(|share| share.tensors > 0).collect();
        formats.sort_by_key(|share| Reverse(share.bytes));
        ModelInfo {
            architecture: architecture.name,
            layers: architecture.layers,
            experts: architecture.experts,
            active_experts: architecture.top_k,
            vocabulary: architecture.vocabulary,
            context: architecture.context,
            bytes_per_token: architecture.graph.weight_bytes_per_token() as u64,
            formats,
        }
    }
}

fn get_or_build<T>(cell: &OnceLock<T>, build: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(built) => Ok(built),
        None => build().map(|built| cell.get_or_init(|| built)),
    }
}
