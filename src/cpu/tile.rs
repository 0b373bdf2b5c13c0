//! Multiplies a few decoded rows by several inputs, in f32 and with the widest vectors that the processor has.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::quant::dot::{ROWS, totals};

/// Sets `sums[input][row]` for [`ROWS`] rows, whose length is that of an input and a multiple of 16.
///
/// A product is summed as in [`crate::quant::dot`], so its bits do not depend on the other inputs.
pub fn multiply(rows: &[f32], inputs: &[f32], sums: &mut [[f32; ROWS]]) {
    dispatch!(Level::new(), simd => in_tiles(simd, rows, rows.len() / ROWS, inputs, sums));
}

/// As [`multiply`], over the first `columns` of each row.
#[inline(always)]
pub fn in_tiles<S: Simd>(simd: S, rows: &[f32], columns: usize, inputs: &[f32], sums: &mut [[f32; ROWS]]) {
    let rows = std::array::from_fn(|row| &rows[row * (rows.len() / ROWS)..][..columns]);
    // As many inputs as leave the sums in registers: AVX2 has 16, and AVX-512 and NEON have 32.
    let has_few_registers = cfg!(target_arch = "x86_64") && S::f32s::LEN < 16;
    let (inputs, sums) = if has_few_registers {
        tiles::<S, 3>(simd, rows, inputs, sums)
    } else {
        tiles::<S, 5>(simd, rows, inputs, sums)
    };
    let (inputs, sums) = tiles::<S, 2>(simd, rows, inputs, sums);
    tiles::<S, 1>(simd, rows, inputs, sums);
}

/// Takes `N` inputs at a time, and returns the rest.
#[inline(always)]
fn tiles<'a, S: Simd, const N: usize>(
    simd: S,
    rows: [&[f32]; ROWS],
    inputs: &'a [f32],
    sums: &'a mut [[f32; ROWS]],
) -> (&'a [f32], &'a mut [[f32; ROWS]]) {
    let (columns, lanes, zero) = (rows[0].len(), S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let (groups, rest) = sums.as_chunks_mut::<N>();
    for (group, sums) in groups.iter_mut().enumerate() {
        let inputs: [_; N] = std::array::from_fn(|input| &inputs[(group * N + input) * columns..][..columns]);
        let (mut partial, mut x, mut at) = ([[zero; ROWS]; N], [zero; N], 0);
        while at + lanes <= columns {
            for input in 0..N {
                x[input] = S::f32s::from_slice(simd, &inputs[input][at..at + lanes]);
            }
            for (row, weights) in rows.iter().enumerate() {
                let weights = S::f32s::from_slice(simd, &weights[at..at + lanes]);
                for input in 0..N {
                    partial[input][row] = weights.mul_add(x[input], partial[input][row]);
                }
            }
            at += lanes;
        }
        for (sums, partial) in sums.iter_mut().zip(partial) {
            *sums = totals::<S>(partial);
        }
    }
    (&inputs[groups.len() * N * columns..], rest)
}
