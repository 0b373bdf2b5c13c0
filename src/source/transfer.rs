//! The download of one file, which goes on from wherever it was interrupted.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::cache::{self, UNFINISHED};
use super::repository::{RemoteFile, Repository};
use crate::{Error, Result};

/// Requests in a row that may bring nothing.
const FRUITLESS_TRIES: u32 = 3;

pub struct Transfer<'a> {
    repository: &'a Repository<'a>,
    pub file: &'a RemoteFile,
    target: PathBuf,
    partial: PathBuf,
}

impl<'a> Transfer<'a> {
    pub fn new(repository: &'a Repository<'a>, file: &'a RemoteFile, folder: &Path) -> Self {
        let partial = folder.join(format!("{}{UNFINISHED}", file.path));
        Self { repository, file, target: folder.join(&file.path), partial }
    }

    /// The file that holds what has arrived.
    pub fn held(&self) -> &Path {
        if self.target.is_file() { &self.target } else { &self.partial }
    }

    pub fn received(&self) -> u64 {
        fs::metadata(self.held()).map_or(0, |found| found.len().min(self.file.size))
    }

    /// Fetches the rest, and gives the whole its name. `progress` is told the bytes held.
    pub fn finish(&self, progress: &mut dyn FnMut(u64)) -> Result<()> {
        if self.target.is_file() {
            return Ok(());
        }
        self.extend_to(self.file.size, progress)?;
        let RemoteFile { path, size, .. } = self.file;
        let found = fs::metadata(&self.partial).map_err(Error::io(&self.partial))?.len();
        if found != *size {
            fs::remove_file(&self.partial).map_err(Error::io(&self.partial))?;
            return Err(self.repository.name.error(format!("{path} arrived with more than its {size} bytes")));
        }
        cache::publish(&self.partial, &self.target)
    }

    /// Fetches until this many bytes are held, or the whole file.
    pub fn extend_to(&self, bytes: u64, progress: &mut dyn FnMut(u64)) -> Result<()> {
        if self.target.is_file() {
            return Ok(());
        }
        let open = || {
            self.partial.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::options().create(true).append(true).open(&self.partial)
        };
        let mut out = open().map_err(Error::io(&self.partial))?;
        let (end, mut held) = (bytes.min(self.file.size), self.received());
        let (mut patience, mut fruitless) = (self.repository.patience, 0);
        while held < end {
            let start = held;
            let outcome = self.repository.read(self.file, start..end, patience, &mut |bytes| {
                out.write_all(bytes).map_err(Error::io(&self.partial))?;
                held += bytes.len() as u64;
                progress(held.min(self.file.size));
                Ok(held <= end)
            });
            let error = match outcome {
                // A mirror that ignores ranges has sent the file from its start.
                Ok(()) if held > end && start > 0 => {
                    File::create(&self.partial).map_err(Error::io(&self.partial))?;
                    held = 0;
                    continue;
                }
                Ok(()) if held >= end => break,
                Ok(()) => self.repository.name.error(format!("{} ended after {held} bytes", self.file.path)),
                Err(error @ Error::Download { .. }) => error,
                Err(error) => return Err(error),
            };
            fruitless = if held > start { 0 } else { fruitless + 1 };
            if fruitless == FRUITLESS_TRIES {
                return Err(error);
            }
            // The hub's chunk store sends blocks of up to 64 MB, for which a slow line needs longer.
            patience *= if fruitless > 0 { 2 } else { 1 };
            log::warn!("{error}; resuming");
        }
        Ok(())
    }
}
