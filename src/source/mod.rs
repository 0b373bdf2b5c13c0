//! Turns the name of a model into a GGUF file, downloading and importing as needed.

mod cache;
#[cfg(feature = "download")]
mod choice;
#[cfg(all(test, feature = "download"))]
mod faults;
mod folder;
#[cfg(feature = "download")]
mod hub;
#[cfg(all(test, feature = "download"))]
mod mock;
mod name;
#[cfg(feature = "download")]
mod repository;
pub mod shelf;
#[cfg(all(test, feature = "download"))]
mod tests;
#[cfg(feature = "download")]
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use crate::{Progress, Result};
use name::{HubName, Name};

/// The model that is used when none is named.
pub const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// Where downloaded and imported models are kept: `moebius` in the user's cache folder.
pub fn default_cache_dir() -> PathBuf {
    dirs::cache_dir().unwrap_or_default().join("moebius")
}

/// The GGUF file, or a shard of it, for a model.
///
/// `name` is a GGUF file or shard, a folder with one GGUF model, a folder of Granite safetensors, a Hugging Face
/// `owner/repo[:QUANT]`, or `None` for [`DEFAULT_MODEL`]. What is in `cache` is used without any request. Several
/// processes may share the cache.
///
/// # Errors
/// If there is no such model, or it cannot be downloaded or imported.
pub fn locate(name: Option<&str>, cache: &Path, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    locate_until(name, cache, progress, &AtomicBool::new(false))
}

fn locate_until(
    name: Option<&str>,
    cache: &Path,
    progress: &mut dyn FnMut(Progress),
    cancel: &AtomicBool,
) -> Result<PathBuf> {
    match Name::parse(name)? {
        Name::File(file) => Ok(file.to_owned()),
        Name::Folder(folder) => folder::locate(folder, cache, progress, cancel),
        Name::Hub(name) => match cache::Drawer::of_repository(cache, name).recall(name.quant) {
            Some(file) => Ok(file),
            None => download(name, cache, progress, cancel),
        },
    }
}

#[cfg(feature = "download")]
fn download(name: HubName, cache: &Path, progress: &mut dyn FnMut(Progress), cancel: &AtomicBool) -> Result<PathBuf> {
    hub::download(repository::Connection::default(), name, cache, progress, cancel)
}

#[cfg(not(feature = "download"))]
fn download(
    name: HubName,
    _cache: &Path,
    _progress: &mut dyn FnMut(Progress),
    _cancel: &AtomicBool,
) -> Result<PathBuf> {
    Err(name.error("there is no such file, and this build lacks the `download` feature"))
}
