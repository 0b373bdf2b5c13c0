//! Guesses with the model's MTP block, which runs on an executor of its own, with a sequence for each of the model's.

use std::collections::VecDeque;

use super::Record;
use crate::Result;
use crate::engine::device::Backend;
use crate::executor::{Id, MAX_SEQUENCES, MAX_WINDOW, Sampling, TAPPED_TOKENS, Token, Want, Window};
use crate::models::{Joiner, Tapped};

/// The block starts over after this many positions. Up to here, sparse attention is dense.
const SPAN: usize = 2040;
/// The share of guesses that a trained block is expected to get right.
const HOPE: f64 = 0.7;

pub struct Predictor {
    pub executor: Box<dyn Backend>,
    joiner: Joiner,
    pub record: Record,
    tracks: [Track; MAX_SEQUENCES],
}

/// What the block knows of one reply.
#[derive(Default)]
struct Track {
    /// The model's latest taps that the block has yet to see, and the position of the first.
    taps: VecDeque<Vec<f32>>,
    first: usize,
    /// The position of the first tap that it has seen, which is the block's position 0.
    origin: usize,
}

impl Predictor {
    pub fn new(executor: Box<dyn Backend>, joiner: Joiner) -> Self {
        Self { executor, joiner, record: Record(HOPE), tracks: Default::default() }
    }

    /// Forgets a reply.
    pub fn release(&mut self, sequence: usize) {
        self.tracks[sequence] = Track::default();
        self.executor.release(sequence);
    }

    /// Takes the model's tap at a position whose token is final.
    pub fn note(&mut self, sequence: usize, position: usize, tap: &[f32]) {
        let track = &mut self.tracks[sequence];
        let next = track.first + track.taps.len();
        if position < next {
            return;
        }
        if position > next {
            *track = Track { taps: VecDeque::new(), first: position, origin: position };
        }
        let is_full = track.taps.len() == TAPPED_TOKENS;
        if is_full || position - track.origin >= SPAN {
            track.first += usize::from(track.taps.pop_front_if(|_| is_full).is_some());
            track.origin = track.first;
        }
        track.taps.push_back(tap.into());
        // Only drafting scores this record, so a bad one must fade to be tried again.
        self.record.0 += 0.002 * (HOPE - self.record.0).max(0.0);
    }

    /// Whether the next guess has more than a window to catch up on.
    pub fn is_behind(&self, sequence: usize) -> bool {
        self.tracks[sequence].taps.len() > MAX_WINDOW
    }

    /// Up to `count` tokens to follow `ids`, drawn with the random numbers that the model will use.
    pub fn guess(&mut self, sequence: usize, ids: &[u32], count: usize, sampling: Sampling) -> Result<Vec<u32>> {
        let (track, mut guesses) = (&mut self.tracks[sequence], Vec::new());
        if track.taps.is_empty() || track.first + track.taps.len() + 1 != ids.len() {
            return Ok(guesses);
        }
        // At each position, the block takes that token and the tap of the one before.
        let mut position = track.first + 1;
        let known = track.taps.drain(..).zip(&ids[position..]);
        let mut rows: Vec<_> = known.map(|(tap, &id)| self.joiner.join(id, &tap, Tapped::Model)).collect();
        track.first = ids.len() - 1;
        while guesses.len() < count {
            let size = rows.len().min(MAX_WINDOW);
            let token = |position| {
                let own = position - 1 - track.origin;
                Token { id: Id::Known(0), sequence, position: own, sampling: sampling.moved(position, own) }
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
}
