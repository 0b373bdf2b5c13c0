//! What was measured on an adapter, kept in a folder of the cache.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Gpu;
use super::shader::Library;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
struct Record<T> {
    /// The adapter, driver, version and shaders.
    measured_on: String,
    found: T,
}

fn identity(gpu: &Gpu) -> String {
    let (info, version) = (gpu.info(), env!("CARGO_PKG_VERSION"));
    format!("{} {} {} {version} {:016x}", info.name, info.backend, info.driver, Library::fingerprint())
}

fn path(gpu: &Gpu, folder: &Path) -> PathBuf {
    let name = format!("{}-{}", gpu.info().name, gpu.info().backend).replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    folder.join(name + ".json")
}

/// A missing, stale or damaged record gives the default.
pub fn load<T: DeserializeOwned + Default>(gpu: &Gpu, folder: &Path) -> T {
    let stored = std::fs::read(path(gpu, folder)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    stored.filter(|stored: &Record<T>| stored.measured_on == identity(gpu)).map_or_else(T::default, |it| it.found)
}

pub fn save(gpu: &Gpu, folder: &Path, found: &impl Serialize) -> Result<()> {
    let path = path(gpu, folder);
    let write = || {
        std::fs::create_dir_all(folder)?;
        let file = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer_pretty(&file, &Record { measured_on: identity(gpu), found })?;
        file.persist(&path)?;
        Ok(())
    };
    write().map_err(Error::io(&path))
}
