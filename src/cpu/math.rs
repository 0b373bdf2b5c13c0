//! The arithmetic that several ops share.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};
use half::f16;

use crate::graph::Pairing;

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// For x ≤ 0. A NaN stays one.
#[inline(always)]
pub fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let power = (x * std::f32::consts::LOG2_E).round_ties_even();
    let rest = power.mul_add(-std::f32::consts::LN_2, x);
    let mut series = f32x16::splat(x.simd, 1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let scale: f32x16<S> = ((power.to_int::<i32x16<S>>() + 127) << 23).bitcast();
    x.simd_lt(-87.0).select(f32x16::splat(x.simd, 0.0), series * scale)
}

#[inline(always)]
pub fn dot<A: Copy + Into<f64>>(a: &[A], b: &[f64]) -> f64 {
    // Separate sums let the loop vectorise.
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane].into() * b[lane];
        }
    }
    for (lane, (&a, b)) in a_rest.iter().zip(b_rest).enumerate() {
        sums[lane] += a.into() * b;
    }
    ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
}

/// `sum += factor · x`
#[inline(always)]
pub fn add_scaled<X: Copy + Into<f64>>(sum: &mut [f64], factor: f64, x: &[X]) {
    sum.iter_mut().zip(x).for_each(|(sum, &x)| *sum += factor * x.into());
}

/// Divides each part of `size` numbers by its root mean square, and multiplies by `gain`, which repeats if short.
pub fn rms_norm(x: &[f64], size: usize, gain: &[f32], epsilon: f32) -> Vec<f64> {
    let mut normed = x.to_vec();
    for part in normed.chunks_mut(size) {
        let factor = (dot(part, part) / size as f64 + f64::from(epsilon)).sqrt().recip();
        part.iter_mut().for_each(|x| *x *= factor);
    }
    for part in normed.chunks_mut(gain.len()) {
        part.iter_mut().zip(gain).for_each(|(x, &gain)| *x *= f64::from(gain));
    }
    normed
}

/// Rotates each head by the `[cos; sin]` of a [`Source::Angles`](crate::graph::Source::Angles).
pub fn rotate(mut x: Vec<f64>, head_size: usize, angles: &[f64], pairing: Pairing) -> Vec<f64> {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    for head in x.chunks_mut(head_size) {
        for [a, b] in (0..cos.len() / 2).map(|pair| pairing.components(pair, cos.len())) {
            (head[a], head[b]) = (head[a] * cos[a] + head[b] * sin[a], head[b] * cos[b] + head[a] * sin[b]);
        }
    }
    x
}

/// The numbers as a cache holds them.
pub fn to_cached(x: &[f64]) -> impl Iterator<Item = f16> {
    x.iter().map(|&x| f16::from_f32(x.clamp(f16::MIN.into(), f16::MAX.into()) as f32))
}

/// Turns scores into shares that sum to 1. One NaN spoils them all.
pub fn softmax(scores: &mut [f64]) {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let sum: f64 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= sum);
}

/// Keeps the `count` candidates of highest score, best first. Ties go to the lower index, and NaN ranks last.
pub fn keep_best(candidates: &mut Vec<usize>, count: usize, score: impl Fn(usize) -> f64) {
    let order = |&a: &usize, &b: &usize| {
        let (first, second) = (score(a), score(b));
        second.partial_cmp(&first).unwrap_or(first.is_nan().cmp(&second.is_nan())).then(a.cmp(&b))
    };
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(order);
}
