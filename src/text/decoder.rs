//! Tokens to text, one at a time.

use super::Tokenizer;

/// Decodes a stream of tokens, whose borders may fall inside characters.
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The start of a character that the next token may complete.
    held: Vec<u8>,
}

impl<'a> Decoder<'a> {
    /// Starts a stream.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, held: Vec::new() }
    }

    /// The text that this token completes, which may be empty. Invalid bytes become U+FFFD.
    pub fn push(&mut self, id: u32) -> String {
        self.held.extend(self.tokenizer.bytes(id));
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete = self.held.len() - if may_continue { tail.len() } else { 0 };
        let tail = self.held.split_off(complete);
        let text = self.finish();
        self.held = tail;
        text
    }

    /// Ends the stream: U+FFFD if it stopped inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}
