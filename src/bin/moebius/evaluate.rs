//! `moebius logits`, `tokenize` and `perplexity`: the commands that check a model against another engine.

use std::fs::{self, File};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use moebius::{LoadOptions, Mtp};

use crate::setup::{ModelName, Setup, load};
use crate::terminal::{note, say};
use crate::{Result, input};

#[derive(Args)]
pub struct Logits {
    #[command(flatten)]
    model: ModelName,
    /// The token ids
    #[arg(long, required = true, value_delimiter = ',', value_name = "1,2,3", value_parser = token_id)]
    ids: Vec<u32>,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Tokens to run at a time; more than 8 take the prompt path on a GPU
    #[arg(long, value_name = "N", default_value = "1")]
    window: NonZeroUsize,
}

#[derive(Args)]
pub struct Perplexity {
    #[command(flatten)]
    model: ModelName,
    /// The text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Stop after this many chunks [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
}

impl Logits {
    pub fn execute(self, setup: &Setup) -> Result {
        let (device, file) = setup.open(&self.model)?;
        if fs::canonicalize(&self.out).ok() == Some(fs::canonicalize(file.path())?) {
            return Err(format!("{}: the output would overwrite the model", self.out.display()).into());
        }
        let model = load(file, &device, &LoadOptions { mtp: Mtp::Off, ..setup.options() })?;
        let windows = model.logits(&self.ids, self.window.get())?;
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", self.out.display()));
        let mut out = File::create(&self.out).map_err(named)?;
        for logits in windows {
            let bytes: Vec<u8> = logits?.into_iter().flat_map(f32::to_le_bytes).collect();
            out.write_all(&bytes).map_err(named)?;
        }
        Ok(())
    }
}

fn token_id(text: &str) -> Result<u32> {
    Ok(text.trim().parse()?)
}

pub fn tokenize(model: &ModelName, setup: &Setup) -> Result {
    let file = setup.file(model)?;
    let ids = file.tokenizer()?.encode(&input::stdin()?);
    say!("{}", serde_json::to_string(&ids)?);
    Ok(())
}

impl Perplexity {
    pub fn execute(self, setup: &Setup) -> Result {
        let text = input::file(&self.text)?;
        let (device, file) = setup.open(&self.model)?;
        let model = load(file, &device, &LoadOptions { mtp: Mtp::Off, ..setup.options() })?;
        let limit = self.chunks.map_or(usize::MAX, NonZeroUsize::get);
        for running in model.perplexity(&text)?.take(limit) {
            let moebius::Perplexity { value, error, chunks, all_chunks, .. } = running?;
            let last = all_chunks.min(limit);
            note!("chunk {chunks} of {last}: {value:.4}");
            if chunks == last {
                say!("perplexity {value:.4} ± {error:.4}");
            }
        }
        Ok(())
    }
}
