//! Maps a checkpoint's safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::{is_weights, read_json};
use crate::gguf::tensor::Storage;
use crate::gguf::{Entry, Tensor};
use crate::quant::Format;
use crate::{Error, Result};

pub const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Every tensor by name, with its shape in GGUF order.
pub fn read(folder: &Path) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for file in files(folder)? {
        let path = folder.join(file);
        for tensor in parse(&Arc::new(Storage::map(&path)?)).map_err(|cause| Error::model(&path, cause))? {
            if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(Error::model(&path, format!("tensor {} is also in another shard", twin.name)));
            }
        }
    }
    Ok(tensors)
}

fn files(folder: &Path) -> Result<BTreeSet<String>> {
    let index = folder.join(INDEX);
    if folder.join(SINGLE).exists() || !index.exists() {
        return Ok([SINGLE.to_owned()].into());
    }
    let files: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    match files.iter().find(|file| !is_weights(file)) {
        Some(file) => Err(Error::model(&index, format!("{file:?} is not a safetensors file in the same folder"))),
        None => Ok(files),
    }
}

fn parse(file: &Arc<Storage>) -> Result<Vec<Tensor>, String> {
    let (header_bytes, metadata) =
        SafeTensors::read_metadata(file).map_err(|error| format!("not a whole safetensors file: {error}"))?;
    let data = size_of::<u64>() + header_bytes;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => return Err(format!("tensor {name} is {other:?}; only BF16, F16 and F32 can be imported")),
        };
        let sizes: Vec<_> = info.shape.iter().rev().copied().collect();
        let entry = Entry::new(&name, &sizes, format).map_err(|cause| format!("tensor {name}: {cause}"))?;
        Ok(Tensor::new(entry, file.clone(), data + info.data_offsets.0))
    });
    tensors.collect()
}
