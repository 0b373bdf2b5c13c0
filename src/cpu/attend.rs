//! Attention in f32, in one pass over the cache, for the heads that share one head's keys and values.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};
use half::f16;

use super::math::exp;
use super::tile::in_tiles;
use crate::graph::Attention;
use crate::quant::Format;
use crate::quant::dot::ROWS;

/// Positions whose scores fill a vector.
const BLOCK: usize = 16;

/// `cached` is `[slot][key; value]`, and `out` is `[head][component]` as `queries` is. A head is whole vectors of 16.
pub fn in_f32(
    op: &Attention,
    queries: &[f64],
    cached: &[f16],
    slots: &[usize],
    sinks: Option<&[f32]>,
    out: &mut [f64],
) {
    let (size, heads) = (op.head_size, queries.len() / op.head_size);
    let queries = Vec::from_iter(queries.iter().map(|&x| (x * f64::from(op.scale)) as f32));
    // Per head, the largest score so far, and the sum of the weights relative to it.
    let mut norms = sinks.map_or(vec![(f32::MIN, 0.0); heads], |sinks| sinks.iter().map(|&sink| (sink, 1.0)).collect());
    let (mut sums, mut widened) = (vec![0.0; queries.len()], vec![0.0; BLOCK * 2 * size]);
    let mut tiles = vec![[0.0; ROWS]; BLOCK / ROWS * heads];
    dispatch!(Level::new(), simd => {
        for block in slots.chunks(BLOCK) {
            widen(cached, block, 2 * size, &mut widened);
            for (keys, scores) in widened.chunks_exact(ROWS * 2 * size).zip(tiles.chunks_exact_mut(heads)) {
                in_tiles(simd, keys, size, &queries, scores);
            }
            for (head, ((largest, total), sums)) in norms.iter_mut().zip(sums.chunks_exact_mut(size)).enumerate() {
                let mut scores: [f32; BLOCK] = bytemuck::cast([0, 1, 2, 3].map(|tile| tiles[tile * heads + head]));
                scores[block.len()..].fill(f32::NEG_INFINITY);
                let scores = f32x16::load_array(simd, scores);
                let before = std::mem::replace(largest, largest.max(scores.reduce_max()));
                let (weights, kept) = (exp(scores - *largest), if before == *largest { 1.0 } else { (before - *largest).exp() });
                *total = *total * kept + weights.reduce_sum();
                for (part, sums) in sums.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                    let mut sum = f32x16::load_array_ref(simd, sums) * kept;
                    for (row, &weight) in widened.chunks_exact(2 * size).zip(&weights.as_slice()[..block.len()]) {
                        sum = f32x16::from_slice(simd, &row[size + 16 * part..][..16]).mul_add(weight, sum);
                    }
                    sum.store_array(sums);
                }
            }
        }
    });
    for ((out, sums), (_, total)) in out.chunks_mut(size).zip(sums.chunks(size)).zip(norms) {
        out.iter_mut().zip(sums).for_each(|(out, &sum)| *out = f64::from(sum / total));
    }
}

fn widen(cached: &[f16], slots: &[usize], width: usize, mut out: &mut [f32]) {
    for run in slots.chunk_by(|a, b| a + 1 == *b) {
        let rows = out.split_off_mut(..run.len() * width).expect("a block holds its slots");
        Format::F16.decode(bytemuck::cast_slice(&cached[run[0] * width..][..rows.len()]), rows);
    }
}
