//! The KV cache's pages and each sequence's recurrent state, which grow with use.

use std::collections::HashMap;

use super::{PADDING, check_guard, poison};
use crate::executor::{MAX_SEQUENCES, Token};
use crate::gpu::Gpu;
use crate::gpu::launch::PAGE;
use crate::gpu::plan::{Per, Plan, Resource, State};
use crate::{Error, Result};

/// What the page table covers.
const MAX_POSITIONS: usize = 1 << 22;
/// The pool grows by an eighth, and by at least this many pages.
const GROWTH_PAGES: usize = 8;
/// Bytes that may exist twice while the pool grows.
const GROWTH_BATCH: u64 = 256 << 20;

pub struct States {
    buffers: HashMap<State, Option<wgpu::Buffer>>,
    /// `[position / PAGE][sequence]`
    pub page_table: wgpu::Buffer,
    /// Changes when buffers are replaced, which outdates bind groups.
    pub generation: u64,
    owned: [Vec<u32>; MAX_SEQUENCES],
    free: Vec<u32>,
    pages: usize,
    sequences: usize,
    guarded: bool,
}

impl States {
    pub fn new(gpu: &Gpu, plan: &Plan, guarded: bool) -> Result<Self> {
        let states = plan.resources().filter_map(|resource| match resource {
            Resource::State(state) => Some((*state, None)),
            _ => None,
        });
        Ok(Self {
            buffers: states.collect(),
            page_table: gpu.storage("page table", 4 * MAX_SEQUENCES * MAX_POSITIONS / PAGE)?,
            generation: 0,
            owned: Default::default(),
            free: Vec::new(),
            pages: 0,
            sequences: 0,
            guarded,
        })
    }

    pub fn find(&self, state: &State) -> Option<&wgpu::Buffer> {
        self.buffers.get(state)?.as_ref()
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.values().flatten().map(wgpu::Buffer::size).sum()
    }

    /// Makes room for a token.
    pub fn reserve(&mut self, gpu: &Gpu, token: &Token) -> Result<()> {
        if token.position >= MAX_POSITIONS {
            return Err(Error::ContextOverflow { tokens: token.position + 1, context: MAX_POSITIONS });
        }
        if token.sequence >= self.sequences {
            self.grow(gpu, Per::Sequence, token.sequence + 1)?;
            self.sequences = token.sequence + 1;
        }
        while self.owned[token.sequence].len() <= token.position / PAGE {
            let Some(page) = self.free.pop() else {
                let pages = self.pages + GROWTH_PAGES.max(self.pages / 8);
                self.grow(gpu, Per::Page, pages)?;
                self.free.extend((self.pages as u32..pages as u32).rev());
                self.pages = pages;
                continue;
            };
            let entry = self.owned[token.sequence].len() * MAX_SEQUENCES + token.sequence;
            gpu.queue.write_buffer(&self.page_table, 4 * entry as u64, &page.to_le_bytes());
            self.owned[token.sequence].push(page);
        }
        Ok(())
    }

    pub fn release(&mut self, sequence: usize) {
        self.free.append(&mut self.owned[sequence]);
    }

    /// Moves every state of this kind to a buffer of `count` pages or sequences.
    fn grow(&mut self, gpu: &Gpu, per: Per, count: usize) -> Result<()> {
        self.generation += 1;
        let mut doubled = 0;
        for (state, slot) in self.buffers.iter_mut().filter(|(state, _)| state.per == per) {
            let buffer = gpu.storage(state.name, count * state.bytes + PADDING)?;
            if self.guarded {
                poison(gpu, &buffer, 0);
            }
            let Some(old) = slot.replace(buffer.clone()) else { continue };
            let mut encoder = gpu.encoder();
            encoder.copy_buffer_to_buffer(&old, 0, &buffer, 0, old.size().min(buffer.size()));
            let submission = gpu.submit(encoder.finish())?;
            // Outdated bind groups still hold it.
            old.destroy();
            doubled += old.size();
            if doubled > GROWTH_BATCH {
                gpu.wait(submission)?;
                doubled = 0;
            }
        }
        Ok(())
    }

    pub fn check_guards(&self, gpu: &Gpu) -> Result<()> {
        let mut buffers = self.buffers.values().flatten();
        buffers.try_for_each(|buffer| check_guard(gpu, buffer, buffer.size() as usize - PADDING))
    }
}
