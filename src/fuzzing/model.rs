//! From a GGUF file to a plan of kernel launches.

use std::sync::LazyLock;

use super::Choices;
use crate::gguf::{Entry, Gguf, Value};
use crate::gpu::assert_can_be_planned;
use crate::models::fixtures::{Fixture, NAMES};
use crate::models::{self, Architecture};
use crate::quant::Format;
use crate::text::{Template, Tokenizer};

/// Holds the header of every fixture.
const HEADER_BYTES: usize = 16 << 10;

static FIXTURES: LazyLock<Vec<Fixture>> = LazyLock::new(|| {
    let drafting = ["qwen35moe", "qwen4exp"].map(|name| Fixture::new(name).with_draft_block());
    NAMES.map(Fixture::new).into_iter().chain(drafting).map(Fixture::with_text).collect()
});

/// A model file with a damaged header.
pub fn gguf(input: &[u8]) -> bool {
    static FILES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
        let folder = tempfile::tempdir().unwrap();
        FIXTURES.iter().map(|fixture| std::fs::read(fixture.write(folder.path())).unwrap()).collect()
    });
    let mut choices = Choices(input);
    let chosen = choices.below(FILES.len());
    let mut bytes = FILES[chosen].clone();
    choices.damage(&mut bytes, HEADER_BYTES);
    let Ok(file) = Gguf::from_bytes(bytes) else { return false };
    // Building a tokenizer takes longer than all the rest.
    if FIXTURES[chosen].keys.iter().any(|(key, sound)| key.starts_with("tokenizer.") && file.get(key) != Some(sound)) {
        _ = (Tokenizer::from_gguf(&file).map(|tokenizer| tokenizer.encode_prompt("a b")), Template::from_gguf(&file));
    }
    models::build(&file).map(|model| plan(&file, &model)).is_ok()
}

/// A model file whose tensors agree with its keys, whatever sizes those give.
pub fn shapes(input: &[u8]) -> bool {
    resized(input).map(|(file, model)| plan(&file, &model)).is_some()
}

fn plan(file: &Gguf, model: &Architecture) {
    let draft = models::draft_block(file, file, model).ok().flatten();
    draft.iter().map(|draft| &draft.graph).chain([&model.graph]).for_each(assert_can_be_planned);
}

pub(crate) fn resized(input: &[u8]) -> Option<(Gguf, Architecture)> {
    let mut choices = Choices(input);
    let fixture = choices.of(&FIXTURES);
    let mut keys = fixture.keys.clone();
    keys.retain(|key, _| !key.starts_with("tokenizer."));
    let names = Vec::from_iter(keys.keys().cloned());
    let mut tensors = Vec::from_iter(fixture.tensors.iter().map(|tensor| (&tensor.name, tensor.shape)));
    while !choices.0.is_empty() {
        match choices.below(8) {
            0 => {
                let list = Vec::from_iter((0..choices.below(8)).map(|_| choices.size()));
                keys.insert(choices.of(&names).clone(), list.into());
            }
            1 => {
                // Some sizes have no key, and come from the first tensor that has them.
                let (chosen, axis) = (choices.below(tensors.len()), choices.below(2));
                tensors[chosen].1[axis] = choices.size() as usize;
            }
            _ => _ = keys.insert(choices.of(&names).clone(), Value::from(choices.size())),
        }
    }
    // The builder names one wrong shape at a time, with the right one.
    for _ in 0..2 * tensors.len() {
        let entries = tensors.iter().map(|(name, shape)| Entry::new(*name, shape, Format::F16).ok());
        let file = Gguf::of_filler(keys.clone(), entries.collect::<Option<_>>()?)?;
        let error = match models::build(&file) {
            Ok(model) => return Some((file, model)),
            Err(error) => error.to_string(),
        };
        let (name, rest) = error.split_once("tensor ")?.1.split_once(" has the shape")?;
        let wanted: Vec<usize> = serde_json::from_str(rest.split_once("must have ")?.1).ok()?;
        let (_, shape) = tensors.iter_mut().find(|(other, _)| *other == name)?;
        *shape = std::array::from_fn(|axis| *wanted.get(axis).unwrap_or(&1));
    }
    None
}
