//! A file that many threads read at scattered places, past the page cache if asked, on each system.

use std::cell::RefCell;
use std::path::Path;
use std::{fs, io};

/// Offsets, sizes and addresses that are multiples of this suit `O_DIRECT` on any disk.
const BLOCK: usize = 4096;

pub struct Scattered {
    file: fs::File,
    /// Whether it reads only whole blocks.
    is_aligned: bool,
}

impl Scattered {
    /// A file system that cannot leave out the cache is read through it.
    pub fn open(path: &Path, uncached: bool) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if uncached {
            use std::os::unix::fs::OpenOptionsExt;
            let opened = fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
            let direct = opened.map(|file| Self { file, is_aligned: true });
            if let Ok(direct) = direct.and_then(|direct| direct.read(&mut [0], 0).map(|()| direct)) {
                return Ok(direct);
            }
        }
        let file = fs::File::open(path)?;
        advise(&file, uncached);
        Ok(Self { file, is_aligned: false })
    }

    pub fn read(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        if !self.is_aligned {
            return self.read_at_least(out.len(), out, offset);
        }
        // Neither experts nor their slots start at whole blocks.
        thread_local!(static BLOCKS: RefCell<Vec<u8>> = RefCell::default());
        BLOCKS.with_borrow_mut(|blocks| {
            let lead = offset as usize % BLOCK;
            let size = (lead + out.len()).next_multiple_of(BLOCK);
            blocks.resize(blocks.len().max(size + BLOCK), 0);
            let start = blocks.as_ptr().addr().wrapping_neg() % BLOCK;
            self.read_at_least(lead + out.len(), &mut blocks[start..][..size], offset - lead as u64)?;
            out.copy_from_slice(&blocks[start + lead..][..out.len()]);
            Ok(())
        })
    }

    fn read_at_least(&self, least: usize, out: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < least {
            #[cfg(unix)]
            let read = std::os::unix::fs::FileExt::read_at(&self.file, &mut out[done..], offset + done as u64);
            #[cfg(windows)]
            let read = std::os::windows::fs::FileExt::seek_read(&self.file, &mut out[done..], offset + done as u64);
            match read {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Turns off reading ahead, and caching if asked. A system that declines still reads correctly.
#[cfg(target_vendor = "apple")]
fn advise(file: &fs::File, uncached: bool) {
    for (command, value) in [(libc::F_NOCACHE, libc::c_int::from(uncached)), (libc::F_RDAHEAD, 0)] {
        // SAFETY: the descriptor is open, and both commands take an int.
        unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), command, value) };
    }
}

#[cfg(not(target_vendor = "apple"))]
fn advise(_: &fs::File, _: bool) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_the_same_with_and_without_the_cache() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(3 * BLOCK + 5).collect();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bytes");
        fs::write(&path, &bytes).unwrap();
        for file in [false, true].map(|uncached| Scattered::open(&path, uncached).unwrap()) {
            for range in [0..1, 32..BLOCK, BLOCK - 1..2 * BLOCK + 1, 3 * BLOCK..bytes.len(), 0..bytes.len()] {
                let mut out = vec![0; range.len()];
                file.read(&mut out, range.start as u64).unwrap();
                assert_eq!(out, bytes[range]);
            }
            assert!(file.read(&mut [0; 6], 3 * BLOCK as u64).is_err());
        }
    }
}
