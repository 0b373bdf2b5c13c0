//! Weights, constants and codebooks: a buffer each, holding the file's own bytes.

use std::collections::{HashMap, HashSet};

use super::upload::{Piece, upload};
use super::{PADDING, codebook, mapped, poison};
use crate::gpu::Gpu;
use crate::gpu::plan::{Fixed, Plan, Resource};
use crate::quant::Format;
use crate::{Progress, Result, Stage};

/// Host data is known by its address, which the graph keeps alive.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Address(usize),
    Codebook(Format),
}

pub struct FixedBuffers(HashMap<Key, View>);

/// The part of a buffer that kernels bind.
pub struct View {
    pub buffer: wgpu::Buffer,
    pub offset: u64,
    pub size: u64,
}

impl FixedBuffers {
    pub fn upload(gpu: &Gpu, plan: &Plan, guarded: bool, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        let fixed = plan.resources().filter_map(|it| if let Resource::Fixed(fixed) = it { Some(fixed) } else { None });
        let mut seen = HashSet::new();
        let fixed: Vec<_> = fixed.filter(|fixed| seen.insert(key(fixed))).collect();
        let total = fixed.iter().map(|fixed| contents(fixed).len() as u64).sum();
        let (mut buffers, mut pieces, mut done) = (HashMap::new(), Vec::new(), 0);
        for fixed in fixed {
            let bytes = contents(fixed);
            if let Fixed::Weights(tensor, range) = fixed
                && !guarded
                && let Some(view) = mapped::map(gpu, tensor, range.clone())
            {
                buffers.insert(key(fixed), view);
                done += bytes.len() as u64;
                progress(Progress { stage: Stage::Load, done, total });
                continue;
            }
            let (label, mapping) = match fixed {
                Fixed::Weights(tensor, range) => (&*tensor.name, Some((tensor, range.start))),
                Fixed::Constant(_) => ("constant", None),
                Fixed::Codebook(_) => ("codebook", None),
            };
            let buffer = gpu.storage(label, bytes.len() + PADDING)?;
            if guarded {
                poison(gpu, &buffer, bytes.len() / 4 * 4);
            }
            buffers.insert(key(fixed), View { buffer: buffer.clone(), offset: 0, size: buffer.size() });
            pieces.push(Piece { buffer, bytes, mapping });
        }
        upload(gpu, &pieces, &mut |uploaded| progress(Progress { stage: Stage::Load, done: done + uploaded, total }))?;
        Ok(Self(buffers))
    }

    pub fn find(&self, fixed: &Fixed) -> Option<wgpu::BufferBinding<'_>> {
        let View { buffer, offset, size } = self.0.get(&key(fixed))?;
        Some(wgpu::BufferBinding { buffer, offset: *offset, size: wgpu::BufferSize::new(*size) })
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().map(|view| view.size).sum()
    }
}

fn contents(fixed: &Fixed) -> &[u8] {
    match fixed {
        Fixed::Weights(tensor, range) => &tensor.bytes()[range.clone()],
        Fixed::Constant(vector) => bytemuck::cast_slice(vector),
        Fixed::Codebook(format) => codebook::table(*format).map_or(&[], |table| &table.bytes),
    }
}

fn key(fixed: &Fixed) -> Key {
    match fixed {
        Fixed::Weights(tensor, range) => Key::Address(tensor.bytes().as_ptr().addr() + range.start),
        Fixed::Constant(vector) => Key::Address(vector.as_ptr().addr()),
        Fixed::Codebook(format) => Key::Codebook(*format),
    }
}
