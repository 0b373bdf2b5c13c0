//! The ops with state, on inputs whose results can be worked out on paper.

use super::{Rig, logistic, one};
use crate::graph::*;

const SIZE: usize = 16;

fn angles(rig: &mut Rig, pairing: Pairing, frequency: f64, block: usize) -> Value {
    let rope = Rope { dimensions: 8, pairing, frequencies: vec![0.0, frequency, 0.0, 0.0], magnitude: 1.0 };
    rig.op(16, |out| Op::Feed(Feed { source: Source::Angles { rope, block }, out }))
}

fn unit_norm(gain: f32) -> HeadNorm {
    HeadNorm { gain: [gain; SIZE].into(), epsilon: 0.0 }
}

/// One head with equal scores, whose values mark their position: component j of the output is position j's share.
fn attention(rig: &mut Rig, change: impl FnOnce(&mut Rig, &mut Attention)) -> Value {
    let zeros = rig.input(SIZE, |_, _| 0.0);
    let mut op = Attention {
        q: zeros,
        k: zeros,
        v: rig.input(SIZE, |position, i| one(i == position)),
        head_size: SIZE,
        q_norm: None,
        k_norm: None,
        angles: angles(rig, Pairing::Halves, 0.0, 1),
        pairing: Pairing::Halves,
        scale: 1.0,
        sinks: None,
        reach: Reach::All,
        gate: None,
        out: zeros,
    };
    change(rig, &mut op);
    rig.op(op.q.width, |out| Op::Attention(Attention { out, ..op }))
}

#[test]
fn a_sliding_window_shares_with_the_sink_and_is_gated() {
    let mut rig = Rig::new(11);
    let out = attention(&mut rig, |rig, op| {
        op.reach = Reach::Sliding(3);
        op.sinks = Some([2f32.ln()].into());
        op.gate = Some(rig.input(SIZE, |_, i| i as f64 - 4.0));
    });
    rig.expect(out, |p, j| one(j <= p && p - j < 3) / ((p + 1).min(3) + 2) as f64 * logistic(j as f64 - 4.0));
}

#[test]
fn scores_of_normed_heads_depend_on_the_distance() {
    for (pairing, component) in [(Pairing::Halves, 1), (Pairing::Adjacent, 2)] {
        let mut rig = Rig::new(10);
        // Quarter turns keep the cached keys exact. The norms make q 8 long and k 2, whatever they were.
        let quarter = std::f64::consts::FRAC_PI_2;
        let out = attention(&mut rig, |rig, op| {
            op.q = rig.input(SIZE, |p, i| one(i == component) * (p + 1) as f64);
            (op.k, op.q_norm, op.k_norm) = (op.q, Some(unit_norm(2.0)), Some(unit_norm(0.5)));
            (op.angles, op.pairing, op.scale) = (angles(rig, pairing, quarter, 1), pairing, 0.125);
        });
        let weight = |p: usize, j: usize| if j > p { 0.0 } else { (2.0 * ((p - j) as f64 * quarter).cos()).exp() };
        rig.expect(out, |p, j| weight(p, j) / (0..=p).map(|j| weight(p, j)).sum::<f64>());
    }
}

#[test]
fn neighbouring_heads_share_values_that_are_cached_as_f16() {
    let mut rig = Rig::new(1);
    let out = attention(&mut rig, |rig, op| {
        (op.q, op.k) = (rig.input(6 * SIZE, |_, _| 0.0), rig.input(2 * SIZE, |_, _| 1e9));
        op.v = rig.input(2 * SIZE, |_, i| [2048.9, -1e9][i / SIZE]);
    });
    rig.expect(out, |_, i| if i / SIZE < 3 { 2048.0 } else { -65504.0 });
}

