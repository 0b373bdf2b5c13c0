//! Copies host data to buffers through a few staging buffers, which all cores fill while the GPU drains others.

use std::collections::VecDeque;
use std::ops::Range;

use rayon::prelude::*;

use crate::gguf::Tensor;
use crate::gpu::Gpu;
use crate::{Error, Result};

const STAGING_SIZE: usize = 64 << 20;
const STAGING_BUFFERS: usize = 3;
/// What one thread copies at a time.
const SLICE: usize = 2 << 20;

pub struct Piece<'a> {
    pub buffer: wgpu::Buffer,
    pub bytes: &'a [u8],
    /// The tensor that `bytes` lie in and their offset there, so that its pages can be given back.
    pub mapping: Option<(&'a Tensor, usize)>,
}

struct Slice<'a> {
    piece: &'a Piece<'a>,
    range: Range<usize>,
    staged: Range<u64>,
}

/// `progress` gets the bytes copied so far.
pub fn upload(gpu: &Gpu, pieces: &[Piece], progress: &mut dyn FnMut(u64)) -> Result<()> {
    let batches = batches(pieces);
    let size = batches.iter().flatten().map(|slice| slice.staged.end).max().unwrap_or(0);
    let mut done = 0;
    let mut in_flight: VecDeque<(wgpu::Buffer, wgpu::SubmissionIndex)> = VecDeque::new();
    for batch in &batches {
        let full = in_flight.len() == STAGING_BUFFERS;
        let staging = match in_flight.pop_front_if(|_| full) {
            Some((staging, submission)) => gpu.wait(submission).map(|()| staging)?,
            None => {
                gpu.buffer("staging", size as usize, wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC)?
            }
        };
        batch.par_iter().try_for_each(|slice| slice.stage(&staging))?;
        staging.unmap();

        let mut encoder = gpu.encoder();
        for Slice { piece, range, staged } in batch {
            encoder.copy_buffer_to_buffer(
                &staging,
                staged.start,
                &piece.buffer,
                range.start as u64,
                staged.end - staged.start,
            );
            done += range.len() as u64;
        }
        // A mapping that fails shows when the buffer is next written.
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Write, .., drop);
        in_flight.push_back((staging, gpu.submit(encoder.finish())?));
        progress(done);
    }
    in_flight.into_iter().try_for_each(|(_, submission)| gpu.wait(submission))
}

/// Cuts the pieces into slices, and groups those by what a staging buffer holds.
fn batches<'a>(pieces: &'a [Piece]) -> Vec<Vec<Slice<'a>>> {
    let mut batches: Vec<Vec<Slice>> = Vec::new();
    let mut used = STAGING_SIZE;
    for piece in pieces {
        for start in (0..piece.bytes.len()).step_by(SLICE) {
            let range = start..piece.bytes.len().min(start + SLICE);
            let length = range.len().next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
            if used + length > STAGING_SIZE {
                batches.push(Vec::new());
                used = 0;
            }
            let slice = Slice { piece, range, staged: used as u64..(used + length) as u64 };
            batches.last_mut().expect("one was just opened").push(slice);
            used += length;
        }
    }
    batches
}

impl Slice<'_> {
    fn stage(&self, staging: &wgpu::Buffer) -> Result<()> {
        let view = staging.get_mapped_range_mut(self.staged.clone());
        let mut view = view.map_err(|error| Error::Device(format!("weights could not be staged: {error}")))?;
        view.slice(..self.range.len()).copy_from_slice(&self.piece.bytes[self.range.clone()]);
        if let Some((tensor, offset)) = self.piece.mapping {
            tensor.release(offset + self.range.start..offset + self.range.end);
        }
        Ok(())
    }
}
