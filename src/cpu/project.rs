//! [`Project`]: matrix products and their finishes.

use super::math::{sigmoid, silu};
use super::pass::Values;
use super::product::Precision;
use crate::graph::{Finish, Project, Projection};

/// `[part][token][row]`
pub fn run(op: &Project, values: &Values, precision: Precision) -> Vec<Vec<Vec<f64>>> {
    op.parts.iter().map(|part| projection(part, &values.all(op.x), values, precision)).collect()
}

fn projection(part: &Projection, inputs: &[&[f64]], values: &Values, precision: Precision) -> Vec<Vec<f64>> {
    let product = |matrix, bias| precision.product(matrix, bias, 0..part.matrix.rows, inputs);
    let ups = if let Finish::SwiGlu { up } = &part.finish { product(up, None) } else { vec![] };
    let finish = |(token, y): (usize, Vec<f64>)| match &part.finish {
        Finish::Scale(factor) => y.into_iter().map(|y| f64::from(*factor) * y).collect(),
        Finish::Silu(factor) => y.into_iter().map(|y| silu(f64::from(*factor) * y)).collect(),
        Finish::SwiGlu { .. } => y.into_iter().zip(&ups[token]).map(|(y, up)| silu(y) * up).collect(),
        Finish::Mix { normed } => mix(values.of(token).get(*normed), &y, part.out.width),
        Finish::Residual(residual) => values.of(token).add_residual(residual, &y),
    };
    product(&part.matrix, part.bias.as_ref()).into_iter().enumerate().map(finish).collect()
}

fn mix(normed: &[f64], gates: &[f64], width: usize) -> Vec<f64> {
    let streams = (normed.len() / width) as f64;
    let sum = |first| (first..normed.len()).step_by(width).map(|i| normed[i] * sigmoid(gates[i])).sum::<f64>();
    (0..width).map(|first| sum(first) / streams).collect()
}
