//! Shares one executor among sequences, handing each the outputs of its own windows.

use std::collections::VecDeque;

use super::device::Backend;
use crate::executor::{MAX_SEQUENCES, Output, Timing, Window};
use crate::gpu::Memory;
use crate::{Error, Result};

pub(super) struct Queue {
    executor: Box<dyn Backend>,
    taken: [bool; MAX_SEQUENCES],
    /// The sequence of each window that the executor holds, oldest first.
    running: VecDeque<usize>,
    /// Outputs that had to be collected to reach those of other sequences.
    finished: [VecDeque<Result<Output>>; MAX_SEQUENCES],
}

impl Queue {
    pub fn new(executor: Box<dyn Backend>) -> Self {
        Self { executor, taken: Default::default(), running: VecDeque::new(), finished: Default::default() }
    }

    pub fn take_sequence(&mut self) -> Result<usize> {
        let free = self.taken.iter().position(|taken| !taken);
        let free = free.ok_or_else(|| Error::Input(format!("a model holds at most {MAX_SEQUENCES} chats at once")))?;
        self.taken[free] = true;
        Ok(free)
    }

    /// The sequence must have no outputs left to wait for.
    pub fn release(&mut self, sequence: usize) {
        self.executor.release(sequence);
        self.taken[sequence] = false;
    }

    /// The window's tokens all belong to one sequence.
    pub fn submit(&mut self, window: Window) -> Result<()> {
        let sequence = window.tokens[0].sequence;
        self.executor.submit(window)?;
        self.running.push_back(sequence);
        Ok(())
    }

    /// Whether a window submitted now would directly follow one of this sequence, and so could read its samples.
    pub fn is_last(&self, sequence: usize) -> bool {
        self.running.back() == Some(&sequence)
    }

    /// The sequence's oldest output, or `None` if it has had them all.
    pub fn wait(&mut self, sequence: usize) -> Option<Result<Output>> {
        while self.finished[sequence].is_empty() && self.running.contains(&sequence) {
            self.collect();
        }
        self.finished[sequence].pop_front()
    }

    pub fn profile(&mut self, window: Window) -> Result<Vec<Timing>> {
        while !self.running.is_empty() {
            self.collect();
        }
        self.executor.profile(window)
    }

    pub fn memory(&self) -> Option<Memory> {
        self.executor.gpu_memory()
    }

    fn collect(&mut self) {
        if let Some(sequence) = self.running.pop_front() {
            self.finished[sequence].push_back(self.executor.wait());
        }
    }
}
