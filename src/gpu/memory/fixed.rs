//! Weights, constants and codebooks: a buffer each, holding the file's own bytes.

use std::collections::HashMap;

use super::upload::{Piece, upload};
use super::{PADDING, codebook, poison};
use crate::gpu::Gpu;
use crate::gpu::plan::{Fixed, Plan, Resource};
use crate::quant::Format;
use crate::{Progress, Result};

/// Host data is known by its address, which the graph keeps alive.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Address(usize),
    Codebook(Format),
}

pub struct FixedBuffers(HashMap<Key, wgpu::Buffer>);

impl FixedBuffers {
    pub fn upload(gpu: &Gpu, plan: &Plan, guarded: bool, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        let mut buffers = HashMap::new();
        let mut pieces = Vec::new();
        for resource in plan.resources() {
            let Resource::Fixed(fixed) = resource else { continue };
            if buffers.contains_key(&key(fixed)) {
                continue;
            }
            let (label, bytes, mapping) = match fixed {
                Fixed::Weights(tensor, range) => {
                    (&*tensor.name, &tensor.bytes()[range.clone()], Some((tensor, range.start)))
                }
                Fixed::Constant(vector) => ("constant", bytemuck::cast_slice(vector), None),
                Fixed::Codebook(format) => {
                    ("codebook", codebook::table(*format).map_or(&[][..], |table| &table.bytes), None)
                }
            };
            let buffer = gpu.storage(label, bytes.len() + PADDING)?;
            if guarded {
                poison(gpu, &buffer, bytes.len() / 4 * 4);
            }
            buffers.insert(key(fixed), buffer.clone());
            pieces.push(Piece { buffer, bytes, mapping });
        }
        upload(gpu, &pieces, progress)?;
        Ok(Self(buffers))
    }

    pub fn find(&self, fixed: &Fixed) -> Option<&wgpu::Buffer> {
        self.0.get(&key(fixed))
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().map(wgpu::Buffer::size).sum()
    }
}

fn key(fixed: &Fixed) -> Key {
    match fixed {
        Fixed::Weights(tensor, range) => Key::Address(tensor.bytes().as_ptr().addr() + range.start),
        Fixed::Constant(vector) => Key::Address(vector.as_ptr().addr()),
        Fixed::Codebook(format) => Key::Codebook(*format),
    }
}
