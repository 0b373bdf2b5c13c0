//! The cache's layout, and how processes share it.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use walkdir::WalkDir;

use super::name::HubName;
use crate::gguf::file_names;
use crate::{Error, Result};

/// Ends the name of a file that is still being downloaded.
pub const UNFINISHED: &str = ".partial";
const SCRATCH: &str = "partial";

/// The folder of the cache that belongs to one repository or one imported folder.
///
/// Anyone may read it. A writer holds its lock, and renames whole files into place.
#[derive(Clone)]
pub struct Drawer {
    pub folder: PathBuf,
}

/// The right to write to a drawer. The system takes it back from a process that dies.
pub struct Lock {
    /// Empty at first, and removed with the lock.
    pub scratch: PathBuf,
    _file: File,
}

impl Drawer {
    pub fn of_repository(cache: &Path, name: HubName) -> Self {
        Self { folder: cache.join("hub").join(name.owner.to_ascii_lowercase()).join(name.repo.to_ascii_lowercase()) }
    }

    pub fn of_import(cache: &Path, source: &Path) -> Self {
        Self { folder: cache.join("imported").join(fingerprint(source)) }
    }

    /// The folder of each downloaded model, with its drawer.
    pub fn downloads(cache: &Path) -> Vec<(Self, PathBuf)> {
        Self::with_folders(&cache.join("hub"), 2)
    }

    /// The folder of each local checkpoint's import, with its drawer.
    pub fn imports(cache: &Path) -> Vec<(Self, PathBuf)> {
        Self::with_folders(&cache.join("imported"), 1)
    }

    fn with_folders(root: &Path, depth: usize) -> Vec<(Self, PathBuf)> {
        let entries = WalkDir::new(root).min_depth(depth + 1).max_depth(depth + 1).into_iter().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_dir() && entry.file_name() != SCRATCH);
        folders.filter_map(|entry| Some((Self { folder: entry.path().parent()?.into() }, entry.into_path()))).collect()
    }

    /// The `owner/repo` of a repository's drawer.
    pub fn repository(&self) -> String {
        let name = |up| self.folder.iter().nth_back(up).unwrap_or_default().to_string_lossy();
        format!("{}/{}", name(1), name(0))
    }

    /// Waits for any other writer, then clears away what a killed one left.
    pub fn lock(&self, cancel: &AtomicBool) -> Result<Lock> {
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        let path = self.folder.join("lock");
        let file = File::create(&path).map_err(Error::io(&path))?;
        if file.try_lock().is_err() {
            log::warn!("waiting for another process that is writing to {}", self.folder.display());
            while let Err(refusal) = file.try_lock() {
                match refusal {
                    TryLockError::Error(error) => return Err(Error::io(&path)(error)),
                    TryLockError::WouldBlock if cancel.load(Relaxed) => return Err(Error::Cancelled),
                    TryLockError::WouldBlock => thread::sleep(Duration::from_millis(100)),
                }
            }
        }
        let scratch = self.folder.join(SCRATCH);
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

    /// Every `quant` that may have a record.
    pub fn recorded(&self) -> Vec<Option<String>> {
        let quant = |file: String| Some(file.strip_prefix("quant-")?.strip_suffix(".txt")?.to_owned());
        file_names(&self.folder).into_iter().flatten().filter_map(quant).map(Some).chain([None]).collect()
    }

    /// The text file that lists the files downloaded for `quant`, relative to the drawer.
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
