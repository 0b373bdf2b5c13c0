//! Byte-level BPE, built from a GGUF's metadata.

use std::ops::Range;

use tokenizers::EncodeOptions;
use tokenizers::models::bpe::{BPE, BpeConfig, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pipeline::{Model, Normalizer};

use super::literals::{Literals, encode_around};
use super::splitter::Splitter;
use crate::Result;
use crate::gguf::Gguf;

/// The markers that end a reply in the supported families, whichever of them a file's keys name.
const END_MARKERS: [&str; 5] = ["<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|return|>", "<|call|>"];

/// The most bytes merged in one call. `tokenizers` takes 4 GiB, and normalising can triple a text.
const MAX_RUN: usize = 1 << 30;

/// Turns text into token ids and back.
///
/// A *marker* is a token that gives a chat its structure, such as `<|im_end|>` or `</think>`.
/// Only a [`Template`](super::Template) produces those: here their spelling is ordinary text.
pub struct Tokenizer {
    merger: tokenizers::Tokenizer,
    added_words: Literals,
    pub(super) markers: Literals,
    bytes: Vec<Box<[u8]>>,
    /// The token that opens every prompt, if the file asks for one.
    bos: Option<u32>,
    ends: Vec<u32>,
}

impl Tokenizer {
    /// Builds the tokenizer that the file describes.
    ///
    /// # Errors
    /// If the file has no tokenizer, a damaged one, or one of a kind that is not supported.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let splitter = splitter(gguf)?;
        let tokens: Vec<&str> = gguf.required("tokenizer.ggml.tokens")?;
        let types: Vec<i32> = gguf.optional("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; tokens.len()]);
        if types.len() != tokens.len() {
            return Err(gguf.error(format!("has {} tokens but {} token types", tokens.len(), types.len())));
        }

        let mut vocab = Vocab::with_capacity(tokens.len());
        let (mut markers, mut added_words, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        for ((id, &token), &token_type) in (0..).zip(&tokens).zip(&types) {
            let kind = Kind::of(token, token_type);
            match kind {
                Kind::Merged => _ = vocab.entry(token.to_owned()).or_insert(id),
                Kind::AddedWord => added_words.push((token.to_owned(), id)),
                Kind::Marker => markers.push((token.to_owned(), id)),
                Kind::Unused => {}
            }
            bytes.push(kind.bytes(token));
        }
        let markers = Literals::new(markers).map_err(|cause| gguf.error(cause))?;
        let added_words = Literals::new(added_words).map_err(|cause| gguf.error(cause))?;

        let mut ends: Vec<u32> = END_MARKERS.iter().filter_map(|marker| markers.id(marker)).collect();
        for role in ["eos", "eot", "eom"] {
            ends.extend(token_in_role(gguf, role, tokens.len())?);
        }
        if markers.id("<|return|>").is_some() {
            // Harmony closes the reasoning with this, and some files wrongly name it as an end.
            ends.retain(|&id| Some(id) != markers.id("<|end|>"));
        }
        let bos = if gguf.optional("tokenizer.ggml.add_bos_token")? == Some(true) {
            let bos = token_in_role(gguf, "bos", tokens.len())?;
            Some(bos.ok_or_else(|| gguf.error("asks for a BOS token but has no `tokenizer.ggml.bos_token_id`"))?)
        } else {
            None
        };
        Ok(Self { merger: merger(gguf, splitter, vocab)?, added_words, markers, bytes, bos, ends })
    }

    /// Whether the file has a tokenizer of a kind that is supported. Unlike building it, this takes no time.
    pub(crate) fn check_kind(gguf: &Gguf) -> Result<()> {
        splitter(gguf).map(drop)
    }

    /// The ids of plain text. Text that looks like a marker stays text.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        self.encode_into(text, &mut ids);
        ids
    }

    /// The ids of a raw prompt: plain text, after a BOS token if the file asks for one.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        self.encode_marked_prompt(text, std::iter::empty())
    }

    /// The number of tokens. A model may have more logits than this.
    #[expect(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// What a token spells, which may be part of a character. Padding, and ids beyond the list, spell nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    /// Whether generation stops at this token.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    pub(crate) fn ends(&self) -> &[u32] {
        &self.ends
    }

    /// The spelling of a token, if it is a marker.
    pub(super) fn marker(&self, id: u32) -> Option<&str> {
        str::from_utf8(self.bytes(id)).ok().filter(|spelling| self.markers.id(spelling) == Some(id))
    }

    /// Whether a template starts each message with this token.
    pub(crate) fn opens_turn(&self, id: u32) -> bool {
        matches!(self.bytes(id), b"<|im_start|>" | b"<|start|>" | b"<|start_of_role|>")
    }

    /// The ids of the library's own text, in which markers count.
    pub(crate) fn encode_markup(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        encode_around(text, self.markers.find(text), &mut ids, |text, ids| self.encode_into(text, ids));
        ids
    }

    /// The ids of a prompt that has markers at the given places and plain text between them.
    pub(super) fn encode_marked_prompt(
        &self,
        text: &str,
        markers: impl Iterator<Item = (Range<usize>, u32)>,
    ) -> Vec<u32> {
        let mut ids = Vec::new();
        encode_around(text, markers, &mut ids, |text, ids| self.encode_into(text, ids));
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    fn encode_into(&self, text: &str, ids: &mut Vec<u32>) {
        encode_around(text, self.added_words.find(text), ids, |mut text, ids| {
            let mut tokens = Vec::new();
            while !text.is_empty() {
                let (run, rest) = text.split_at(text.floor_char_boundary(MAX_RUN));
                self.merger.encode_into(run, &EncodeOptions::no_specials(), &mut tokens).expect("the run is short");
                text = rest;
            }
            ids.extend(tokens.iter().map(|token| token.id()));
        });
    }
}

