mod calls;
mod reply;
mod template;
mod tokenizer;

use super::fixture::{open, tokenizer_keys};
use super::{Template, Tokenizer};
use crate::gguf::{Gguf, Value};

/// A file whose tokenizer joins two newlines and nothing else.
fn file(changes: &[(&'static str, Value)]) -> Gguf {
    open(tokenizer_keys("qwen2", &[(b"\n", b"\n")]), changes)
}

fn chat(source: &str) -> (Tokenizer, Template) {
    let gguf = file(&[("tokenizer.chat_template", source.into())]);
    (Tokenizer::from_gguf(&gguf).unwrap(), Template::from_gguf(&gguf).unwrap())
}

/// The ids of `parts`: one that is exactly a marker is that token, and any other is plain text.
fn ids(tokenizer: &Tokenizer, parts: &[&str]) -> Vec<u32> {
    let encode = |part: &&str| tokenizer.markers.id(part).map_or_else(|| tokenizer.encode(part), |id| vec![id]);
    parts.iter().flat_map(encode).collect()
}

#[track_caller]
fn assert_fails<T>(result: crate::Result<T>, cause: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(cause), "{message:?} does not mention {cause:?}");
}
