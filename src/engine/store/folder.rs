//! The prompt cache: a folder with a file for each state, the least recently used going first.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use super::file::{self, Origin, PARTIAL, State};
use crate::engine::PromptCache;
use crate::engine::prefixes::usable_length;
use crate::{Error, Result};

const EXTENSION: &str = "moebius-state";
/// Fewer tokens are computed about as fast as they are read from disk.
const LEAST_GAIN: usize = 256;

pub struct Folder {
    cache: PromptCache,
    origin: Origin,
    can_rewind: bool,
    /// This model's files, with their ids.
    index: Vec<(PathBuf, Vec<u32>)>,
    /// Replies go on while a file is written.
    writer: Option<JoinHandle<()>>,
}

impl Folder {
    pub fn open(cache: &PromptCache, origin: Origin, can_rewind: bool) -> Result<Self> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&cache.folder).map_err(Error::io(&cache.folder))?;
        let files = shrink(cache).map_err(Error::io(&cache.folder))?;
        let index = files.into_iter().filter_map(|path| Some((file::read_ids(&path, origin).ok()?.pop()?, path)));
        let index = index.map(|(ids, path)| (path, ids)).collect();
        Ok(Self { cache: cache.clone(), origin, can_rewind, index, writer: None })
    }

    /// A state that covers much more of `ids` than the `covered` tokens in memory.
    pub fn fetch(&mut self, ids: &[u32], covered: usize) -> Option<State> {
        let (index, _) = self.best(ids).filter(|&(_, length)| length >= covered + LEAST_GAIN)?;
        self.finish_writing();
        let path = &self.index[index].0;
        match file::read(path, self.origin) {
            Ok(mut states) => {
                _ = File::options().append(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
                states.pop()
            }
            Err(error) => {
                log::warn!("the prompt cache was not used: {error}");
                self.index.remove(index);
                None
            }
        }
    }

    /// Whether a state is worth its writing. As a chat grows, so do the steps, which keeps the total linear.
    pub fn wants(&self, ids: &[u32]) -> bool {
        ids.len() - self.best(ids).map_or(0, |(_, length)| length) >= LEAST_GAIN.max(ids.len() / 8)
    }

    pub fn store(&mut self, state: State) {
        self.finish_writing();
        self.index.retain(|(path, _)| path.exists());
        let path = self.cache.folder.join(self.origin.name(&state.ids)).with_extension(EXTENSION);
        if state.bytes.len() as u64 > self.cache.bytes {
            return log::warn!("a state of {} bytes does not fit the prompt cache", state.bytes.len());
        }
        self.index.push((path.clone(), state.ids.clone()));
        let (cache, origin) = (self.cache.clone(), self.origin);
        let write = move || {
            let written = file::write(&path, origin, &[state]).and_then(|()| shrink(&cache).map_err(Error::io(&path)));
            _ = written.inspect_err(|error| log::warn!("the prompt cache was not written: {error}"));
        };
        self.writer = thread::Builder::new().spawn(write).ok();
    }

    fn best(&self, ids: &[u32]) -> Option<(usize, usize)> {
        let lengths = self.index.iter().map(|(_, held)| usable_length(held, ids, self.can_rewind));
        lengths.enumerate().max_by_key(|&(_, length)| length)
    }

    fn finish_writing(&mut self) {
        self.writer.take().map(JoinHandle::join);
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.finish_writing();
    }
}

/// Removes the oldest of the cache's own files until the rest fit. Returns those.
fn shrink(cache: &PromptCache) -> io::Result<Vec<PathBuf>> {
    let is_own = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(EXTENSION) || name.starts_with(PARTIAL)
    };
    // Another process may remove a file at any moment.
    let paths = fs::read_dir(&cache.folder)?.flatten().map(|entry| entry.path()).filter(|path| is_own(path));
    let mut files = Vec::from_iter(paths.filter_map(|path| Some((path.metadata().ok()?, path))));
    files.sort_by_key(|(metadata, _)| Reverse(metadata.modified().ok()));
    let (mut total, mut kept) = (0, Vec::new());
    for (metadata, path) in files {
        total += metadata.len();
        if total <= cache.bytes {
            kept.push(path);
        } else {
            _ = fs::remove_file(path);
        }
    }
    Ok(kept)
}