/// The id of the token that plays `role` (`bos`, `eos`, …), checked against the size of the vocabulary.
pub(super) fn token_in_role(gguf: &Gguf, role: &str, tokens: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    match gguf.optional::<u32>(&key)? {
        Some(id) if id as usize >= tokens => Err(gguf.error(format!("`{key}` is {id}, but there are {tokens} tokens"))),
        id => Ok(id),
    }
}

fn splitter(gguf: &Gguf) -> Result<&'static Splitter> {
    match gguf.optional::<&str>("tokenizer.ggml.model")? {
        Some("gpt2") => {}
        None | Some("none" | "no_vocab") => return Err(gguf.error("has no tokenizer, so it cannot take text")),
        Some(other) => {
            return Err(gguf.error(format!("the tokenizer `{other}` is not supported, only byte-level BPE")));
        }
    }
    Splitter::named(gguf.required("tokenizer.ggml.pre")?).map_err(|cause| gguf.error(cause))
}

/// Normalises, splits and merges. It is given no markers, so that no text can become one.
fn merger(gguf: &Gguf, splitter: &Splitter, vocab: Vocab) -> Result<tokenizers::Tokenizer> {
    for key in ["tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"] {
        if gguf.optional(key)? == Some(true) {
            return Err(gguf.error(format!("`{key}` is not supported")));
        }
    }
    let composes = gguf.optional("tokenizer.ggml.normalizer.nfc")?.unwrap_or(splitter.composes);
    if vocab.is_empty() {
        return Err(gguf.error("has no tokens for ordinary text"));
    }

    let pair = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(gguf.error(format!("the tokenizer's merge {merge:?} is not a pair"))),
    };
    let mut config = BpeConfig::default();
    config.merges =
        gguf.required::<Vec<&str>>("tokenizer.ggml.merges")?.into_iter().map(pair).collect::<Result<_>>()?;
    config.vocab = vocab;
    config.byte_level = true;
    config.ignore_merges = splitter.prefers_whole_words;

    let damaged = |cause| gguf.error(format!("the tokenizer is damaged: {cause}"));
    // `tokenizers` asserts limits of its tables that no trained vocabulary reaches.
    let model = std::panic::catch_unwind(|| BPE::from_config(config));
    let model = model.unwrap_or_else(|_| Err("its merges are too dense".into())).map_err(damaged)?;
    Ok(tokenizers::Tokenizer::from_parts(
        Default::default(),
        Vec::from_iter(composes.then_some(Normalizer::NFC(NFC))),
        None,
        splitter.build().map_err(damaged)?,
        Model::BPE(model),
        Default::default(),
        None,
        Default::default(),
        None,
        None,
    ))
}

/// How a token comes about.
#[derive(Clone, Copy)]
enum Kind {
    Merged,
    /// Added to the vocabulary after training, and matched wherever text spells it.
    AddedWord,
    Marker,
    Unused,
}

impl Kind {
    fn of(token: &str, token_type: i32) -> Self {
        const UNKNOWN: i32 = 2;
        const CONTROL: i32 = 3;
        const USER_DEFINED: i32 = 4;
        const UNUSED: i32 = 5;
        match token_type {
            _ if token.is_empty() => Self::Unused,
            UNUSED => Self::Unused,
            UNKNOWN | CONTROL => Self::Marker,
            // Qwen's `<think>` and `<tool_call>` have the same type as words that a fine-tune adds.
            USER_DEFINED if token.starts_with(['<', '[']) => Self::Marker,
            USER_DEFINED => Self::AddedWord,
            _ => Self::Merged,
        }
    }

    fn bytes(self, token: &str) -> Box<[u8]> {
        match self {
            Self::Merged => {
                token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.as_bytes().into())
            }
            Self::AddedWord | Self::Marker => token.as_bytes().into(),
            Self::Unused => Box::default(),
        }
    }
}

/// The byte that a letter of the byte-level alphabet stands for.
/// Visible Latin-1 stands for itself, and the other 68 bytes follow in order from U+0100.
pub(super) fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
