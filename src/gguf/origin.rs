//! The file behind a mapping: whether it is still the same, and reads from it that can fail.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Scattered;
use crate::{Error, Result};

/// A file as it was when it was mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub path: PathBuf,
    size: u64,
    modified: Option<SystemTime>,
}

impl Origin {
    pub fn new(path: &Path, metadata: &fs::Metadata) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::io(path))?;
        Ok(Self { path, size: metadata.len(), modified: metadata.modified().ok() })
    }

    /// Fills `out` from byte `start` on of `file`, which is this one.
    pub fn read(&self, file: &Scattered, start: usize, out: &mut [u8]) -> Result<()> {
        // A file that was cut short is better told as one that changed.
        file.read(out, start as u64).or_else(|error| self.check().and(Err(Error::io(&self.path)(error))))
    }

    /// Fails if the file has changed or is gone.
    pub fn check(&self) -> Result<()> {
        let now = fs::metadata(&self.path).map_err(Error::io(&self.path))?;
        if (now.len(), now.modified().ok()) == (self.size, self.modified) { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> Error {
        Error::model(&self.path, "the file changed while the model was using it; load it again")
    }
}
