//! Draws a token from logits, in linear time, by the same rule as the GPU.
//!
//! A token's *distance* is how far its logit lies below the largest, divided by the temperature. Most *blocks* of
//! tokens are passed over on the strength of their own largest logit.

use std::borrow::Cow;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::math::exp;
use crate::executor::{Sampling, scramble};

/// Tokens at this distance or more are never drawn.
const HORIZON: f64 = 32.0;
const BLOCK: usize = 64;

/// The token that follows `position`, or `None` if a logit is not finite.
pub fn sample(logits: &[f32], sampling: &Sampling, position: usize) -> Option<u32> {
    let blocks = Blocks::new(logits)?;
    let largest = blocks.maxima.iter().copied().reduce(f32::max)?;
    if sampling.temperature == 0.0 {
        return blocks.at_least(largest).next().map(|(id, _)| id);
    }
    let distance = |logit: f32| (f64::from(largest) - f64::from(logit)) / f64::from(sampling.temperature);
    let (mut kept, mut floor) = (Cow::Borrowed(logits), f32::MIN);
    if let Some(index) = (sampling.top_k as usize).checked_sub(1).filter(|&index| index < logits.len()) {
        // A schema can leave fewer than k tokens within the horizon, and all others tied beyond it.
        let horizon = (largest - HORIZON as f32 * sampling.temperature).next_down();
        let mut best = Vec::from_iter(blocks.at_least(blocks.floor(index + 1).max(horizon)).map(|(_, logit)| logit));
        let last = index.min(best.len() - 1);
        floor = *best.select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1;
        best.retain(|&logit| logit >= floor);
        kept = best.into();
    }
    if sampling.top_p < 1.0 {
        floor = dispatch!(Level::new(), simd => nucleus(simd, &kept, largest, sampling));
    }
    let reach = distance(floor).min(HORIZON.next_down()).min(-f64::from(sampling.min_p).ln()).max(0.0);
    Some(dispatch!(Level::new(), _ => draw(&blocks, distance, reach, sampling.keys(position))))
}

/// The `count` largest of finite logits, the largest first. Ties go to the lower id.
pub fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let Some(blocks) = Blocks::new(logits).filter(|_| count > 0) else { return Vec::new() };
    let mut best = Vec::from_iter(blocks.at_least(blocks.floor(count)));
    best.sort_by(|a, b| b.1.total_cmp(&a.1));
    best.into_iter().take(count).map(|(id, _)| id).collect()
}

/// The logarithm of the softmax's denominator.
pub fn log_total(logits: &[f32]) -> f64 {
    let largest = logits.iter().fold(f32::MIN, |most, &logit| if logit > most { logit } else { most });
    let weights = dispatch!(Level::new(), simd => weights(simd, logits, largest, 1.0));
    let sums = weights.chunks(16 * BLOCK).map(|part| dispatch!(Level::new(), simd => mass(simd, part, 0.0)));
    f64::from(largest) + sums.map(f64::from).sum::<f64>().ln()
}

/// Unlike `all`, this vectorises.
pub fn are_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, logit| all & (logit.abs() < f32::INFINITY))
}

struct Blocks<'a> {
    logits: &'a [f32],
    maxima: Vec<f32>,
}

impl<'a> Blocks<'a> {
    fn new(logits: &'a [f32]) -> Option<Self> {
        let (whole, rest) = logits.as_chunks::<BLOCK>();
        let mut maxima = vec![0.0; whole.len()];
        dispatch!(Level::new(), simd => {
            for (block, maximum) in whole.iter().zip(&mut maxima) {
                let mut largest = f32x16::splat(simd, f32::MIN);
                for part in block.as_chunks::<16>().0 {
                    largest = largest.max(f32x16::load_array_ref(simd, part));
                }
                *maximum = largest.reduce_max();
            }
        });
        maxima.extend(rest.iter().copied().reduce(f32::max));
        are_finite(logits).then_some(Self { logits, maxima })
    }

    /// A logit that at least `count` tokens reach, if there are that many. `count` is above 0.
    fn floor(&self, count: usize) -> f32 {
        if count > self.maxima.len() {
            return f32::MIN;
        }
        *self.maxima.clone().select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1
    }

    fn at_least(&self, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let blocks = self.each().filter(move |&(_, maximum, _)| maximum >= floor);
        blocks.flat_map(|(first, _, logits)| (first..).zip(logits.iter().copied())).filter(move |it| it.1 >= floor)
    }

