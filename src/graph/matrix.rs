//! A view of some of a tensor's rows, so that merged tensors need no copy.

use std::ops::Range;

use crate::gguf::Tensor;

/// `rows` rows of `tensor`, taken in runs of `run` that start `stride` apart, from row `first` on.
///
/// An expert tensor counts as one matrix, expert after expert.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub tensor: Tensor,
    pub rows: usize,
    pub first: usize,
    pub run: usize,
    pub stride: usize,
}

impl Matrix {
    pub fn whole(tensor: Tensor) -> Self {
        let rows = tensor.shape[1..].iter().product();
        Self { tensor, rows, first: 0, run: rows, stride: rows }
    }

    pub fn columns(&self) -> usize {
        self.tensor.shape[0]
    }

    pub fn row_bytes(&self) -> usize {
        self.tensor.format.bytes(self.columns())
    }

    /// The tensor's row that is this view's row `row`.
    #[inline]
    pub fn tensor_row(&self, row: usize) -> usize {
        self.first + if self.run == self.stride { row } else { row / self.run * self.stride + row % self.run }
    }

    /// Where this view's row `row` lies in the tensor's bytes.
    pub fn row_range(&self, row: usize) -> Range<usize> {
        let start = self.tensor_row(row) * self.row_bytes();
        start..start + self.row_bytes()
    }

    /// Fills `out` with whole rows, from `row` on.
    pub fn decode_rows(&self, mut row: usize, mut out: &mut [f32]) {
        while !out.is_empty() {
            let (run, rest) = out.split_at_mut(out.len().min((self.run - row % self.run) * self.columns()));
            let (format, start) = (self.tensor.format, self.row_range(row).start);
            format.decode(&self.tensor.bytes()[start..][..format.bytes(run.len())], run);
            (row, out) = (row + run.len() / self.columns(), rest);
        }
    }
}
