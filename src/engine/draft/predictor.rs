//! Guesses with the model's MTP block, which runs on an executor of its own for one reply at a time.

use super::Record;
use crate::Result;
use crate::engine::device::Backend;
use crate::executor::{Id, MAX_WINDOW, Sampling, Token, Want, Window};
use crate::models::{Joiner, Tapped};

/// The block starts over after this many positions. Up to here, sparse attention is dense.
const SPAN: usize = 2040;
/// The most positions that the block catches up on.
const BACKLOG: usize = 4 * MAX_WINDOW;
/// The share of guesses that a trained block is expected to get right.
const HOPE: f64 = 0.7;

pub struct Predictor {
    pub executor: Box<dyn Backend>,
    joiner: Joiner,
    pub record: Record,
    /// The reply's position that is the block's position 0.
    origin: usize,
    /// The model's taps that the block has yet to see, and the position of the first.
    taps: Vec<Vec<f32>>,
    first: usize,
}

impl Predictor {
    pub fn new(executor: Box<dyn Backend>, joiner: Joiner) -> Self {
        Self { executor, joiner, record: Record(HOPE), origin: 1, taps: Vec::new(), first: 0 }
    }

    /// Forgets the reply.
    pub fn reset(&mut self) {
        self.restart(0);
    }

    /// Takes the model's tap at a position whose token is final.
    pub fn note(&mut self, position: usize, tap: &[f32]) {
        let next = self.first + self.taps.len();
        if position < next {
            return;
        }
        if position > next || self.taps.len() == BACKLOG || position + 1 - self.origin >= SPAN {
            self.restart(position);
        }
        self.taps.push(tap.into());
        // Only drafting scores this record, so a bad one must fade to be tried again.
        self.record.0 += 0.002 * (HOPE - self.record.0).max(0.0);
    }

    /// Up to `count` tokens to follow `ids`, drawn with the random numbers that the model will use.
    pub fn guess(&mut self, ids: &[u32], count: usize, sampling: Sampling) -> Result<Vec<u32>> {
        let mut guesses = Vec::new();
        if self.taps.is_empty() || self.first + self.taps.len() + 1 != ids.len() {
            return Ok(guesses);
        }
        let mut position = self.first + 1;
        let known = self.taps.drain(..).zip(&ids[position..]);
        let mut rows: Vec<_> = known.map(|(tap, &id)| self.joiner.join(id, &tap, Tapped::Model)).collect();
        self.first = ids.len() - 1;
        while guesses.len() < count {
            let size = rows.len().min(MAX_WINDOW);
            let token = |position| {
                let own = position - self.origin;
                Token { id: Id::Known(0), sequence: 0, position: own, sampling: sampling.moved(position, own) }
            };
            let (tokens, input) =
                ((position..position + size).map(token).collect(), rows.drain(..size).flatten().collect());
            let want = if rows.is_empty() { Want::Samples } else { Want::Nothing };
            let output = self.executor.run(Window { tokens, want, input })?;
            position += size;
            if rows.is_empty() {
                let Some(id) = output.samples[size - 1] else { break };
                guesses.push(id);
                rows.push(self.joiner.join(id, &output.taps[output.taps.len() / size * (size - 1)..], Tapped::Block));
            }
        }
        Ok(guesses)
    }

    fn restart(&mut self, position: usize) {
        self.taps.clear();
        (self.first, self.origin) = (position, position + 1);
    }
}
