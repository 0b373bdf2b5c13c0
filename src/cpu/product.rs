//! The matrix product, where nearly all the time goes.

use std::ops::Range;

use rayon::prelude::*;

use crate::graph::{Matrix, Vector};

/// Enough work to be worth handing to another thread.
const TASK_WEIGHTS: usize = 1 << 15;
/// Separate sums in a row, which keep the vector units busy. Rows are a multiple of it long.
const LANES: usize = 16;

/// For each input, `matrix·input + bias` over these rows. A row is decoded once for all the inputs.
pub fn product(matrix: &Matrix, bias: Option<&Vector>, rows: Range<usize>, inputs: &[&[f64]]) -> Vec<Vec<f64>> {
    let (count, task_rows) = (inputs.len(), TASK_WEIGHTS.div_ceil(matrix.columns()));
    let mut sums = vec![0.0; rows.len() * count];
    sums.par_chunks_mut(task_rows * count).enumerate().for_each_init(
        || vec![0.0; matrix.columns()],
        |weights, (task, sums)| {
            for (row, sums) in (rows.start + task * task_rows..).zip(sums.chunks_mut(count)) {
                matrix.decode_row(row, weights);
                let bias = bias.map_or(0.0, |bias| f64::from(bias[row]));
                sums.iter_mut().zip(inputs).for_each(|(sum, input)| *sum = row_product(weights, input) + bias);
            }
        },
    );
    (0..count).map(|input| sums[input..].iter().step_by(count).copied().collect()).collect()
}

/// Uses the widest vectors that this processor has. All give the same bits.
fn row_product(weights: &[f32], input: &[f64]) -> f64 {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(weights: &[f32], input: &[f64]) -> [f64; LANES] {
            lane_sums(weights, input)
        }
        #[target_feature(enable = "avx")]
        fn avx(weights: &[f32], input: &[f64]) -> [f64; LANES] {
            lane_sums(weights, input)
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the feature.
            return total(unsafe { avx512(weights, input) });
        }
        if is_x86_feature_detected!("avx") {
            // SAFETY: the processor has the feature.
            return total(unsafe { avx(weights, input) });
        }
    }
    total(lane_sums(weights, input))
}

#[inline(always)]
fn lane_sums(weights: &[f32], input: &[f64]) -> [f64; LANES] {
    let mut sums = [0.0; LANES];
    for (weights, input) in weights.as_chunks::<LANES>().0.iter().zip(input.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            sums[lane] += f64::from(weights[lane]) * input[lane];
        }
    }
    sums
}

fn total(sums: [f64; LANES]) -> f64 {
    (0..4).map(|lane| (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12])).sum()
}
