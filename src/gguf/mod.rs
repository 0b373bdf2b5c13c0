//! GGUF model files: reading, writing, and import from safetensors.

pub(crate) mod import;
#[cfg(any(test, fuzzing))]
mod made_up;
mod origin;
mod read;
mod scattered;
mod split;
mod tensor;
#[cfg(test)]
mod tests;
mod value;
mod wire;
mod write;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use origin::Origin;
pub(crate) use scattered::Scattered;
pub(crate) use split::{ModelName, file_names, model_in};
pub use tensor::{Entry, Tensor};
pub use value::{Array, FromValue, Value};
#[cfg(feature = "download")]
pub(crate) use wire::MAX_HEADER_BYTES;
pub use write::{Writer, write};

use crate::{Error, Result};

const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
/// The most tensors in a model, over all its shards.
const MAX_TENSORS: usize = 1 << 16;

/// An open model file, or all the shards of a split one. The weights are mapped, not read.
#[derive(Debug)]
pub struct Gguf {
    path: PathBuf,
    metadata: BTreeMap<String, Value>,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

impl Gguf {
    /// Opens a file, any shard of a split model, or a folder that holds one model.
    ///
    /// The files must not be changed in place while this value or any of its tensors lives.
    ///
    /// # Errors
    /// Names the file that is missing, foreign, truncated or inconsistent, and the cause. The limits are 65,536
    /// keys, 65,536 tensors, 1,024 bytes for a name and 128 MiB for a header.
    pub fn open(path: &Path) -> Result<Self> {
        let given = if path.is_dir() {
            Self::open_file(&model_in(path)?.ok_or_else(|| Error::model(path, "holds no GGUF model"))?)?
        } else {
            Self::open_file(path)?
        };
        match given.optional("split.count")? {
            Some(count @ 2..) => Self::open_shards(&given.path, count)?.indexed(),
            _ => given.indexed(),
        }
    }

    fn indexed(mut self) -> Result<Self> {
        for (index, tensor) in self.tensors.iter().enumerate() {
            if self.by_name.insert(tensor.name.clone(), index).is_some() {
                return Err(self.error(format!("tensor {} appears twice", tensor.name)));
            }
        }
        Ok(self)
    }

    fn open_file(path: &Path) -> Result<Self> {
        Self::parse(path, tensor::Storage::map(path)?)
    }

    fn parse(path: &Path, file: tensor::Storage) -> Result<Self> {
        let (metadata, tensors) = read::parse(&Arc::new(file)).map_err(|cause| Error::model(path, cause))?;
        Ok(Self { path: path.to_owned(), metadata, tensors, by_name: HashMap::new() })
    }

    fn open_shards(given: &Path, count: usize) -> Result<Self> {
        let name = given.file_name().and_then(|name| ModelName::parse(name.to_str()?));
        let name = name.filter(|name| name.shards == Some(count)).ok_or_else(|| {
            Error::model(given, format!("one of {count} shards, so its name must end like -00001-of-{count:05}.gguf"))
        })?;
        let open_shard = |index: usize| {
            let path = given.with_file_name(name.file(index));
            if !path.try_exists().map_err(Error::io(&path))? {
                return Err(Error::model(&path, format!("shard {} of {count} is missing", index + 1)));
            }
            let shard = Self::open_file(&path)?;
            if (shard.required("split.no")?, shard.required("split.count")?) != (index, count) {
                return Err(shard.error(format!("its contents are not those of shard {} of {count}", index + 1)));
            }
            Ok(shard)
        };

        let mut whole = open_shard(0)?;
        let declared: usize = whole.required("split.tensors.count")?;
        if declared > MAX_TENSORS {
            return Err(whole.error(format!("it declares {declared} tensors; the limit is {MAX_TENSORS}")));
        }
        for index in 1..count {
            let shard = open_shard(index)?;
            if shard.optional("split.tensors.count")?.is_some_and(|total: usize| total != declared)
                || whole.tensors.len() + shard.tensors.len() > declared
            {
                return Err(shard.error("it belongs to another model than the first shard"));
            }
            whole.tensors.extend(shard.tensors);
        }
        if whole.tensors.len() != declared {
            return Err(whole.error(format!("the shards hold {} tensors, not {declared}", whole.tensors.len())));
        }
        Ok(whole)
    }

    /// The file, or the first shard.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The metadata keys, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.metadata.keys().map(String::as_str)
    }

    /// The value of a key, as the file types it.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.metadata.get(key)
    }

    /// The value of a key that may be absent. An integer of any width converts if it fits.
    ///
    /// # Errors
    /// If the value is not a `T`.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let mismatch = |value| self.error(format!("key {key} must be {}, but is {value}", T::EXPECTED));
        self.get(key).map(|value| T::from_value(value).ok_or_else(|| mismatch(value))).transpose()
    }

    /// The value of a key that must be present.
    ///
    /// # Errors
    /// If the key is missing, or its value is not a `T`.
    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.error(format!("key {key} is missing")))
    }

    /// Every tensor, in the order of the files' directories.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// An error about this file.
    pub fn error(&self, cause: impl ToString) -> Error {
        Error::model(&self.path, cause)
    }
}
