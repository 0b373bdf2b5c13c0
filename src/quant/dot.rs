//! Multiplies a few rows by one input as they are decoded, which saves storing them.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::unit::Units;

/// Rows that are multiplied together, so that no sum waits for its last term.
pub const ROWS: usize = 4;

/// One block's share of a product.
pub struct Dot<'a, S: Simd, const WEIGHTS: usize> {
    input: &'a [f32; WEIGHTS],
    partial: S::f32s,
}

impl<S: Simd, const WEIGHTS: usize> Units<S> for Dot<'_, S, WEIGHTS> {
    #[inline(always)]
    fn take(&mut self, unit: usize, [first, last]: [f32x16<S>; 2]) {
        let (simd, lanes) = (first.simd, S::f32s::LEN);
        let weights = [first.to_array(), last.to_array()];
        for (weights, input) in weights.as_flattened().chunks(lanes).zip(self.input[32 * unit..].chunks(lanes)) {
            self.partial = S::f32s::from_slice(simd, weights).mul_add(S::f32s::from_slice(simd, input), self.partial);
        }
    }
}

/// Each product has one vector of partial sums, which takes the columns in order.
#[inline(always)]
pub fn multiply<S: Simd, const BYTES: usize, const WEIGHTS: usize>(
    simd: S,
    rows: [&[u8]; ROWS],
    input: &[f32],
    decode: impl Fn(&[u8; BYTES], &mut Dot<S, WEIGHTS>),
) -> [f32; ROWS] {
    let (inputs, rest) = input.as_chunks();
    assert!(rest.is_empty() && rows.iter().all(|row| row.len() == inputs.len() * BYTES), "not whole rows");
    let mut partials = [S::f32s::splat(simd, 0.0); ROWS];
    for (index, input) in inputs.iter().enumerate() {
        for (row, partial) in rows.iter().zip(&mut partials) {
            let mut dot = Dot { input, partial: *partial };
            decode(&row.as_chunks().0[index], &mut dot);
            *partial = dot.partial;
        }
    }
    totals::<S>(partials)
}

/// The sum of each vector's lanes.
#[inline(always)]
pub fn totals<S: Simd>([a, b, c, d]: [S::f32s; ROWS]) -> [f32; ROWS] {
    let mut all = add_pairs::<S>(add_pairs::<S>(a, b), add_pairs::<S>(c, d));
    for _ in 0..(S::f32s::LEN / ROWS).ilog2() {
        all = add_pairs::<S>(all, all);
    }
    std::array::from_fn(|row| all.as_slice()[row])
}

/// The sums of neighbouring lanes: those of `a`, then those of `b`.
#[inline(always)]
fn add_pairs<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    a.unzip_low(b) + a.unzip_high(b)
}