    /// Each block's first id, largest logit and logits.
    fn each(&self) -> impl Iterator<Item = (u32, f32, &[f32])> {
        let blocks = self.maxima.iter().zip(self.logits.chunks(BLOCK)).enumerate();
        blocks.map(|(index, (&maximum, logits))| ((index * BLOCK) as u32, maximum, logits))
    }
}

/// Adding Gumbel noise and taking the largest draws each token within `reach` with its probability.
#[inline(always)]
fn draw(blocks: &Blocks, distance: impl Fn(f32) -> f64, reach: f64, [first_key, second_key]: [u32; 2]) -> u32 {
    const RANGE: f64 = (1u64 << 32) as f64;
    let (mut best, mut best_score) = (0, f64::NEG_INFINITY);
    for (first, maximum, logits) in blocks.each() {
        if distance(maximum) > reach {
            continue;
        }
        // The noise is under −ln(uniform), so only bits this small can win. Nearly all blocks have none.
        let most_bits = ((-distance(maximum) - best_score).exp() * 1.001 * RANGE) as u32;
        let mut all_bits = [0; BLOCK];
        for (index, bits) in all_bits.iter_mut().enumerate() {
            *bits = scramble(scramble((first + index as u32) ^ first_key).wrapping_add(second_key));
        }
        if all_bits.iter().fold(u32::MAX, |least, &bits| least.min(bits)) > most_bits {
            continue;
        }
        for (id, (&logit, bits)) in (first..).zip(logits.iter().zip(all_bits)) {
            if bits <= most_bits && distance(logit) <= reach {
                let score = -distance(logit) - (-(-(f64::from(bits) + 0.5) / RANGE).ln_1p()).ln();
                if score > best_score {
                    (best, best_score) = (id, score);
                }
            }
        }
    }
    best
}

/// The least logit of the fewest likeliest tokens whose weights reach top-p's share. Halving a range avoids a sort.
#[inline(always)]
fn nucleus<S: Simd>(simd: S, logits: &[f32], largest: f32, sampling: &Sampling) -> f32 {
    let weights = weights(simd, logits, largest, sampling.temperature);
    let total = mass(simd, &weights, 0.0);
    // All lighter ones together weigh under half of what top-p leaves out.
    let lightest = (1.0 - sampling.top_p) * total / (2 * logits.len()) as f32;
    let mut heavy = Vec::from_iter(weights.iter().copied().filter(|&weight| weight >= lightest));
    heavy.resize(heavy.len().next_multiple_of(BLOCK), 0.0);
    // Positive floats are in the order of their bits.
    let (needed, mut low, mut high) = (sampling.top_p * total, 0, 1f32.to_bits());
    while low < high {
        let middle = (low + high).div_ceil(2);
        (low, high) =
            if mass(simd, &heavy, f32::from_bits(middle)) >= needed { (middle, high) } else { (low, middle - 1) };
    }
    let kept = logits.iter().zip(&weights).filter(|(_, weight)| weight.to_bits() >= low);
    kept.fold(largest, |least, (&logit, _)| if logit < least { logit } else { least })
}

/// Relative to that of `largest`, and filled up to whole blocks with zeros.
#[inline(always)]
fn weights<S: Simd>(simd: S, logits: &[f32], largest: f32, temperature: f32) -> Vec<f32> {
    let mut weights = Vec::with_capacity(logits.len().next_multiple_of(BLOCK));
    weights.extend(logits);
    weights.resize(logits.len().next_multiple_of(BLOCK), f32::NEG_INFINITY);
    for part in weights.as_chunks_mut().0 {
        exp((f32x16::load_array_ref(simd, part) - largest) / temperature).store_array(part);
    }
    weights
}

/// The sum of the weights that reach `least`.
#[inline(always)]
fn mass<S: Simd>(simd: S, weights: &[f32], least: f32) -> f32 {
    let zero = f32x16::splat(simd, 0.0);
    let mut sums = [zero; BLOCK / 16];
    for block in weights.as_chunks::<BLOCK>().0 {
        for (sum, part) in sums.iter_mut().zip(block.as_chunks().0) {
            let part = f32x16::load_array_ref(simd, part);
            *sum += part.simd_ge(least).select(part, zero);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum()
}
