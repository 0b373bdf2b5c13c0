//! What each layer routed to, and the arena that holds streamed experts.

use std::ops::Range;
use std::sync::Arc;

use super::{ALIGNMENT, PADDING, Readback, SharedBuffer, poison};
use crate::Result;
use crate::executor::MAX_WINDOW;
use crate::experts::{Layer, Sink};
use crate::gpu::Gpu;
use crate::gpu::launch::GROUP_WORDS;
use crate::gpu::plan::ExpertResource;
use crate::graph::MAX_TOP_K;

/// A layer's groups for a window.
pub const ROUTES_BYTES: usize = (4 * GROUP_WORDS * MAX_WINDOW * MAX_TOP_K).next_multiple_of(ALIGNMENT);
/// `Halt` in `wgsl/streaming/slots.wgsl`.
const HALT_BYTES: usize = 2 * ALIGNMENT + 4 * MAX_WINDOW * MAX_TOP_K;

pub struct ExpertBuffers {
    pub layers: Vec<Layer>,
    /// Each layer's groups.
    pub routes: wgpu::Buffer,
    pub arena: Option<Arena>,
}

pub struct Arena {
    /// `Row` of `wgsl/streaming/slots.wgsl` for each layer, and then one for a wave.
    pub table: wgpu::Buffer,
    pub row_bytes: usize,
    pub halt: wgpu::Buffer,
    /// `[token][expert]`: the scores that were last guessed for a layer.
    pub guesses: wgpu::Buffer,
    /// Per layer.
    pool_of: Vec<usize>,
    /// `[pool][part]`
    pub pools: Vec<Vec<Arc<Store>>>,
    /// Changes when buffers are replaced, which outdates bind groups.
    pub generation: u64,
}

impl ExpertBuffers {
    pub fn new(gpu: &Gpu, layers: Vec<Layer>) -> Result<Self> {
        Ok(Self { routes: gpu.storage("routes", ROUTES_BYTES * layers.len())?, layers, arena: None })
    }

    pub fn find(&self, resource: ExpertResource) -> Option<wgpu::BufferBinding<'_>> {
        let arena = self.arena.as_ref();
        let row = |index: usize| arena.map(|arena| (&arena.table, index * arena.row_bytes, arena.row_bytes));
        let (buffer, offset, size) = match resource {
            ExpertResource::Routes(layer) => (&self.routes, layer * ROUTES_BYTES, ROUTES_BYTES),
            ExpertResource::Guesses => return Some(arena?.guesses.as_entire_buffer_binding()),
            ExpertResource::Row(layer) => row(layer)?,
            ExpertResource::Wave => row(self.layers.len())?,
            ExpertResource::Halt => (&arena?.halt, 0, HALT_BYTES),
            ExpertResource::Halted { earlier } => (&arena?.halt, usize::from(earlier) * ALIGNMENT, 16),
            ExpertResource::Weights { layer, part } => {
                return Some(arena?.pool(layer)[part].buffer().as_entire_buffer_binding());
            }
        };
        Some(wgpu::BufferBinding { buffer, offset: offset as u64, size: wgpu::BufferSize::new(size as u64) })
    }

    /// The experts in a layer's groups, token after token.
    pub fn chosen<'a>(&self, layer: usize, groups: &'a [u32], tokens: usize) -> impl Iterator<Item = u32> + use<'a> {
        let Layer { experts, top_k, .. } = self.layers[layer];
        groups.iter().step_by(GROUP_WORDS).take(tokens * top_k).map(move |&expert| expert.min(experts as u32 - 1))
    }

    /// What each layer of the latest window, of `tokens`, chose.
    pub fn fetch_chosen(&self, gpu: &Gpu, tokens: usize) -> Result<Vec<Vec<u32>>> {
        let words: Vec<u32> = Readback::fetch(gpu, gpu.encoder(), &self.routes)?;
        let routes = (0..self.layers.len()).zip(words.chunks(ROUTES_BYTES / 4));
        Ok(routes.map(|(layer, groups)| self.chosen(layer, groups, tokens).collect()).collect())
    }
}

fn most_experts(layers: &[Layer]) -> usize {
    layers.iter().map(|layer| layer.experts).max().unwrap_or(0)
}

impl Arena {
    /// With pools that have no buffers yet.
    pub fn new(gpu: &Gpu, layers: &[Layer], pool_of: Vec<usize>) -> Result<Self> {
        use wgpu::BufferUsages as Usage;
        let row_bytes = (4 * (most_experts(layers) + 1)).next_multiple_of(ALIGNMENT);
        let mut arena = Self {
            table: gpu.storage("slot map", row_bytes * (layers.len() + 1))?,
            row_bytes,
            halt: gpu.buffer("halt", HALT_BYTES, Usage::UNIFORM | Usage::STORAGE | Usage::COPY_DST)?,
            guesses: gpu.storage("guesses", 4 * MAX_WINDOW * most_experts(layers))?,
            pool_of: Vec::new(),
            pools: Vec::new(),
            generation: 0,
        };
        arena.replace_pools(pool_of);
        Ok(arena)
    }

    /// Frees the pools, for ones that have no buffers yet. Nothing may still use them.
    pub fn replace_pools(&mut self, pool_of: Vec<usize>) {
        // Outdated bind groups still hold them.
        self.pools.iter().flatten().for_each(|store| store.buffer().destroy());
        self.pools = vec![Vec::new(); pool_of.iter().max().map_or(0, |last| last + 1)];
        (self.pool_of, self.generation) = (pool_of, self.generation + 1);
    }

    /// A layer's, by part.
    pub fn pool(&self, layer: usize) -> &[Arc<Store>] {
        &self.pools[self.pool_of[layer]]
    }
}

/// A buffer that experts are read into.
pub enum Store {
    InPlace(SharedBuffer),
    /// Through the queue, which copies before its next submission.
    Staged(wgpu::Buffer, wgpu::Queue),
}

impl Store {
    /// For `size` bytes and their padding.
    pub fn new(gpu: &Gpu, label: &str, size: usize, guarded: bool) -> Result<Arc<Self>> {
        let store = match SharedBuffer::new(gpu, label, size + PADDING)? {
            Some(shared) => Self::InPlace(shared),
            None => Self::Staged(gpu.storage(label, size + PADDING)?, gpu.queue.clone()),
        };
        if guarded {
            poison(gpu, store.buffer(), 0);
            gpu.finish()?;
        }
        Ok(Arc::new(store))
    }

    pub fn buffer(&self) -> &wgpu::Buffer {
        match self {
            Self::InPlace(SharedBuffer { buffer, .. }) | Self::Staged(buffer, _) => buffer,
        }
    }
}

impl Sink for Store {
    unsafe fn fill(&self, range: Range<usize>, read: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        assert!(range.end as u64 <= self.buffer().size(), "a read past the end of its buffer");
        match self {
            // SAFETY: the range lies in the mapping, and the caller has it to itself.
            Self::InPlace(shared) => {
                read(unsafe { std::slice::from_raw_parts_mut(shared.pointer().add(range.start).as_ptr(), range.len()) })
            }
            Self::Staged(buffer, queue) => {
                let mut bytes = vec![0; range.len()];
                read(&mut bytes).map(|()| queue.write_buffer(buffer, range.start as u64, &bytes))
            }
        }
    }
}
