//! The cache's layout, and how processes share it.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::name::HubName;
use crate::{Error, Result};

/// The folder of the cache that belongs to one repository or one imported folder.
///
/// Anyone may read it. A writer holds its lock, works in a scratch folder and renames whole files into place.
pub struct Shelf {
    pub folder: PathBuf,
}

/// The right to write to a shelf. The system takes it back from a process that dies.
pub struct Lock {
    /// Empty at first, and removed with the lock.
    pub scratch: PathBuf,
    _file: File,
}

impl Shelf {
    pub fn of_repository(cache: &Path, name: HubName) -> Self {
        Self { folder: cache.join("hub").join(name.owner.to_ascii_lowercase()).join(name.repo.to_ascii_lowercase()) }
    }

    pub fn of_import(cache: &Path, source: &Path) -> Self {
        Self { folder: cache.join("imported").join(fingerprint(source)) }
    }

    /// Waits for any other writer, then clears away what a killed one left.
    pub fn lock(&self) -> Result<Lock> {
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        let path = self.folder.join("lock");
        let file = File::create(&path).map_err(Error::io(&path))?;
        if file.try_lock().is_err() {
            log::warn!("waiting for another process that is writing to {}", self.folder.display());
            file.lock().map_err(Error::io(&path))?;
        }
        let scratch = self.folder.join("partial");
        if scratch.exists() {
            fs::remove_dir_all(&scratch).map_err(Error::io(&scratch))?;
        }
        fs::create_dir(&scratch).map_err(Error::io(&scratch))?;
        Ok(Lock { scratch, _file: file })
    }

    /// The first file of the model that was downloaded for `quant`, if all its files are still there.
    pub fn recall(&self, quant: Option<&str>) -> Option<PathBuf> {
        let record = fs::read_to_string(self.record(quant)).ok()?;
        let files: Vec<_> = record.lines().map(|file| self.folder.join(file)).collect();
        files.first().filter(|_| files.iter().all(|file| file.is_file())).cloned()
    }

    /// The text file that lists the files downloaded for `quant`, relative to the shelf.
    pub fn record(&self, quant: Option<&str>) -> PathBuf {
        self.folder.join(quant.map_or("default.txt".into(), |quant| format!("quant-{}.txt", quant.to_lowercase())))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        discard(&self.scratch);
    }
}

/// Renames a whole file into place.
pub fn publish(from: &Path, to: &Path) -> Result<()> {
    let rename = || {
        File::options().write(true).open(from)?.sync_all()?;
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::rename(from, to)
    };
    rename().map_err(Error::io(to))
}

/// Removes a folder that is no longer needed. Failing costs only disk space.
pub fn discard(folder: &Path) {
    if let Err(error) = fs::remove_dir_all(folder) {
        log::warn!("cannot remove {}: {error}", folder.display());
    }
}

/// A folder name that changes with `value`.
pub fn fingerprint(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
