//! Converts a Granite MoE checkpoint, as transformers saves it, to a Q8_0 GGUF file.

mod checkpoint;
mod config;
mod convert;
#[cfg(test)]
pub(crate) mod sample;
#[cfg(test)]
mod tests;
mod tokenizer;
mod weights;

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Value, Writer};
use crate::{Error, Progress, Result, Stage};
use config::Config;

/// The file that names a checkpoint's architecture and sizes.
pub const CONFIG: &str = "config.json";
/// The subfolder in which transformers keeps named chat templates.
pub const TEMPLATE_FOLDER: &str = "additional_chat_templates";

type Keys = Vec<(String, Value)>;

/// Imports the checkpoint in `folder` as a model called `name`. The file appears at `target` only when whole.
pub fn import(folder: &Path, name: &str, target: &Path, progress: &mut dyn FnMut(Progress)) -> Result<()> {
    let config = Config::read(folder)?;
    let plan = weights::plan(&config, checkpoint::read(folder)?).map_err(|cause| Error::model(folder, cause))?;
    let keys = [config.keys(name), tokenizer::keys(folder, config.vocabulary())?].concat();
    let entries: Vec<_> = plan.iter().map(|conversion| conversion.entry.clone()).collect();

    let mut writer = Writer::create(target, &keys, &entries)?;
    let total = entries.iter().map(|entry| entry.bytes as u64).sum();
    let mut report = Progress { stage: Stage::Import, done: 0, total };
    progress(report);
    for piece in plan.iter().flat_map(convert::Conversion::pieces) {
        let piece = piece.map_err(|cause| Error::model(folder, cause))?;
        writer.append(&piece)?;
        report.done += piece.len() as u64;
        progress(report);
    }
    writer.finish()
}

/// What to call the file of an imported model.
pub fn file_name(name: &str) -> String {
    format!("{name}-Q8_0.gguf")
}

/// Refuses a model that cannot be imported, as far as its configuration shows, before its weights are fetched.
#[cfg(feature = "download")]
pub fn check_config(folder: &Path) -> Result<()> {
    Config::read(folder).map(drop)
}

/// Whether a file, named relative to the checkpoint's folder, holds weights.
pub fn is_weights(file: &str) -> bool {
    file.ends_with(".safetensors") && !file.contains('/') && !file.starts_with('.')
}

/// Whether a file, named relative to the checkpoint's folder, can affect the import.
pub fn is_input(file: &str) -> bool {
    is_weights(file)
        || [CONFIG, checkpoint::INDEX].contains(&file)
        || tokenizer::FILES.contains(&file)
        || file.split_once('/').is_some_and(|(folder, _)| folder == TEMPLATE_FOLDER)
}

/// Without the byte-order mark that an editor on Windows may have added.
fn read_text(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path).map_err(Error::io(path))?.trim_start_matches('\u{feff}').to_owned())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::model(path, error))
}
