//! Small tokenizers for tests.

use super::tokenizer::byte_of;
use crate::gguf::Value;
#[cfg(test)]
use crate::gguf::{self, Gguf};

const CONTROL: [&str; 11] = [
    "<s>",
    "<|end_of_text|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|user|>",
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
];
const USER_DEFINED: [&str; 3] = ["<think>", "</think>", "moebius"];

/// The keys of a tokenizer in which token N is byte N, the `merges` follow, and then markers and one padding token.
pub(crate) fn tokenizer_keys(pre: &str, merges: &[(&[u8], &[u8])]) -> Vec<(&'static str, Value)> {
    let letter = |&byte: &u8| ('\0'..).find(|&letter| byte_of(letter) == Some(byte)).unwrap();
    let spell = |bytes: &[u8]| bytes.iter().map(letter).collect::<String>();
    let (tokens, types): (Vec<String>, Vec<i32>) = (0..=255)
        .map(|byte| (spell(&[byte]), 1))
        .chain(merges.iter().map(|(left, right)| (spell(left) + &spell(right), 1)))
        .chain(CONTROL.map(|token| (token.into(), 3)))
        .chain(USER_DEFINED.map(|token| (token.into(), 4)))
        .chain([("[PAD]".into(), 5)])
        .unzip();
    let bos = 256 + merges.len() as u32;
    let merges: Vec<String> = merges.iter().map(|(left, right)| spell(left) + " " + &spell(right)).collect();
    vec![
        ("tokenizer.ggml.model", "gpt2".into()),
        ("tokenizer.ggml.pre", pre.into()),
        ("tokenizer.ggml.tokens", tokens.into()),
        ("tokenizer.ggml.token_type", types.into()),
        ("tokenizer.ggml.merges", merges.into()),
        ("tokenizer.ggml.bos_token_id", bos.into()),
        ("tokenizer.ggml.eos_token_id", (bos + 1).into()),
    ]
}

/// Writes and opens a file of `keys`, with `changes` added or put in their place.
#[cfg(test)]
pub(super) fn open(mut keys: Vec<(&'static str, Value)>, changes: &[(&'static str, Value)]) -> Gguf {
    keys.retain(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
    keys.extend_from_slice(changes);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    gguf::write(&path, &keys, &[]).unwrap();
    Gguf::open(&path).unwrap()
}
