//! Reorders and re-encodes one tensor, a piece at a time.

use std::ops::Range;

use rayon::prelude::*;

use crate::gguf::{Entry, Tensor};
use crate::quant::{Format, encode_q8_0};

/// Bounds the memory in use, whatever the tensor's size.
const PIECE_WEIGHTS: usize = if cfg!(test) { 1000 } else { 1 << 23 };
/// Past this, a Q8_0 block's f16 scale overflows.
const LARGEST_WEIGHT: f32 = 127.0 * 65504.0;

/// Where a tensor's rows are in its source.
#[derive(Copy, Clone)]
pub enum Rows {
    Same,
    /// Each head's two halves alternate, so that the values that rotate together are neighbours.
    Interleaved {
        head: usize,
    },
    /// The first (0) or second (1) half of each expert's matrix.
    Half(usize),
}

impl Rows {
    pub fn source_shape(self, mut shape: [usize; 4]) -> [usize; 4] {
        if let Self::Half(_) = self {
            shape[1] *= 2;
        }
        shape
    }
}

/// How one GGUF tensor, in F32 or Q8_0, is made.
pub struct Conversion {
    pub entry: Entry,
    pub source: Tensor,
    pub rows: Rows,
}

impl Conversion {
    /// The tensor's bytes, in order. Each piece is computed on all cores.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>, String>> {
        let rows: usize = self.entry.shape[1..].iter().product();
        let step = PIECE_WEIGHTS.div_ceil(self.entry.shape[0]);
        (0..rows).step_by(step).map(move |first| self.piece(first..rows.min(first + step)))
    }

    fn piece(&self, rows: Range<usize>) -> Result<Vec<u8>, String> {
        let Self { entry, source, .. } = self;
        let length = entry.shape[0];
        let (source_bytes, row_bytes) = (source.format.bytes(length), entry.format.bytes(length));
        let mut piece = vec![0; rows.len() * row_bytes];
        piece.par_chunks_mut(row_bytes).zip(rows).try_for_each_init(
            || vec![0.0; length],
            |weights, (out, row)| {
                source.format.decode(&source.bytes()[self.source_row(row) * source_bytes..][..source_bytes], weights);
                // Unlike the search, the fold vectorises.
                let is_sound = |weight: &f32| weight.abs() <= LARGEST_WEIGHT;
                if !weights.iter().fold(true, |all, weight| all & is_sound(weight))
                    && let Some(weight) = weights.iter().find(|weight| !is_sound(weight))
                {
                    return Err(format!("tensor {} is damaged: it holds the weight {weight}", source.name));
                }
                match entry.format {
                    Format::Q8_0 => encode_q8_0(weights, out),
                    _ => out.copy_from_slice(bytemuck::cast_slice(weights)),
                }
                Ok(())
            },
        )?;
        source.release(0..source.bytes().len());
        Ok(piece)
    }

    fn source_row(&self, row: usize) -> usize {
        let matrix = self.entry.shape[1];
        match self.rows {
            Rows::Same => row,
            Rows::Interleaved { head } => row / head * head + row % head / 2 + row % 2 * (head / 2),
            Rows::Half(half) => row + (row / matrix + half) * matrix,
        }
    }
}
