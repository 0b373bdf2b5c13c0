//! The KV cache's pages and each sequence's recurrent state, which grow with use.

mod saved;
mod size;

pub use size::StateSize;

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
    /// By op, then by name.
    buffers: Vec<(State, Option<wgpu::Buffer>)>,
    /// `[position / PAGE][sequence]`
    pub page_table: wgpu::Buffer,
    /// Changes when buffers are replaced, which outdates bind groups.
    pub generation: u64,
    owned: [Vec<u32>; MAX_SEQUENCES],
    free: Vec<u32>,
    /// For each page of the pool, the sequences and snapshots that hold it.
    users: Vec<u32>,
    shelf: saved::Shelf,
    sequences: usize,
    guarded: bool,
}

impl States {
    pub fn new(gpu: &Gpu, plan: &Plan, guarded: bool) -> Result<Self> {
        let states = plan.resources().filter_map(|resource| match resource {
            Resource::State(state) => Some((*state, None)),
            _ => None,
        });
        let mut buffers: Vec<_> = states.collect();
        buffers.sort_by_key(|(state, _)| order(state));
        buffers.dedup_by_key(|(state, _)| *state);
        Ok(Self {
            buffers,
            page_table: gpu.storage("page table", 4 * MAX_SEQUENCES * MAX_POSITIONS / PAGE)?,
            generation: 0,
            owned: Default::default(),
            free: Vec::new(),
            users: Vec::new(),
            shelf: Default::default(),
            sequences: 0,
            guarded,
        })
    }

    pub fn find(&self, state: &State) -> Option<&wgpu::Buffer> {
        let index = self.buffers.binary_search_by_key(&order(state), |(state, _)| order(state)).ok()?;
        self.buffers[index].1.as_ref()
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.iter().flat_map(|(_, buffer)| buffer).map(wgpu::Buffer::size).sum::<u64>() + self.shelf.bytes()
    }

    /// The bytes that would be allocated for these sequences, each with its length, and `more` pages.
    pub fn growth(&self, lengths: impl Iterator<Item = (usize, usize)>, more: usize) -> u64 {
        let (mut sequences, mut needed) = (self.sequences, self.users.len() - self.free.len() + more);
        for (sequence, length) in lengths {
            sequences = sequences.max(sequence + 1);
            needed += length.min(MAX_POSITIONS).div_ceil(PAGE).saturating_sub(self.owned[sequence].len());
        }
        let mut pages = self.users.len();
        while pages < needed {
            pages = grown(pages);
        }
        // Buffers that do not exist yet have their padding to come.
        let padding = self.buffers.iter().filter(|(_, buffer)| buffer.is_none()).count() * (PADDING + 16);
        (pages - self.users.len()) as u64 * self.size(Per::Page)
            + (sequences - self.sequences) as u64 * self.size(Per::Sequence)
            + padding as u64
    }

    /// At most what this many more tokens of any one sequence would allocate.
    pub fn growth_for_any(&self, tokens: usize) -> u64 {
        let next = self.sequences.min(MAX_SEQUENCES - 1);
        self.growth([(next, 0)].into_iter(), tokens.div_ceil(PAGE))
    }

    /// Makes room for a token.
    pub fn reserve(&mut self, gpu: &Gpu, token: &Token) -> Result<()> {
        if token.position >= MAX_POSITIONS {
            return Err(Error::ContextOverflow { tokens: token.position + 1, context: MAX_POSITIONS });
        }
        self.reserve_sequence(gpu, token.sequence)?;
        while self.owned[token.sequence].len() <= token.position / PAGE {
            let page = self.take_page(gpu)?;
            self.append_page(gpu, token.sequence, page);
        }
        Ok(())
    }

    pub fn release(&mut self, sequence: usize) {
        let pages = std::mem::take(&mut self.owned[sequence]);
        self.drop_pages(pages);
    }

    fn reserve_sequence(&mut self, gpu: &Gpu, sequence: usize) -> Result<()> {
        if sequence >= self.sequences {
            self.grow(gpu, Per::Sequence, sequence + 1)?;
            self.sequences = sequence + 1;
        }
        Ok(())
    }

    fn take_page(&mut self, gpu: &Gpu) -> Result<u32> {
        loop {
            if let Some(page) = self.free.pop() {
                self.users[page as usize] = 1;
                return Ok(page);
            }
            let pages = grown(self.users.len());
            self.grow(gpu, Per::Page, pages)?;
            self.free.extend((self.users.len() as u32..pages as u32).rev());
            self.users.resize(pages, 0);
        }
    }

    fn append_page(&mut self, gpu: &Gpu, sequence: usize, page: u32) {
        let entry = self.owned[sequence].len() * MAX_SEQUENCES + sequence;
        gpu.queue.write_buffer(&self.page_table, 4 * entry as u64, &page.to_le_bytes());
        self.owned[sequence].push(page);
    }

    fn drop_pages(&mut self, pages: Vec<u32>) {
        for page in pages {
            self.users[page as usize] -= 1;
            self.free.extend((self.users[page as usize] == 0).then_some(page));
        }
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
        let mut buffers = self.buffers.iter().flat_map(|(_, buffer)| buffer);
        buffers.try_for_each(|buffer| check_guard(gpu, buffer, buffer.size() as usize - PADDING))
    }
}

fn grown(pages: usize) -> usize {
    pages + GROWTH_PAGES.max(pages / 8)
}

fn order(state: &State) -> (usize, &'static str, usize) {
    (state.op, state.name, state.bytes)
}
