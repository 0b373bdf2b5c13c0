//! Positional reads of a model's files. Unlike the mapping, they report a failure and need not be cached.

use std::sync::Arc;
use std::{fmt, io};

use super::Layer;
use crate::gguf::{Origin, Scattered, Tensor};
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
    files: Vec<(Origin, Scattered)>,
    /// `[layer][part]`
    parts: Vec<Vec<Part>>,
    disturbance: Option<Disturbance>,
}

/// A tensor, with its index among the files and its offset there, unless it lies in memory.
type Part = (Tensor, Option<(usize, usize)>);

impl Source {
    pub fn open(layers: &[Layer], uncached: bool, disturbance: Option<Disturbance>) -> Result<Self> {
        let mut files: Vec<(Origin, Scattered)> = Vec::new();
        let mut locate = |tensor: &Tensor| {
            let Some((origin, offset)) = tensor.origin() else { return Ok((tensor.clone(), None)) };
            let index = files.iter().position(|(known, _)| known == origin).unwrap_or(files.len());
            if index == files.len() {
                files.push((origin.clone(), Scattered::open(&origin.path, uncached).map_err(Error::io(&origin.path))?));
            }
            Ok((tensor.clone(), Some((index, offset))))
        };
        let parts = layers.iter().map(|layer| layer.parts.iter().map(&mut locate).collect()).collect::<Result<_>>()?;
        let source = Self { files, parts, disturbance };
        source.check().map(|()| source)
    }

    /// Fails if a file has changed or is gone, in which case what was read since the last check may be wrong.
    pub fn check(&self) -> Result<()> {
        self.files.iter().try_for_each(|(origin, _)| origin.check())
    }

    /// Fills `out` from byte `start` of a part's tensor on.
    pub fn read(&self, layer: usize, part: usize, start: usize, out: &mut [u8]) -> Result<()> {
        let (tensor, place) = &self.parts[layer][part];
        let disturbed = self.disturbance.as_ref().map_or(Ok(()), |disturbance| disturbance.0());
        let Some((index, offset)) = place else {
            out.copy_from_slice(&tensor.bytes()[start..][..out.len()]);
            return disturbed.map_err(Error::io(tensor.name.as_ref()));
        };
        let (origin, file) = &self.files[*index];
        disturbed.map_err(Error::io(&origin.path))?;
        origin.read(file, offset + start, out)
    }
}
