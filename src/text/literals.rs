//! Tokens that are found by their spelling rather than built by merges.

use std::ops::Range;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};

pub(super) struct Literals {
    finder: AhoCorasick,
    tokens: Vec<(String, u32)>,
}

impl Literals {
    pub fn new(tokens: Vec<(String, u32)>) -> Result<Self, BuildError> {
        let spellings = tokens.iter().map(|(spelling, _)| spelling);
        Ok(Self { finder: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?, tokens })
    }

    /// Where each occurs in `text`, with its id.
    pub fn find(&self, text: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.finder.find_iter(text).map(|found| (found.range(), self.tokens[found.pattern().as_usize()].1))
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.find(spelling).next().filter(|(range, _)| range.len() == spelling.len()).map(|(_, id)| id)
    }

    pub fn spellings(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter().map(|(spelling, _)| spelling.as_str())
    }
}

/// Appends the `found` tokens of `text` to `ids`, and leaves the text around them to `encode`.
pub(super) fn encode_around(
    text: &str,
    found: impl Iterator<Item = (Range<usize>, u32)>,
    ids: &mut Vec<u32>,
    encode: impl Fn(&str, &mut Vec<u32>),
) {
    let mut done = 0;
    for (range, id) in found {
        encode(&text[done..range.start], ids);
        ids.push(id);
        done = range.end;
    }
    encode(&text[done..], ids);
}
