//! The buffers that outlive a program.

#[cfg(target_vendor = "apple")]
mod apple;
pub mod codebook;
mod experts;
mod fixed;
mod mapped;
mod readback;
mod room;
mod shared;
mod state;
mod upload;

pub use experts::{Arena, ExpertBuffers, ROUTES_BYTES, Store};
pub use fixed::FixedBuffers;
pub use readback::Readback;
pub use room::{Pool, Room};
pub use shared::SharedBuffer;
pub use state::{StateSize, States};

use super::Gpu;
use super::inputs::{Inputs, Results};
use super::plan::{Plan, Resource};
use crate::experts::Layer;
use crate::{Progress, Result};

/// Bytes after every buffer's contents. Decoders read a word past a tensor, and guarded runs poison all of them.
pub const PADDING: usize = 256;
/// The strictest offset alignment of any back end.
pub const ALIGNMENT: usize = 256;
/// NaN as f32 and as f16.
pub const POISON: u8 = 0xff;

/// Bytes of GPU memory in use.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Memory {
    /// The model, without experts that are streamed.
    pub weights: u64,
    /// The arena of streamed experts.
    pub experts: u64,
    /// The KV cache and recurrent state.
    pub state: u64,
    /// Intermediate results.
    pub scratch: u64,
}

impl Memory {
    /// All of it.
    pub fn total(&self) -> u64 {
        self.weights + self.experts + self.state + self.scratch
    }
}

pub struct Buffers {
    pub fixed: FixedBuffers,
    pub states: States,
    pub experts: ExpertBuffers,
    pub inputs: wgpu::Buffer,
    pub results: wgpu::Buffer,
}

impl Buffers {
    pub fn new(
        gpu: &Gpu,
        plan: &Plan,
        inputs: &Inputs,
        layers: Vec<Layer>,
        guarded: bool,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        Ok(Self {
            fixed: FixedBuffers::upload(gpu, plan, guarded, progress)?,
            states: States::new(gpu, plan, guarded)?,
            experts: ExpertBuffers::new(gpu, layers)?,
            inputs: inputs.buffer(gpu)?,
            results: gpu.storage("results", size_of::<Results>())?,
        })
    }

    /// Changes when buffers are replaced, which outdates bind groups.
    pub fn generation(&self) -> u64 {
        self.states.generation + self.experts.arena.as_ref().map_or(0, |arena| arena.generation)
    }

    /// Scratch belongs to programs, and a chunk's has its own `inputs`.
    pub fn find<'a>(&'a self, resource: &Resource, inputs: &'a wgpu::Buffer) -> Option<wgpu::BufferBinding<'a>> {
        let buffer = match resource {
            Resource::Fixed(fixed) => return self.fixed.find(fixed),
            Resource::Experts(resource) => return self.experts.find(*resource),
            Resource::State(state) => self.states.find(state)?,
            Resource::Pages => &self.states.page_table,
            Resource::Results => &self.results,
            Resource::Scratch(_) => return None,
            Resource::Input(range) => {
                let size = wgpu::BufferSize::new(range.len() as u64);
                return Some(wgpu::BufferBinding { buffer: inputs, offset: range.start as u64, size });
            }
        };
        Some(buffer.as_entire_buffer_binding())
    }
}

/// Poisons a buffer from `start` on, before the next submission.
pub fn poison(gpu: &Gpu, buffer: &wgpu::Buffer, start: usize) {
    gpu.queue.write_buffer(buffer, start as u64, &vec![POISON; buffer.size() as usize - start]);
}

/// Fails if a kernel wrote to the padding of a poisoned buffer.
pub fn check_guard(gpu: &Gpu, buffer: &wgpu::Buffer, size: usize) -> Result<()> {
    let bytes: Vec<u8> = Readback::fetch(gpu, gpu.encoder(), buffer)?;
    if bytes[size..].iter().any(|&byte| byte != POISON) {
        return Err(crate::Error::Device(format!("a kernel wrote past the end of a buffer of {size} bytes")));
    }
    Ok(())
}
