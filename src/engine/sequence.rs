//! One of the executor's sequences, and the ids that its state stands for.

use super::Model;
use crate::executor::{Id, Output, Sampling, Timing, Token, Want, Window};
use crate::{Error, Result};

/// Windows queued at a time: one runs while the next is encoded.
pub(super) const IN_FLIGHT: usize = 2;

pub(super) struct Sequence {
    pub model: Model,
    slot: usize,
    /// Every id submitted. A failure empties it, so that the next prompt starts anew.
    fed: Vec<u32>,
}

impl Sequence {
    pub fn new(model: &Model) -> Result<Self> {
        Ok(Self { slot: model.queue().take_sequence()?, model: model.clone(), fed: Vec::new() })
    }

    pub fn fed(&self) -> &[u32] {
        &self.fed
    }

    pub fn restart(&mut self) {
        self.fed.clear();
    }

    /// Goes back to the longest prefix of `prompt` that can be reused, short of its last token, which must run.
    pub fn rewind_for(&mut self, prompt: &[u32]) {
        self.settle();
        let shared = self.fed.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(fed, new)| fed == new).count();
        let is_reachable = shared == self.fed.len() || self.model.can_rewind();
        self.fed.truncate(if is_reachable { shared } else { 0 });
    }

    pub fn submit(&mut self, ids: &[u32], want: Want, sampling: Sampling) -> Result<()> {
        let submitted = self.model.queue().submit(self.known(ids, want, sampling));
        self.fed.extend(ids);
        self.forget_on_error(submitted)
    }

    pub fn profile(&mut self, ids: &[u32], want: Want, sampling: Sampling) -> Result<Vec<Timing>> {
        let timings = self.model.queue().profile(self.known(ids, want, sampling));
        self.fed.extend(ids);
        self.forget_on_error(timings)
    }

    pub fn wait(&mut self) -> Result<Output> {
        let output = self.model.queue().wait(self.slot).expect("a window is in flight");
        self.forget_on_error(output)
    }

    /// The token that follows all that was fed: sample `index` of the only window in flight.
    pub fn sample(&mut self, index: usize) -> Result<u32> {
        let sample = self.wait()?.samples[index].ok_or(Error::NotFinite(self.fed.len() - 1));
        self.forget_on_error(sample)
    }

    /// As [`sample`](Self::sample), and feeds that token. The device starts on it before the host has seen it,
    /// unless another sequence's window has come between.
    pub fn sample_and_feed(&mut self, index: usize, sampling: Sampling) -> Result<u32> {
        let ahead = {
            let mut queue = self.model.queue();
            let window = || self.window([Id::Sampled(index)], Want::Samples, sampling);
            queue.is_last(self.slot).then(|| queue.submit(window())).transpose()
        };
        let is_ahead = self.forget_on_error(ahead)?.is_some();
        let id = self.sample(index)?;
        if is_ahead {
            self.fed.push(id);
        } else {
            self.submit(&[id], Want::Samples, sampling)?;
        }
        Ok(id)
    }

    /// Waits for the windows in flight and discards their outputs. Their tokens stay fed.
    fn settle(&mut self) {
        let mut queue = self.model.queue();
        while let Some(output) = queue.wait(self.slot) {
            if output.is_err() {
                self.fed.clear();
            }
        }
    }

    fn known(&self, ids: &[u32], want: Want, sampling: Sampling) -> Window {
        self.window(ids.iter().copied().map(Id::Known), want, sampling)
    }

    fn window(&self, ids: impl IntoIterator<Item = Id>, want: Want, sampling: Sampling) -> Window {
        let token = |(position, id)| Token { id, sequence: self.slot, position, sampling };
        Window { tokens: (self.fed.len()..).zip(ids).map(token).collect(), want, input: Vec::new() }
    }

    fn forget_on_error<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.fed.clear())
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.settle();
        self.model.queue().release(self.slot);
    }
}
