//! The [`Indexer`], which picks the positions that sparse attention sees.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::halves::Halves;
use super::math::{add_scaled, dot, keep_best, rms_norm, rotate, to_cached};
use super::pass::TokenValues;
use crate::graph::{Attention, HeadNorm, Indexer};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Blocks {
    /// Of the complete blocks.
    pub keys: Halves,
    /// The incomplete block's part of its mean.
    mean: Vec<f64>,
}

/// The visible positions, in order.
pub fn select(
    attention: &Attention,
    op: &Indexer,
    values: TokenValues,
    position: usize,
    blocks: &mut Blocks,
) -> Vec<usize> {
    let size = op.k.width;
    let prepare = |x: &[f64], norm: &HeadNorm, angles| {
        rotate(rms_norm(x, size, &norm.gain, norm.epsilon), size, values.get(angles), attention.pairing)
    };
    blocks.mean.resize(size, 0.0);
    add_scaled(&mut blocks.mean, 1.0 / op.block as f64, values.get(op.k));
    if (position + 1).is_multiple_of(op.block) {
        blocks.keys.0.extend(to_cached(&prepare(&blocks.mean, &op.k_norm, op.block_angles)));
        blocks.mean.clear();
    }

    let q = prepare(values.get(op.q), &op.q_norm, attention.angles);
    let score = |key: &[f16]| {
        let key = key.to_f32_vec();
        q.chunks(size).map(|head| dot(&key, head).max(0.0)).sum()
    };
    let scores: Vec<f64> = blocks.keys.0.par_chunks(size).map(score).collect();
    let mut chosen = Vec::from_iter(0..scores.len());
    keep_best(&mut chosen, op.blocks, |block| scores[block]);
    chosen.sort_unstable();
    let tail = scores.len() * op.block..=position;
    chosen.into_iter().flat_map(|block| block * op.block..(block + 1) * op.block).chain(tail).collect()
}
