//! [`Delta`] for one token.

use fearless_simd::{Level, dispatch};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::convolution::History;
use super::math::{add_scaled, dot, rms_norm, sigmoid, silu};
use super::pass::TokenValues;
use crate::graph::Delta;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    inputs: History,
    /// `[value head][value component][key component]`
    memory: Vec<f64>,
}

impl State {
    pub fn bytes(&self) -> usize {
        self.inputs.bytes() + size_of_val(&self.memory[..])
    }

    pub fn suits(&self, op: &Delta) -> bool {
        self.inputs.has_channels(op.q.width + op.k.width + op.v.width) && self.memory.len() == op.v.width * op.head_size
    }
}

pub fn run(op: &Delta, values: TokenValues, state: &mut State) -> Vec<f64> {
    let size = op.head_size;
    let (key_heads, heads) = (op.k.width / size, op.v.width / size);
    let input = [op.q, op.k, op.v].map(|part| values.get(part)).concat();
    let mut mixed: Vec<f64> = state.inputs.convolve(input, &op.convolution, 1).into_iter().map(silu).collect();
    let (qk, v) = mixed.split_at_mut(2 * op.k.width);
    for head in qk.chunks_mut(size) {
        let length = (dot(head, head) + f64::from(op.norm.epsilon)).sqrt();
        head.iter_mut().for_each(|x| *x /= length);
    }
    let (q, k) = qk.split_at(op.k.width);

    state.memory.resize(heads * size * size, 0.0);
    let mut recalled = vec![0.0; heads * size];
    let parts = state.memory.par_chunks_mut(size * size).zip(recalled.par_chunks_mut(size));
    parts.enumerate().for_each(|(head, (memory, recalled))| {
        let key_head = if op.grouped_heads { head / (heads / key_heads) } else { head % key_heads };
        let [q, k] = [q, k].map(|x| &x[key_head * size..][..size]);
        let beta = sigmoid(values.get(op.beta)[head]);
        let step = softplus(values.get(op.alpha)[head] + f64::from(op.alpha_bias[head]));
        let decay = (f64::from(op.decay_rate[head]) * step).exp();
        dispatch!(Level::new(), _ => {
            for ((row, v), recalled) in memory.chunks_exact_mut(size).zip(&v[head * size..]).zip(recalled) {
                row.iter_mut().for_each(|x| *x *= decay);
                add_scaled(row, beta * (v - dot(row, k)), k);
                *recalled = dot(row, q) / (size as f64).sqrt();
            }
        });
    });
    let normed = rms_norm(&recalled, size, &op.norm.gain, op.norm.epsilon);
    let gate = if op.sigmoid_gate { sigmoid } else { silu };
    normed.into_iter().zip(values.get(op.z)).map(|(x, &z)| x * gate(z)).collect()
}

/// `ln(1 + eˣ)`, without overflow.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
