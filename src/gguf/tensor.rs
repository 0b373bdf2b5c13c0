//! A tensor, and the memory that holds it.

use std::fmt;
use std::fs::{self, File};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::{Origin, Scattered};
use crate::quant::Format;
use crate::{Error, Result};

/// Named weights. Clones share the bytes, and keep the file mapped.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name in the file.
    pub name: String,
    /// Sizes in GGUF order, the row length first, padded with 1.
    pub shape: [usize; 4],
    /// How the weights are stored.
    pub format: Format,
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl Tensor {
    /// A tensor in ordinary memory. `shape` has up to four sizes, the row length first.
    ///
    /// # Panics
    /// If the shape does not suit the format, or `bytes` is not of the size that they need.
    pub fn from_bytes(name: impl Into<String>, shape: impl AsRef<[usize]>, format: Format, bytes: Vec<u8>) -> Self {
        let entry = Entry::new(name, shape.as_ref(), format).expect("a valid shape");
        assert_eq!(entry.bytes, bytes.len(), "the size of {}", entry.name);
        Self::new(entry, Arc::new(Storage::Owned(bytes)), 0)
    }

    pub(super) fn new(entry: Entry, storage: Arc<Storage>, start: usize) -> Self {
        let Entry { name, shape, format, bytes } = entry;
        Self { name, shape, format, storage, range: start..start + bytes }
    }

    /// The blocks, row after row.
    pub fn bytes(&self) -> &[u8] {
        &self.storage[self.range.clone()]
    }

    /// The whole mapped file that holds the tensor, and where in it the tensor starts.
    pub(crate) fn mapping(&self) -> Option<(&[u8], usize)> {
        matches!(*self.storage, Storage::Mapped(..)).then(|| (&self.storage[..], self.range.start))
    }

    /// The file that holds the tensor, and where in it the tensor starts.
    pub(crate) fn origin(&self) -> Option<(&Origin, usize)> {
        if let Storage::Mapped(_, origin, _) = &*self.storage { Some((origin, self.range.start)) } else { None }
    }

    /// Copies [`bytes`](Self::bytes) from `start` on. For a few, this is quicker than touching the mapping.
    pub(crate) fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        match &*self.storage {
            Storage::Mapped(_, origin, file) => return origin.read(file, self.range.start + start, out),
            Storage::Owned(_) => out.copy_from_slice(&self.bytes()[start..][..out.len()]),
        }
        Ok(())
    }

    /// Tells the system that this part of [`bytes`](Self::bytes) need not stay in memory. It can still be read.
    pub fn release(&self, range: Range<usize>) {
        self.storage.release(self.in_storage(range));
    }

    /// Starts reading this part of [`bytes`](Self::bytes) from disk, without waiting for it.
    pub fn prefetch(&self, range: Range<usize>) {
        self.storage.prefetch(self.in_storage(range));
    }

    fn in_storage(&self, range: Range<usize>) -> Range<usize> {
        let [start, end] = [range.start, range.end].map(|at| self.range.start + at.min(self.range.len()));
        start..end
    }
}

/// A tensor as a file's directory lists it, with a shape that suits its format.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) name: String,
    pub(super) shape: [usize; 4],
    pub(super) format: Format,
    pub(super) bytes: usize,
}

impl Entry {
    /// `sizes` has up to four sizes, the row length first.
    ///
    /// # Errors
    /// Says why no tensor can have this shape.
    pub fn new(name: impl Into<String>, sizes: &[usize], format: Format) -> Result<Self, String> {
        let mut shape = [1; 4];
        shape.get_mut(..sizes.len()).ok_or("it has more than 4 dimensions")?.copy_from_slice(sizes);
        if shape.contains(&0) {
            return Err(format!("its shape {sizes:?} is empty"));
        }
        let block = format.block_weights();
        if !shape[0].is_multiple_of(block) {
            return Err(format!("its rows of {} weights are not whole {format} blocks of {block}", shape[0]));
        }
        let bytes = (shape.into_iter().try_fold(1, usize::checked_mul))
            .and_then(|weights| (weights / block).checked_mul(format.block_bytes()))
            .ok_or_else(|| format!("its shape {sizes:?} is too large"))?;
        Ok(Self { name: name.into(), shape, format, bytes })
    }
}

/// Bytes that several tensors share.
pub enum Storage {
    Mapped(Mmap, Origin, Scattered),
    Owned(Vec<u8>),
}

impl Storage {
    pub fn map(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        let metadata = fs::metadata(path).map_err(Error::io(path))?;
        if !metadata.is_file() {
            return Err(Error::model(path, "not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let (origin, scattered) =
            (Origin::new(path, &metadata)?, Scattered::open(path, false).map_err(Error::io(path))?);
        // SAFETY: the mapping is only read. The file must not be changed in place while it is open, which no
        // system can enforce; this crate replaces files by renaming.
        unsafe { Mmap::map(&file) }.map(|map| Self::Mapped(map, origin, scattered)).map_err(Error::io(path))
    }

    #[cfg(unix)]
    pub fn release(&self, range: Range<usize>) {
        if let Self::Mapped(map, ..) = self
            && !range.is_empty()
        {
            // SAFETY: the mapping is shared and read-only, so dropped pages come back from the file unchanged.
            let advised =
                unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
            if let Err(error) = advised {
                log::debug!("mapped pages were not released: {error}");
            }
        }
    }

    #[cfg(not(unix))]
    pub fn release(&self, _range: Range<usize>) {}

    #[cfg(unix)]
    fn prefetch(&self, range: Range<usize>) {
        if let Self::Mapped(map, ..) = self
            && let Err(error) = map.advise_range(memmap2::Advice::WillNeed, range.start, range.len())
        {
            log::debug!("advice on mapped pages was not taken: {error}");
        }
    }

    #[cfg(not(unix))]
    fn prefetch(&self, _range: Range<usize>) {}
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map, ..) => map,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}
