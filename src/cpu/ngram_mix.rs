//! [`NgramMix`] for one token.

use super::convolution::History;
use super::math::{dot, rms_norm, sigmoid, silu};
use super::pass::TokenValues;
use crate::graph::NgramMix;

pub fn run(op: &NgramMix, values: TokenValues, history: &mut History) -> Vec<f64> {
    let (stream, value) = (values.get(op.stream), values.get(op.value));
    let norm = |x: &[f64], gain: &[f32]| rms_norm(x, value.len(), gain, op.epsilon);
    let (keys, queries) = (norm(values.get(op.key), &op.key_gain), norm(stream, &op.query_gain));
    let gated = keys.chunks(value.len()).zip(queries.chunks(value.len())).flat_map(|(key, query)| {
        let score = dot(key, query) / (value.len() as f64).sqrt();
        let sign = if score == 0.0 { 0.0 } else { score.signum() };
        let gate = sigmoid(sign * score.abs().max(1e-6).sqrt());
        value.iter().map(move |x| gate * x)
    });
    let gated: Vec<f64> = gated.collect();
    let convolved = history.convolve(norm(&gated, &op.convolution_gain), &op.convolution, op.dilation);
    stream.iter().zip(gated).zip(convolved).map(|((x, gated), convolved)| x + gated + silu(convolved)).collect()
}
