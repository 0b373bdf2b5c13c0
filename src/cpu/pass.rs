//! One window's way through the ops: its values, and the state that its tokens update.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::math::{add_scaled, rms_norm, sigmoid};
use super::product::Precision;
use super::{attention, convolution, delta, moe, ngram_mix, project};
use crate::Result;
use crate::graph::{Embed, Feed, Gain, Op, Residual, Source, Value};

/// The values that are still needed, each as one vector per token.
#[derive(Default)]
pub struct Values(HashMap<Value, Vec<Vec<f64>>>);

impl Values {
    pub fn all(&self, value: Value) -> Vec<&[f64]> {
        self.0[&value].iter().map(Vec::as_slice).collect()
    }

    pub fn of(&self, token: usize) -> TokenValues<'_> {
        TokenValues { values: self, token }
    }

    pub fn keep_last_token(&mut self) {
        self.0.values_mut().for_each(|tokens| _ = tokens.drain(..tokens.len() - 1));
    }

    pub fn remove(&mut self, value: Value) {
        self.0.remove(&value);
    }
}

/// The values of one token.
#[derive(Clone, Copy)]
pub struct TokenValues<'a> {
    values: &'a Values,
    token: usize,
}

impl<'a> TokenValues<'a> {
    pub fn get(self, value: Value) -> &'a [f64] {
        &self.values.0[&value][self.token]
    }

    /// The streams, with `y` added to each.
    pub fn add_residual(self, residual: &Residual, y: &[f64]) -> Vec<f64> {
        let mut sums = self.get(residual.stream).to_vec();
        for (index, stream) in sums.chunks_mut(y.len()).enumerate() {
            let gain = match residual.gain {
                Gain::Constant(gain) => f64::from(gain),
                Gain::Gated(gates) => 2.0 * sigmoid(self.get(gates)[index]),
            };
            add_scaled(stream, gain, y);
        }
        sums
    }
}

/// All that is remembered of a sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// Each op's state, by the value that it writes.
    caches: HashMap<Value, attention::Cache>,
    deltas: HashMap<Value, delta::State>,
    histories: HashMap<Value, convolution::History>,
}

impl Sequence {
    pub fn bytes(&self) -> usize {
        let caches = self.caches.values().map(attention::Cache::bytes);
        let deltas = self.deltas.values().map(delta::State::bytes);
        caches.chain(deltas).chain(self.histories.values().map(convolution::History::bytes)).sum()
    }

    /// Whether `ops` could have left this after `length` tokens. One from a file need not be.
    pub fn suits(&self, ops: &[Op], length: usize) -> bool {
        let suits = |op: &Op| match op {
            Op::Attention(op) => self.caches.get(&op.out).is_some_and(|cache| cache.suits(op, length)),
            Op::Delta(op) => self.deltas.get(&op.out).is_some_and(|state| state.suits(op)),
            Op::NgramMix(op) => self.histories.get(&op.out).is_some_and(|inputs| inputs.has_channels(op.out.width)),
            _ => true,
        };
        self.ids.len() >= length && ops.iter().all(suits)
    }
}

/// Where a token stands, and the rest of its input from the caller.
pub struct Place<'a> {
    pub sequence: usize,
    pub position: usize,
    pub input: &'a [f32],
}

pub struct Pass<'a> {
    pub precision: Precision,
    pub values: Values,
    pub places: Vec<Place<'a>>,
    /// Their ids include the window's.
    pub sequences: &'a mut [Sequence],
    /// Per layer so far, the experts that the tokens chose.
    pub routed: Vec<Vec<u32>>,
}

impl Pass<'_> {
    pub fn run(&mut self, op: &Op) -> Result<()> {
        let precision = self.precision;
        let outputs = match op {
            Op::Project(op) => project::run(op, &self.values, precision),
            Op::Moe(op) => vec![moe::run(op, &self.values, precision, self.routed.push_mut(Vec::new()))],
            Op::Feed(op) => {
                let rows = self.places.iter_mut().map(|place| feed(op, place, &self.sequences[place.sequence].ids));
                vec![rows.collect::<Result<_>>()?]
            }
            Op::Embed(op) => self.each_token(|_, place, sequence| embed(op, sequence.ids[place.position])),
            Op::Norm(op) => self
                .each_token(|values, _, _| rms_norm(values.get(op.x), op.x.width / op.streams, &op.gain, op.epsilon)),
            Op::Attention(op) => self.each_token(|values, place, sequence| {
                attention::run(op, values, place.position, precision, sequence.caches.entry(op.out).or_default())
            }),
            Op::Delta(op) => self
                .each_token(|values, _, sequence| delta::run(op, values, sequence.deltas.entry(op.out).or_default())),
            Op::NgramMix(op) => self.each_token(|values, _, sequence| {
                ngram_mix::run(op, values, sequence.histories.entry(op.out).or_default())
            }),
        };
        self.values.0.extend(op.writes().into_iter().zip(outputs));
        Ok(())
    }

    /// The one output of an op that takes the tokens in turn.
    fn each_token(&mut self, op: impl Fn(TokenValues, &mut Place, &mut Sequence) -> Vec<f64>) -> Vec<Vec<Vec<f64>>> {
        let outputs = self.places.iter_mut().enumerate().map(|(token, place)| {
            let sequence = &mut self.sequences[place.sequence];
            op(self.values.of(token), place, sequence)
        });
        vec![outputs.collect()]
    }
}

fn feed(op: &Feed, place: &mut Place, ids: &[u32]) -> Result<Vec<f64>> {
    let mut out = vec![0.0; op.out.width];
    if let Source::Caller = op.source {
        let (own, rest) = place.input.split_at(out.len());
        out.copy_from_slice(own);
        place.input = rest;
    }
    op.fill(&[(place.position, &ids[..=place.position])], &mut out)?;
    Ok(out.into_iter().map(f64::from).collect())
}

fn embed(op: &Embed, id: u32) -> Vec<f64> {
    let mut row = vec![0.0; op.table.columns()];
    op.table.decode_rows(id as usize, &mut row);
    row.iter().cycle().take(op.out.width).map(|&x| f64::from(x) * f64::from(op.scale)).collect()
}
