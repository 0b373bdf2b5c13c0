//! Models that are no files, for fuzzing.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use super::tensor::Storage;
use super::{Entry, Gguf, Tensor, Value};
use crate::Result;
use crate::quant::Format;

impl Gguf {
    pub(crate) fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::parse(Path::new(""), Storage::Owned(bytes))?.indexed()
    }

    /// Its tensors all share one run of small F16 numbers. `None` if one is larger than that.
    pub(crate) fn of_filler(metadata: BTreeMap<String, Value>, entries: Vec<Entry>) -> Option<Self> {
        static FILLER: LazyLock<Arc<Storage>> =
            LazyLock::new(|| Arc::new(Storage::Owned(Format::F16.random(65521, 1).repeat(512))));
        // Weights are told apart by their address.
        let tensor = |(entry, start): (Entry, usize)| {
            (entry.bytes <= FILLER.len() - start).then(|| Tensor::new(entry, FILLER.clone(), start))
        };
        let tensors = entries.into_iter().zip((0..).step_by(32)).map(tensor).collect::<Option<_>>()?;
        Self { path: Default::default(), metadata, tensors, by_name: HashMap::new() }.indexed().ok()
    }
}
