//! Generation, as token ids: the prompt in full windows, then one token at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::ReplyOptions;
use super::sequence::{IN_FLIGHT, Sequence};
use crate::Result;
use crate::executor::{MAX_WINDOW, Sampling, Want};

/// What one window of [`Tokens`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// It read a part of the prompt.
    Prompt,
    /// It sampled this token.
    Token(u32),
}

/// How far a reply has come, in tokens, and how long that took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The whole prompt.
    pub prompt: usize,
    /// The start of the prompt that the chat already held.
    pub reused: usize,
    /// The part of the prompt that is done, the reused part included.
    pub read: usize,
    /// Tokens sampled, an end token included.
    pub generated: usize,
    /// From the start until the first token.
    pub prompt_time: Duration,
    /// From the first token until the latest.
    pub decode_time: Duration,
}

/// Generates ids until the limit or the end of the context, paying no heed to end tokens. It ends after an error.
///
/// The device works at most one window ahead of the caller, so dropping this cancels it.
pub struct Tokens<'a> {
    sequence: &'a mut Sequence,
    prompt: Vec<u32>,
    sampling: Sampling,
    limit: usize,
    /// The sizes of the windows in flight, oldest first.
    in_flight: VecDeque<usize>,
    counts: Counts,
    start: Instant,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(sequence: &'a mut Sequence, prompt: Vec<u32>, options: &ReplyOptions) -> Result<Self> {
        let sampling = options.sampling(&sequence.model.file().gguf)?;
        sequence.model.check_ids(&prompt)?;
        // The last token is never fed, so it needs no place in the context.
        let room = sequence.model.context() - prompt.len() + 1;
        let limit = options.max_tokens.map_or(room, |most| most.min(room));
        sequence.rewind_for(&prompt);
        let reused = sequence.fed().len();
        let counts = Counts { prompt: prompt.len(), reused, read: reused, ..Counts::default() };
        Ok(Self { sequence, prompt, sampling, limit, in_flight: VecDeque::new(), counts, start: Instant::now() })
    }

    /// The work so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    fn step(&mut self) -> Result<Step> {
        while self.in_flight.len() < IN_FLIGHT && self.sequence.fed().len() < self.prompt.len() {
            let rest = &self.prompt[self.sequence.fed().len()..];
            let (ids, want) =
                if rest.len() > MAX_WINDOW { (&rest[..MAX_WINDOW], Want::Nothing) } else { (rest, Want::Samples) };
            self.sequence.submit(ids, want, self.sampling)?;
            self.in_flight.push_back(ids.len());
        }
        let size = self.in_flight.pop_front().expect("a window is in flight until the limit");
        if self.counts.read + size < self.prompt.len() {
            self.sequence.wait()?;
            self.counts.read += size;
            self.counts.prompt_time = self.start.elapsed();
            return Ok(Step::Prompt);
        }

        let id = if self.counts.generated + 1 < self.limit {
            self.in_flight.push_back(1);
            self.sequence.sample_and_feed(size - 1, self.sampling)?
        } else {
            self.sequence.sample(size - 1)?
        };
        let elapsed = self.start.elapsed();
        if self.counts.generated == 0 {
            (self.counts.read, self.counts.prompt_time) = (self.prompt.len(), elapsed);
        }
        self.counts.generated += 1;
        self.counts.decode_time = elapsed - self.counts.prompt_time;
        Ok(Step::Token(id))
    }
}

impl Iterator for Tokens<'_> {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.counts.generated < self.limit).then(|| self.step().inspect_err(|_| self.limit = 0))
    }
}
