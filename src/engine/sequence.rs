//! One of the executor's sequences, borrowed to run windows that are no part of a reply.

use super::Model;
use crate::executor::{Id, MAX_SEQUENCES, Output, Sampling, Token, Want, Window};
use crate::{Error, Result};

pub(super) struct Sequence {
    pub model: Model,
    slot: usize,
    /// The next position.
    pub fed: usize,
}

impl Sequence {
    pub fn new(model: &Model) -> Result<Self> {
        let slot = model.worker().call(|scheduler| Ok(scheduler.take_sequence()))?;
        let slot =
            slot.ok_or_else(|| Error::Input(format!("all {MAX_SEQUENCES} of the model's sequences are in use")))?;
        Ok(Self { slot, model: model.clone(), fed: 0 })
    }

    /// How many of the `waiting` tokens the next window should take.
    pub fn window_size(&self, waiting: usize, want: Want) -> Result<usize> {
        let position = self.fed;
        self.model.worker().call(move |scheduler| Ok(scheduler.executor().window_size(position, waiting, want)))
    }

    pub fn run(&mut self, ids: &[u32], want: Want) -> Result<Output> {
        let window = Window { tokens: self.feed(ids, Sampling::GREEDY), want, input: Vec::new() };
        self.model.worker().call(|scheduler| scheduler.executor().run(window))
    }

    /// Takes on the kept state that covers the most of `ids`. The sequence must be new.
    pub fn resume(&mut self, ids: Vec<u32>) -> Result<()> {
        let slot = self.slot;
        self.fed = self.model.worker().call(move |scheduler| scheduler.restore(slot, &ids))?;
        Ok(())
    }

    /// The next tokens, which the caller must run.
    pub fn feed(&mut self, ids: &[u32], sampling: Sampling) -> Vec<Token> {
        let token = |(position, &id)| Token { id: Id::Known(id), sequence: self.slot, position, sampling };
        let tokens = (self.fed..).zip(ids).map(token).collect();
        self.fed += ids.len();
        tokens
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        let slot = self.slot;
        self.model.worker().post(move |scheduler| scheduler.release(slot));
    }
}
