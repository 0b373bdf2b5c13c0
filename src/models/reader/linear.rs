//! Matrices with their biases, whether a file stores them alone or merged.

use super::Reader;
use crate::Result;
use crate::graph::{Matrix, Vector};

pub struct Linear {
    pub matrix: Matrix,
    /// One per row.
    pub bias: Option<Vector>,
}

impl From<Matrix> for Linear {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

impl Linear {
    /// Takes apart consecutive rows that repeat the pattern `[runs[0] rows; runs[1] rows; …]`.
    pub fn split<const N: usize>(self, runs: [usize; N]) -> [Self; N] {
        let stride = runs.iter().sum();
        let repeats = self.matrix.rows / stride;
        let mut next = 0;
        runs.map(|run| {
            let start = next;
            next += run;
            let bias = self.bias.as_ref().map(|bias| bias.chunks(stride).flat_map(|rows| &rows[start..][..run]));
            let matrix = Matrix {
                tensor: self.matrix.tensor.clone(),
                rows: run * repeats,
                first: self.matrix.first + start,
                run,
                stride: if repeats == 1 { run } else { stride },
            };
            Self { matrix, bias: bias.map(|bias| bias.copied().collect()) }
        })
    }
}

impl Reader<'_> {
    /// `name.weight`, with `name.bias` if there is one.
    pub fn linear(&self, name: &str, shape: &[usize]) -> Result<Linear> {
        let matrix = self.matrix(name, shape)?;
        Ok(Linear { bias: self.optional_vector(&format!("{name}.bias"), matrix.rows)?, matrix })
    }

    /// The `parts`, each a name and a row count, from their own tensors or from the one that stacks them.
    /// Each is there `copies` times: once per expert.
    pub fn stacked<const N: usize>(
        &self,
        merged: &str,
        parts: [(&str, usize); N],
        columns: usize,
        copies: usize,
    ) -> Result<[Linear; N]> {
        let shape = |rows| if copies == 1 { vec![columns, rows] } else { vec![columns, rows, copies] };
        if !self.has(merged) {
            let linears = parts.iter().map(|&(name, rows)| self.linear(name, &shape(rows)));
            let mut linears = linears.collect::<Result<Vec<_>>>()?;
            return Ok(parts.map(|_| linears.remove(0)));
        }
        let runs = parts.map(|(_, rows)| rows);
        let mut linears = self.linear(merged, &shape(runs.iter().sum()))?.split(runs);
        for (linear, (name, _)) in linears.iter_mut().zip(parts).filter(|(linear, _)| linear.bias.is_none()) {
            linear.bias = self.optional_vector(&format!("{name}.bias"), linear.matrix.rows)?;
        }
        Ok(linears)
    }
}