#[test]
fn the_indexer_keeps_the_best_blocks_and_the_tail() {
    let mut rig = Rig::new(11);
    let out = attention(&mut rig, |rig, op| {
        // The means of the blocks of two are -2, -1, 1, -1 and 1 along the query. Negative scores tie at 0.
        let along = [-5.0, 1.0, 2.0, -4.0, 3.0, -1.0, 1.0, -3.0, -1.0, 3.0, 9.0];
        op.reach = Reach::Selected(Box::new(Indexer {
            q: rig.input(SIZE, |_, i| one(i == 0)),
            k: rig.input(SIZE, |p, i| if i == 0 { along[p] } else { 1.0 }),
            q_norm: unit_norm(1.0),
            k_norm: unit_norm(1.0),
            block_angles: angles(rig, Pairing::Halves, 0.0, 2),
            block: 2,
            blocks: 2,
        }));
    });
    rig.expect(out, |p, j| {
        let visible = match p {
            0..=4 => Vec::from_iter(0..=p),
            5 | 7 => vec![0, 1, 4, 5],
            6 | 8 => vec![0, 1, 4, 5, p],
            9 => vec![4, 5, 8, 9],
            _ => vec![4, 5, 8, 9, 10],
        };
        one(visible.contains(&j)) / visible.len() as f64
    });
}

#[test]
fn the_delta_net_decays_and_overwrites_what_a_key_holds() {
    for (grouped_heads, sigmoid_gate) in [(false, false), (true, true)] {
        let mut rig = Rig::new(4);
        // The taps delay everything by one token, and silu leaves 0 and numbers this large as they are.
        // Key head 0 uses one key throughout, and key head 1 a new one each time. Both always ask for the first.
        let q = rig.input(2 * SIZE, |_, i| 50.0 * one(i % SIZE == 0));
        let k = rig.input(2 * SIZE, |p, i| 90.0 * one(i == 0 || i == SIZE + p));
        let v = rig.input(4 * SIZE, |p, i| 40.0 * one(i % SIZE == p));
        let (z, beta, alpha) = (rig.input(4 * SIZE, |_, _| 2.0), rig.input(4, |_, _| 0.0), rig.input(4, |_, _| 1.0));
        let out = rig.op(4 * SIZE, |out| {
            Op::Delta(Delta {
                q,
                k,
                v,
                z,
                beta,
                alpha,
                // softplus(0) is ln 2, so the memory falls to a quarter with each token.
                alpha_bias: [-1.0; 4].into(),
                decay_rate: [-2.0; 4].into(),
                convolution: [0.0, 1.0, 0.0].repeat(8 * SIZE).into(),
                head_size: SIZE,
                grouped_heads,
                norm: HeadNorm { gain: [3.0; SIZE].into(), epsilon: 1e-3 },
                sigmoid_gate,
                out,
            })
        });
        rig.expect(out, |p, i| {
            let key_head = if grouped_heads { i / SIZE / 2 } else { i / SIZE % 2 };
            // Half of each value is stored. Writing to the same key again also halves what was there.
            let recalled = |j: usize| match key_head {
                0 if j < p => 5.0 / 8f64.powi((p - 1 - j) as i32),
                1 if j == 0 && p > 0 => 5.0 / 4f64.powi(p as i32 - 1),
                _ => 0.0,
            };
            let root = ((0..SIZE).map(|j| recalled(j).powi(2)).sum::<f64>() / SIZE as f64 + 1e-3).sqrt();
            3.0 * recalled(i % SIZE) / root * logistic(2.0) * if sigmoid_gate { 1.0 } else { 2.0 }
        });
    }
}

#[test]
fn the_ngram_value_is_gated_and_convolved_with_gaps() {
    let mut rig = Rig::new(9);
    let sign = |p: usize| if p.is_multiple_of(3) { 1.0 } else { -1.0 };
    // Every normed number is ±gain, so the scores are ±(4 · 2 · 1) / √4.
    let (stream, key) = (rig.input(8, |_, _| 5.0), rig.input(8, |_, i| if i < 4 { 3.0 } else { -7.0 }));
    let value = rig.input(4, |p, _| 6.0 * sign(p));
    let out = rig.op(8, |out| {
        Op::NgramMix(NgramMix {
            stream,
            key,
            value,
            key_gain: [2.0; 8].into(),
            query_gain: [1.0; 8].into(),
            convolution_gain: [0.5; 8].into(),
            epsilon: 0.0,
            convolution: [4.0, 2.0, 1.0].repeat(8).into(),
            dilation: 2,
            out,
        })
    });
    rig.expect(out, |p, i| {
        let normed = |age| p.checked_sub(age).map_or(0.0, |p| 0.5 * sign(p));
        let convolved = 4.0 * normed(4) + 2.0 * normed(2) + normed(0);
        5.0 + logistic(if i < 4 { 2.0 } else { -2.0 }) * 6.0 * sign(p) + convolved * logistic(convolved)
    });
}
