//! Positional reads of a model's files. Unlike the mapping, they report a failure and need not be cached.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use crate::gguf::{Origin, Tensor};
use crate::{Error, Result};

/// Runs before each read, which it may delay or fail.
#[derive(Clone)]
pub struct Disturbance(pub Arc<dyn Fn() -> io::Result<()> + Send + Sync>);

impl fmt::Debug for Disturbance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Disturbance")
    }
}

pub struct Source {
    files: Vec<(Origin, File)>,
    /// `[layer][part]`
    parts: Vec<Vec<Part>>,
    uncached: bool,
    disturbance: Option<Disturbance>,
}

/// A tensor, with its index among the files and its offset there, unless it lies in memory.
type Part = (Tensor, Option<(usize, usize)>);

impl Source {
    pub fn open(layers: &[super::Layer], uncached: bool, disturbance: Option<Disturbance>) -> Result<Self> {
        let mut files: Vec<(Origin, File)> = Vec::new();
        let mut locate = |tensor: &Tensor| {
            let Some((origin, offset)) = tensor.origin() else { return Ok((tensor.clone(), None)) };
            let index = files.iter().position(|(known, _)| known == origin).unwrap_or(files.len());
            if index == files.len() {
                let file = File::open(&origin.path).map_err(Error::io(&origin.path))?;
                system::prepare(&file, uncached);
                files.push((origin.clone(), file));
            }
            Ok((tensor.clone(), Some((index, offset))))
        };
        let parts = layers.iter().map(|layer| layer.parts.iter().map(&mut locate).collect()).collect::<Result<_>>()?;
        let source = Self { files, parts, uncached, disturbance };
        source.check().map(|()| source)
    }

    /// Fails if a file has changed or is gone, in which case what was read since the last check may be wrong.
    pub fn check(&self) -> Result<()> {
        self.files.iter().try_for_each(|(origin, _)| origin.check())
    }

    /// Fills `out` from byte `start` of a part's tensor on.
    pub fn read(&self, layer: usize, part: usize, start: usize, out: &mut [u8]) -> Result<()> {
        let (tensor, place) = &self.parts[layer][part];
        let disturb = || self.disturbance.as_ref().map_or(Ok(()), |disturbance| disturbance.0());
        let Some((index, offset)) = place else {
            out.copy_from_slice(&tensor.bytes()[start..][..out.len()]);
            return disturb().map_err(Error::io(tensor.name.as_ref()));
        };
        let ((origin, file), range) = (&self.files[*index], offset + start..offset + start + out.len());
        let read = disturb().and_then(|()| read_exactly(file, out, range.start as u64));
        if self.uncached {
            system::forget(file, range);
        }
        // A file that was cut short is better told as one that changed.
        read.or_else(|error| origin.check().and(Err(Error::io(&origin.path)(error))))
    }
}

#[cfg(unix)]
fn read_exactly(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exactly(file: &File, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !out.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, out, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (out, offset) = (&mut out[count..], offset + count as u64),
        }
    }
    Ok(())
}

/// Advice to the page cache. A system that does not take it still reads correctly.
#[cfg(target_vendor = "apple")]
mod system {
    use std::os::fd::AsRawFd;

    use super::*;

    pub fn prepare(file: &File, uncached: bool) {
        for (command, value) in [(libc::F_NOCACHE, libc::c_int::from(uncached)), (libc::F_RDAHEAD, 0)] {
            // SAFETY: the descriptor is open, and both commands take an int.
            unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
        }
    }

    pub fn forget(_: &File, _: Range<usize>) {}
}

/// `O_DIRECT` wants offsets and addresses aligned to the disk's blocks, which neither experts nor slots are.
#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use super::*;

    pub fn prepare(file: &File, _uncached: bool) {
        advise(file, 0..0, libc::POSIX_FADV_RANDOM);
    }

    /// Only whole pages are dropped, so the range is widened.
    pub fn forget(file: &File, range: Range<usize>) {
        const PAGE: usize = 4096;
        advise(file, range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE), libc::POSIX_FADV_DONTNEED);
    }

    fn advise(file: &File, range: Range<usize>, advice: libc::c_int) {
        // SAFETY: the descriptor is open, and advice changes no data.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), range.start as _, range.len() as _, advice) };
    }
}

#[cfg(not(any(target_vendor = "apple", target_os = "linux")))]
mod system {
    use super::*;

    pub fn prepare(_: &File, _: bool) {}

    pub fn forget(_: &File, _: Range<usize>) {}
}
