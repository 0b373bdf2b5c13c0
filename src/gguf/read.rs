//! Reads and checks one file.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::tensor::{Entry, Storage, Tensor};
use super::wire::Reader;
use super::{ALIGNMENT_KEY, FromValue, MAGIC, MAX_TENSORS, Value};
use crate::quant::Format;

const MAX_KEYS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1024;

/// The metadata and tensors of a file, or what is wrong with it.
pub fn parse(file: &Arc<Storage>) -> Result<(BTreeMap<String, Value>, Vec<Tensor>), String> {
    if !file.starts_with(MAGIC) {
        return Err(if file.is_empty() { "the file is empty" } else { "not a GGUF file" }.into());
    }
    let reader = &mut Reader::new(file, MAGIC.len());
    match reader.read::<u32>()? {
        2 | 3 => {}
        version if version.swap_bytes() == 3 => return Err("big-endian GGUF files are not supported".into()),
        version => return Err(format!("GGUF version {version} is not supported, only 2 and 3")),
    }
    let tensor_count = count(reader, "tensors", MAX_TENSORS)?;
    let key_count = count(reader, "keys", MAX_KEYS)?;

    let mut metadata = BTreeMap::new();
    for _ in 0..key_count {
        let key = name(reader)?;
        let value = Value::read(reader).map_err(|cause| format!("key {key}: {cause}"))?;
        if metadata.insert(key.clone(), value).is_some() {
            return Err(format!("key {key} appears twice"));
        }
    }
    let alignment = alignment(metadata.get(ALIGNMENT_KEY))?;

    let mut directory = Vec::new();
    for _ in 0..tensor_count {
        let name = name(reader)?;
        directory.push(entry(reader, &name).map_err(|cause| format!("tensor {name}: {cause}"))?);
    }
    let data = reader.position().next_multiple_of(alignment);
    check_layout(&directory, alignment, file.len().saturating_sub(data))?;
    let tensors = directory.into_iter().map(|(entry, offset)| Tensor::new(entry, file.clone(), data + offset));
    Ok((metadata, tensors.collect()))
}

/// What every tensor's offset is a multiple of, given the value of its key.
pub fn alignment(value: Option<&Value>) -> Result<usize, String> {
    let Some(value) = value else { return Ok(32) };
    let valid = u32::from_value(value).filter(|alignment| alignment.is_power_of_two());
    valid.map(|alignment| alignment as usize).ok_or_else(|| format!("{ALIGNMENT_KEY} is {value}, not a power of two"))
}

fn count(reader: &mut Reader, what: &str, limit: usize) -> Result<usize, String> {
    match size(reader)? {
        count if count > limit => Err(format!("it declares {count} {what}; the limit is {limit}")),
        count => Ok(count),
    }
}

fn size(reader: &mut Reader) -> Result<usize, String> {
    let size = reader.read::<u64>()?;
    size.try_into().map_err(|_| format!("{size} is too large for this machine"))
}

fn name(reader: &mut Reader) -> Result<String, String> {
    let name = reader.read::<String>()?;
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(format!("a key or tensor has a name of {} bytes, not 1 to {MAX_NAME_BYTES}", name.len()));
    }
    // Names end up in messages, and so on terminals.
    if name.contains(char::is_control) {
        return Err(format!("the name {name:?} has control characters"));
    }
    Ok(name)
}

/// A tensor of the directory, and its offset in the data.
fn entry(reader: &mut Reader, name: &str) -> Result<(Entry, usize), String> {
    let dimensions = reader.read::<u32>()?;
    if dimensions > 4 {
        return Err(format!("it has {dimensions} dimensions; the limit is 4"));
    }
    let sizes = (0..dimensions).map(|_| size(reader)).collect::<Result<Vec<_>, _>>()?;
    let format = Format::from_id(reader.read()?).map_err(|error| error.to_string())?;
    Ok((Entry::new(name, &sizes, format)?, size(reader)?))
}

fn check_layout(directory: &[(Entry, usize)], alignment: usize, data_bytes: usize) -> Result<(), String> {
    let mut by_offset: Vec<_> = directory.iter().collect();
    by_offset.sort_by_key(|(_, offset)| offset);
    let (mut previous, mut end) = ("", 0);
    for (Entry { name, bytes, .. }, offset) in by_offset {
        if !offset.is_multiple_of(alignment) {
            return Err(format!("tensor {name}: its offset {offset} is not a multiple of {alignment}"));
        }
        if *offset < end {
            return Err(format!("tensors {previous} and {name} overlap"));
        }
        (previous, end) = (name, offset.saturating_add(*bytes));
        if end > data_bytes {
            return Err(format!("the file is truncated: it ends before the end of tensor {name}"));
        }
    }
    Ok(())
}
