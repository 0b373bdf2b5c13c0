//! What a model predicts for given tokens: logits and perplexity.

use super::Model;
use super::sequence::Sequence;
use crate::executor::Want;
use crate::{Error, Result, cpu};

/// Tokens in a chunk of [`Model::perplexity`].
const CHUNK: usize = 512;

/// The logits of each window in turn, as `[position][vocabulary]`. It ends after an error.
pub struct Logits<'a> {
    sequence: Sequence,
    ids: &'a [u32],
    window: usize,
    /// The first position whose logits are wanted.
    first: usize,
}

/// The perplexity of the chunks scored so far.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Perplexity {
    /// e to the mean negative log-probability of a token.
    pub value: f64,
    /// The standard error of the value.
    pub error: f64,
    /// Chunks scored.
    pub chunks: usize,
    /// Whole chunks in the text.
    pub all_chunks: usize,
}

impl Model {
    /// The logits at every position, computed up to `window` tokens at a time. Above 8, a GPU takes its prompt path.
    ///
    /// # Errors
    /// If `window` is 0, there are no ids or too many for the context, or an id is out of range.
    pub fn logits<'a>(&self, ids: &'a [u32], window: usize) -> Result<Logits<'a>> {
        self.check_ids(ids)?;
        if window == 0 {
            return Err(Error::Input("a window needs at least one token".into()));
        }
        Ok(Logits { sequence: Sequence::new(self)?, ids, window, first: 0 })
    }

    /// Scores a text as `llama-perplexity` does: in separate chunks of 512 tokens, of which only the second half
    /// counts. Yields the running result after each chunk.
    ///
    /// # Errors
    /// If the model has no tokenizer, or the text is shorter than a chunk.
    pub fn perplexity(&self, text: &str) -> Result<impl Iterator<Item = Result<Perplexity>> + use<'_>> {
        let tokenizer = self.file().tokenizer()?;
        let (ids, opening) = (tokenizer.encode_prompt(text), tokenizer.encode_prompt(""));
        let all_chunks = ids.len() / CHUNK;
        if all_chunks == 0 {
            return Err(Error::Input(format!("the text has {} tokens, but perplexity needs {CHUNK}", ids.len())));
        }
        let (mut count, mut sum, mut squares) = (0.0, 0.0, 0.0);
        Ok((0..all_chunks).map(move |index| {
            // A BOS token takes the place of each chunk's first.
            let chunk = [&opening, &ids[index * CHUNK..][opening.len()..CHUNK]].concat();
            for loss in self.losses(&chunk)? {
                (count, sum, squares) = (count + 1.0, sum + loss, squares + loss * loss);
            }
            let mean: f64 = sum / count;
            let deviation = ((squares / count - mean * mean).max(0.0) / (count - 1.0)).sqrt();
            Ok(Perplexity { value: mean.exp(), error: mean.exp() * deviation, chunks: index + 1, all_chunks })
        }))
    }

    /// The negative log-probability of each token that follows a position in the second half.
    fn losses(&self, chunk: &[u32]) -> Result<Vec<f64>> {
        let first = chunk.len() / 2;
        let mut losses = Vec::new();
        for window in (Logits { first, ..self.logits(chunk, CHUNK)? }) {
            let window = window?;
            for (logits, &next) in window.chunks(self.info().vocabulary).zip(&chunk[first + 1 + losses.len()..]) {
                losses.push(cpu::log_total(logits) - f64::from(logits[next as usize]));
            }
        }
        Ok(losses)
    }
}

impl Logits<'_> {
    fn step(&mut self) -> Result<Option<Vec<f32>>> {
        while self.sequence.fed < self.ids.len() {
            let start = self.sequence.fed;
            let (stop, want) =
                if start < self.first { (self.first, Want::Nothing) } else { (self.ids.len(), Want::Values) };
            let size = self.sequence.window_size(self.window.min(stop - start), want)?;
            let values = self.sequence.run(&self.ids[start..][..size], want)?.values;
            if let Some(index) = values.iter().position(|value| !value.is_finite()) {
                return Err(Error::NotFinite(start + index / self.sequence.model.info().vocabulary));
            }
            if start >= self.first {
                return Ok(Some(values));
            }
        }
        Ok(None)
    }
}

impl Iterator for Logits<'_> {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().inspect_err(|_| self.ids = &[]).transpose()
    }
}
