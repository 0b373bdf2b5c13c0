//! Writes GGUF files.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::wire::Wire;
use super::{ALIGNMENT_KEY, Entry, MAGIC, Tensor, Value, read};
use crate::{Error, Result};

const VERSION: u32 = 3;

/// Writes a file of tensors that are at hand. It appears at `path` only when whole.
///
/// # Errors
/// If the file cannot be written.
pub fn write(path: &Path, keys: &[(impl AsRef<str>, Value)], tensors: &[Tensor]) -> Result<()> {
    let entries = tensors.iter().map(|tensor| Entry::new(&tensor.name, &tensor.shape, tensor.format));
    let entries = entries.collect::<Result<Vec<_>, _>>().map_err(|cause| Error::model(path, cause))?;
    let mut writer = Writer::create(path, keys, &entries)?;
    tensors.iter().try_for_each(|tensor| writer.append(tensor.bytes()))?;
    writer.finish()
}

/// Writes a file piece by piece, under a temporary name. Dropped before [`finish`](Self::finish), it leaves nothing.
pub struct Writer {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    alignment: usize,
    position: usize,
    /// The bytes that each unfinished tensor still lacks, the current one last.
    lacking: Vec<usize>,
}

impl Writer {
    /// Writes the metadata and the directory. The tensors' bytes follow, in the same order.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn create(path: &Path, keys: &[(impl AsRef<str>, Value)], entries: &[Entry]) -> Result<Self> {
        let alignment = keys.iter().find(|(key, _)| key.as_ref() == ALIGNMENT_KEY).map(|(_, value)| value);
        let alignment = read::alignment(alignment).map_err(|cause| Error::model(path, cause))?;
        // Unlike a default temporary file, this one gets the permissions of any other new file.
        let file = (tempfile::Builder::new().suffix(".partial"))
            .make_in(path.parent().unwrap_or(path), |temporary| File::create_new(temporary))
            .map_err(Error::io(path))?;
        let lacking = entries.iter().rev().map(|entry| entry.bytes).collect();
        let mut writer = Self { path: path.to_owned(), file: BufWriter::new(file), alignment, position: 0, lacking };
        writer.put(&header(keys, entries, alignment))?;
        writer.pad()?;
        Ok(writer)
    }

    /// Adds the next bytes of the current tensor.
    ///
    /// # Errors
    /// If the file cannot be written, or the bytes run past the tensor's end.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let lacking = self.lacking.last_mut().filter(|lacking| **lacking >= bytes.len());
        *lacking.ok_or_else(|| Error::model(&self.path, "more data than the tensor holds"))? -= bytes.len();
        self.put(bytes)?;
        if self.lacking.pop_if(|lacking| *lacking == 0).is_some() {
            self.pad()?;
        }
        Ok(())
    }

    /// Puts the file on disk under its name, replacing any file of that name.
    ///
    /// # Errors
    /// If the file cannot be written, or a tensor is incomplete.
    pub fn finish(self) -> Result<()> {
        if !self.lacking.is_empty() {
            return Err(Error::model(&self.path, "less data than the tensors hold"));
        }
        let persist = || -> io::Result<File> {
            let file = self.file.into_inner()?;
            file.as_file().sync_all()?;
            Ok(file.persist(&self.path)?)
        };
        persist().map(drop).map_err(Error::io(&self.path))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.position += bytes.len();
        self.file.write_all(bytes).map_err(Error::io(&self.path))
    }

    fn pad(&mut self) -> Result<()> {
        self.put(&vec![0; self.position.next_multiple_of(self.alignment) - self.position])
    }
}

fn header(keys: &[(impl AsRef<str>, Value)], entries: &[Entry], alignment: usize) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    let out = &mut header;
    VERSION.write(out);
    (entries.len() as u64).write(out);
    (keys.len() as u64).write(out);
    for (key, value) in keys {
        key.as_ref().to_owned().write(out);
        value.write(out);
    }
    let mut offset = 0;
    for Entry { name, shape, format, bytes } in entries {
        let dimensions = shape.iter().rposition(|&size| size > 1).unwrap_or(0) + 1;
        name.write(out);
        (dimensions as u32).write(out);
        shape[..dimensions].iter().for_each(|&size| (size as u64).write(out));
        format.id().write(out);
        (offset as u64).write(out);
        offset += bytes.next_multiple_of(alignment);
    }
    header
}
