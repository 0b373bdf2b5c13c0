//! The matrix product, where nearly all the time goes.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use super::math::dot;
use super::tile;
use crate::graph::{Matrix, Vector};
use crate::quant::dot::ROWS;

/// Enough multiply-adds to be worth handing to another thread.
const TASK_WORK: usize = 1 << 17;
/// The numbers of the inputs that a row is decoded for, which stay in a core's own cache.
const CACHED_INPUTS: usize = 1 << 17;

/// What matrix products and attention are summed in. All else is f64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// f32, for speed.
    Single,
    /// f64, to judge other executors by.
    Double,
}

/// A cache line, since a vector that straddles two takes twice as long to load.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

impl Precision {
    /// For each input, `matrix·input + bias` over these rows.
    pub fn product(
        self,
        matrix: &Matrix,
        bias: Option<&Vector>,
        rows: Range<usize>,
        inputs: &[&[f64]],
    ) -> Vec<Vec<f64>> {
        let mut outputs: Vec<Vec<f64>> = match self {
            Self::Single => {
                let batches = inputs.chunks(CACHED_INPUTS.div_ceil(matrix.columns()));
                batches.flat_map(|inputs| in_f32(matrix, rows.clone(), inputs)).collect()
            }
            Self::Double => in_f64(matrix, rows.clone(), inputs),
        };
        if let Some(bias) = bias {
            let sums = outputs.iter_mut().flat_map(|output| output.iter_mut().zip(&bias[rows.clone()]));
            sums.for_each(|(sum, &bias)| *sum += f64::from(bias));
        }
        outputs
    }
}

fn in_f64(matrix: &Matrix, rows: Range<usize>, inputs: &[&[f64]]) -> Vec<Vec<f64>> {
    let mut sums = vec![0.0; rows.len() * inputs.len()];
    let tasks = sums.par_chunks_mut(inputs.len()).zip(rows).with_min_len(TASK_WORK.div_ceil(8 * matrix.columns()));
    tasks.for_each_init(
        || vec![0.0; matrix.columns()],
        |weights, (sums, row)| {
            matrix.decode_rows(row, weights);
            dispatch!(Level::new(), _ => {
                for (sum, input) in sums.iter_mut().zip(inputs) {
                    *sum = dot(weights, input);
                }
            });
        },
    );
    (0..inputs.len()).map(|input| sums[input..].iter().step_by(inputs.len()).copied().collect()).collect()
}

fn in_f32(matrix: &Matrix, rows: Range<usize>, inputs: &[&[f64]]) -> Vec<Vec<f64>> {
    let (columns, count) = (matrix.columns(), inputs.len());
    let (bytes, row_bytes) = (matrix.tensor.bytes(), matrix.row_bytes());
    let lines = |rows: usize| vec![Line::zeroed(); rows * columns / 16];
    let mut narrowed = lines(count);
    for (row, input) in bytemuck::cast_slice_mut::<_, f32>(&mut narrowed).chunks_mut(columns).zip(inputs) {
        row.iter_mut().zip(*input).for_each(|(narrow, &wide)| *narrow = wide as f32);
    }
    // `[tile of rows][input]`. The rows that the last tile lacks hold anything, and their sums are dropped.
    let mut sums = vec![[0.0; ROWS]; rows.len().div_ceil(ROWS) * count];
    let tasks = sums.par_chunks_mut(count).enumerate().with_min_len(TASK_WORK.div_ceil(ROWS * columns * count));
    tasks.for_each_init(
        || lines(if count == 1 { 0 } else { ROWS }),
        |weights, (tile, sums)| {
            let (weights, first) = (bytemuck::cast_slice_mut(weights), rows.start + tile * ROWS);
            if let [sums] = sums {
                let row =
                    |row: usize| &bytes[matrix.tensor_row((first + row).min(rows.end - 1)) * row_bytes..][..row_bytes];
                *sums = matrix.tensor.format.multiply(std::array::from_fn(row), bytemuck::cast_slice(&narrowed));
                return;
            }
            matrix.decode_rows(first, &mut weights[..ROWS.min(rows.end - first) * columns]);
            tile::multiply(weights, bytemuck::cast_slice(&narrowed), sums);
        },
    );
    let output = |input: usize| {
        let tiles = sums.chunks_exact(count).map(|tile| tile[input].map(f64::from));
        let mut output = Vec::from_iter(tiles).into_flattened();
        output.truncate(rows.len());
        output
    };
    (0..count).map(output).collect()
}
