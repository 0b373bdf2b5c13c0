//! Keeps the caller's text from becoming markers on its way through a template.
//!
//! A template joins its own text and the caller's into one string. So each of the caller's characters that
//! could open or close a marker goes in behind an escape character. The escapes come out again before
//! tokenizing, and a marker that would include an escaped character stays text. That also holds for one
//! that is put together from two messages.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::{Map, Value};

use super::literals::Literals;

/// A rare ideograph. Being printable, caseless and no space, it passes through string filters unchanged.
pub(super) const ESCAPE: char = '\u{2a6d6}';

/// Escapes text for a template. The default one knows of no markers.
#[derive(Default)]
pub(super) struct Quoter<'a> {
    markers: Option<&'a Literals>,
    brackets: BTreeSet<char>,
}

impl<'a> Quoter<'a> {
    pub fn new(markers: &'a Literals) -> Self {
        let brackets = markers.spellings().flat_map(|marker| {
            // Letters and spaces are left alone where possible: templates compare names and trim text.
            let mut signs = marker.chars().filter(|c| !c.is_alphanumeric() && !c.is_whitespace());
            [signs.next().or(marker.chars().next()), signs.next_back()]
        });
        Self { markers: Some(markers), brackets: brackets.flatten().collect() }
    }

    pub fn text(&self, text: &str) -> String {
        // Some templates make a tag of every key in a tool's schema.
        let mut names_marker = self.markers.is_some_and(|markers| markers.id(&format!("<{text}>")).is_some());
        let mut quoted = String::with_capacity(text.len());
        for c in text.chars() {
            if std::mem::take(&mut names_marker) || c == ESCAPE || self.brackets.contains(&c) {
                quoted.push(ESCAPE);
            }
            quoted.push(c);
        }
        quoted
    }

    pub fn object(&self, object: &Map<String, Value>) -> Map<String, Value> {
        object.iter().map(|(key, value)| (self.text(key), self.json(value))).collect()
    }

    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(object) => self.object(object).into(),
            scalar => scalar.clone(),
        }
    }
}

/// A template's output without the escapes.
pub(super) struct Unquoted {
    pub text: String,
    /// The offsets of the characters that were escaped, ascending.
    escaped: Vec<usize>,
}

impl Unquoted {
    pub fn new(quoted: &str) -> Self {
        let (mut text, mut escaped) = (String::with_capacity(quoted.len()), Vec::new());
        let mut chars = quoted.chars();
        while let Some(c) = chars.next() {
            if c == ESCAPE {
                escaped.push(text.len());
                text.extend(chars.next());
            } else {
                text.push(c);
            }
        }
        Self { text, escaped }
    }

    /// The markers that the template wrote itself.
    pub fn own_markers(&self, markers: &Literals) -> impl Iterator<Item = (Range<usize>, u32)> {
        let escaped_before = |end| self.escaped.partition_point(|&offset| offset < end);
        markers.find(&self.text).filter(move |(range, _)| escaped_before(range.start) == escaped_before(range.end))
    }
}
