//! [`Attention`] for one token.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::halves::Halves;
use super::math::{add_scaled, dot, rms_norm, rotate, sigmoid, softmax, to_cached};
use super::pass::TokenValues;
use super::product::Precision;
use super::{attend, indexer};
use crate::graph::{Attention, HeadNorm, Reach};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cache {
    /// Per key head, `[slot][key; value]`. A slot is a position, which a sliding window wraps around.
    heads: Vec<Halves>,
    blocks: indexer::Blocks,
}

impl Cache {
    pub fn bytes(&self) -> usize {
        self.heads.iter().chain([&self.blocks.keys]).map(|halves| size_of_val(&halves.0[..])).sum()
    }

    /// Whether `op` could have left this after `length` tokens.
    pub fn suits(&self, op: &Attention, length: usize) -> bool {
        let (slots, pooled) = match &op.reach {
            Reach::All => (length, 0),
            Reach::Sliding(window) => (length.min(*window), 0),
            Reach::Selected(indexer) => (length, length / indexer.block * indexer.k.width),
        };
        let holds_all = |Halves(head): &Halves| head.len() >= 2 * slots * op.head_size;
        self.heads.len() == op.k.width / op.head_size
            && self.heads.iter().all(holds_all)
            && self.blocks.keys.0.len() == pooled
    }
}

pub fn run(op: &Attention, values: TokenValues, position: usize, precision: Precision, cache: &mut Cache) -> Vec<f64> {
    let size = op.head_size;
    let prepare = |x, norm: &Option<HeadNorm>| {
        let x = values.get(x);
        let normed = norm.as_ref().map_or_else(|| x.to_vec(), |norm| rms_norm(x, size, &norm.gain, norm.epsilon));
        rotate(normed, size, values.get(op.angles), op.pairing)
    };
    let (q, k) = (prepare(op.q, &op.q_norm), prepare(op.k, &op.k_norm));
    let (slot, visible): (usize, Vec<usize>) = match &op.reach {
        Reach::All => (position, (0..=position).collect()),
        Reach::Sliding(window) => (position % window, (0..(position + 1).min(*window)).collect()),
        Reach::Selected(indexer) => (position, indexer::select(op, indexer, values, position, &mut cache.blocks)),
    };

    cache.heads.resize(k.len() / size, Halves::default());
    for (Halves(head), (key, value)) in cache.heads.iter_mut().zip(k.chunks(size).zip(values.get(op.v).chunks(size))) {
        let end = head.len().min((slot + 1) * 2 * size);
        head.splice(slot * 2 * size..end, to_cached(key).chain(to_cached(value)));
    }

    let (group, mut out) = (q.len() / k.len(), vec![0.0; q.len()]);
    out.par_chunks_mut(group * size).zip(q.par_chunks(group * size)).enumerate().for_each(|(head, (out, queries))| {
        let sinks = op.sinks.as_ref().map(|sinks| &sinks[head * group..][..group]);
        let Halves(cached) = &cache.heads[head];
        if precision == Precision::Single && size.is_multiple_of(16) {
            return attend::in_f32(op, queries, cached, &visible, sinks, out);
        }
        for (index, (out, query)) in out.chunks_mut(size).zip(queries.chunks(size)).enumerate() {
            out.copy_from_slice(&in_f64(query, cached, &visible, op.scale, sinks.map(|sinks| sinks[index])));
        }
    });
    if let Some(gate) = op.gate {
        out.iter_mut().zip(values.get(gate)).for_each(|(out, &gate)| *out *= sigmoid(gate));
    }
    out
}

fn in_f64(query: &[f64], cached: &[f16], slots: &[usize], scale: f32, sink: Option<f32>) -> Vec<f64> {
    let size = query.len();
    let mut widened = vec![0.0; size];
    let scores = slots.iter().map(|slot| {
        cached[2 * slot * size..][..size].convert_to_f32_slice(&mut widened);
        dot(&widened, query) * f64::from(scale)
    });
    let mut weights: Vec<f64> = scores.chain(sink.map(f64::from)).collect();
    softmax(&mut weights);
    let mut out = vec![0.0; size];
    for (slot, weight) in slots.iter().zip(weights) {
        cached[(2 * slot + 1) * size..][..size].convert_to_f32_slice(&mut widened);
        add_scaled(&mut out, weight, &widened);
    }
    out
}
