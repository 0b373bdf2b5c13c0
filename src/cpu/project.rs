//! [`Project`]: matrix products and their finishes.

use super::math::{sigmoid, silu};
use super::pass::Values;
use super::product::product;
use crate::graph::{Finish, Project, Projection};

/// `[part][token][row]`
pub fn run(op: &Project, values: &Values) -> Vec<Vec<Vec<f64>>> {
    op.parts.iter().map(|part| projection(part, &values.all(op.x), values)).collect()
}

fn projection(part: &Projection, inputs: &[&[f64]], values: &Values) -> Vec<Vec<f64>> {
    let rows = 0..part.matrix.rows;
    let ups = if let Finish::SwiGlu { up } = &part.finish { product(up, None, rows.clone(), inputs) } else { vec![] };
    let finish = |(token, y): (usize, Vec<f64>)| match &part.finish {
        Finish::Scale(factor) => y.into_iter().map(|y| f64::from(*factor) * y).collect(),
        Finish::Silu(factor) => y.into_iter().map(|y| silu(f64::from(*factor) * y)).collect(),
        Finish::SwiGlu { .. } => y.into_iter().zip(&ups[token]).map(|(y, up)| silu(y) * up).collect(),
        Finish::Mix { normed } => mix(values.of(token).get(*normed), &y, part.out.width),
        Finish::Residual(residual) => values.of(token).add_residual(residual, &y),
    };
    product(&part.matrix, part.bias.as_ref(), rows, inputs).into_iter().enumerate().map(finish).collect()
}

fn mix(normed: &[f64], gates: &[f64], width: usize) -> Vec<f64> {
    let streams = (normed.len() / width) as f64;
    let sum = |first| (first..normed.len()).step_by(width).map(|i| normed[i] * sigmoid(gates[i])).sum::<f64>();
    (0..width).map(|first| sum(first) / streams).collect()
}
