//! Each kind of layer as a graph of its own, which takes its input from the caller.

use std::sync::Arc;

use super::case::Case;
use crate::graph::*;
use crate::quant::Format;

pub fn product(format: Format, columns: usize, rows: usize) -> Arc<Graph> {
    let mut case = Case::new(columns as u64);
    let x = case.input(columns);
    let y = case.linear(x, format, rows);
    case.finish(y)
}

/// The hyper-connection's read and write, with views, biases and every finish.
pub fn streams(streams: usize) -> Arc<Graph> {
    let (width, rank) = (96, 64);
    let mut case = Case::new(2);
    let stream = case.input(streams * width);
    let normed = case.norm(stream, streams);
    let merged = case.matrix(Format::BF16, stream.width, rank + streams);
    let inject = case.part(Matrix { first: rank, rows: streams, ..merged.clone() }, Finish::Scale(0.25), streams);
    let low = case.part(Matrix { rows: rank, ..merged }, Finish::Silu(3.0), rank);
    let gates = inject.out;
    let low = case.project(normed, vec![inject, low]);
    let up = case.matrix(Format::Q8_0, rank, stream.width);
    let mix = case.part(up, Finish::Mix { normed }, width);
    let mixed = case.project(low, vec![mix]);

    let both = Matrix { rows: 64, run: 16, stride: 32, ..case.matrix(Format::Q5_1, width, 128) };
    let gated = case.part(both.clone(), Finish::SwiGlu { up: Matrix { first: 16, ..both } }, 64);
    let hidden = case.project(mixed, vec![gated]);
    let down = case.matrix(Format::F16, 64, width);
    let mut add = case.part(down, Finish::Residual(Residual { stream, gain: Gain::Gated(gates) }), stream.width);
    add.bias = Some(case.vector(width, 0.0));
    let sum = case.project(hidden, vec![add]);
    let normed = case.norm(sum, streams);
    let y = case.linear(normed, Format::F32, 33);
    case.finish(y)
}

/// Logits that reach the sampler unchanged: the stream, plus nothing.
pub fn passing(vocabulary: usize) -> Arc<Graph> {
    let mut case = Case::new(1);
    let stream = case.input(vocabulary);
    let x = case.input(UNIT);
    let matrix = case.matrix(Format::Q8_0, UNIT, vocabulary);
    let part = case.part(matrix, Finish::Residual(Residual { stream, gain: Gain::Constant(0.0) }), vocabulary);
    let logits = case.project(x, vec![part]);
    case.finish(logits)
}

pub const EXPERTS: usize = 11;

pub struct ExpertLayer {
    pub formats: [Format; 3],
    pub experts: usize,
    pub width: usize,
    pub hidden: usize,
    pub top_k: usize,
    pub shared: bool,
    /// Biases, the clamped activation and a merged gate/up tensor.
    pub extras: bool,
}

impl ExpertLayer {
    pub fn plain(format: Format) -> Self {
        Self { formats: [format; 3], experts: EXPERTS, width: 256, hidden: 256, top_k: 3, shared: false, extras: false }
    }

    /// The scores come first in each token's input.
    pub fn graph(&self) -> Arc<Graph> {
        let &Self { formats, experts, width, hidden, top_k, .. } = self;
        let mut case = Case::new(7);
        let scores = case.input(experts);
        let raw = case.input(width);
        let stream = case.input(width);
        let x = case.norm(raw, 1);
        let gate = case.linear(x, Format::F32, 1);
        let shared = self.shared.then(|| SharedExpert {
            hidden: case.linear(x, Format::F16, 96),
            down: case.matrix(Format::IQ4_NL, 96, width),
            gate: Some(gate),
        });
        let rows = experts * hidden;
        let (gate, up) = if self.extras {
            let gate = Matrix { rows, run: hidden, stride: 2 * hidden, ..case.matrix(formats[0], width, 2 * rows) };
            (gate.clone(), Matrix { first: hidden, ..gate })
        } else {
            (case.matrix(formats[0], width, rows), case.matrix(formats[1], width, rows))
        };
        let down = case.matrix(formats[2], hidden, experts * width);
        let [gate, up, down] = [gate, up, down].map(|matrix| Experts {
            bias: self.extras.then(|| case.vector(matrix.rows, 0.0).iter().map(|bias| 20.0 * bias).collect()),
            matrix,
        });
        let out = case.builder.value(width);
        case.builder.push(Op::Moe(Moe {
            x,
            scores,
            top_k,
            gate,
            up,
            down,
            activation: if self.extras { Activation::ClampedSwiGlu } else { Activation::SwiGlu },
            shared,
            // So large that the stream does not hide the experts' errors.
            residual: Residual { stream, gain: Gain::Constant(1000.0) },
            out,
        }));
        case.finish(out)
    }
}

#[derive(Clone, Copy)]
pub enum Sees {
    All,
    Sliding(usize),
    Blocks(usize),
}

pub struct AttentionLayer {
    pub heads: usize,
    pub key_heads: usize,
    pub size: usize,
    pub rotated: usize,
    pub pairing: Pairing,
    /// Head norms, sinks and the output gate.
    pub extras: bool,
    pub sees: Sees,
}

pub const PLAIN: AttentionLayer = AttentionLayer {
    heads: 4,
    key_heads: 2,
    size: 64,
    rotated: 64,
    pairing: Pairing::Adjacent,
    extras: false,
    sees: Sees::All,
};

impl AttentionLayer {
    /// The indexer's queries, if any, come first in each token's input.
    pub fn graph(&self) -> Arc<Graph> {
        let &Self { heads, key_heads, size, rotated, pairing, extras, sees } = self;
        let mut case = Case::new(1);
        let frequencies = (0..rotated / 2).map(|pair| 1e4_f64.powf(-2.0 * pair as f64 / rotated as f64)).collect();
        let rope = Rope { dimensions: rotated, pairing, frequencies, magnitude: 1.1 };
        let angles = case.feed(Source::Angles { rope: rope.clone(), block: 1 }, 2 * rotated);
        let reach = match sees {
            Sees::All => Reach::All,
            Sees::Sliding(size) => Reach::Sliding(size),
            Sees::Blocks(blocks) => Reach::Selected(Box::new(Indexer {
                q: case.input(3 * 24),
                k: case.input(24),
                q_norm: case.head_norm(24),
                k_norm: case.head_norm(24),
                block_angles: case.feed(Source::Angles { rope, block: 4 }, 2 * rotated),
                block: 4,
                blocks,
            })),
        };
        let attention = Attention {
            q: case.input(heads * size),
            k: case.input(key_heads * size),
            v: case.input(key_heads * size),
            head_size: size,
            q_norm: extras.then(|| case.head_norm(size)),
            k_norm: extras.then(|| case.head_norm(size)),
            angles,
            pairing,
            scale: 1.0 / (size as f32).sqrt(),
            sinks: extras.then(|| case.vector(heads, 1.0)),
            reach,
            gate: extras.then(|| case.input(heads * size)),
            out: case.builder.value(heads * size),
        };
        let out = attention.out;
        case.builder.push(Op::Attention(attention));
        case.finish(out)
    }
}

pub fn delta_net(size: usize, key_heads: usize, heads: usize, taps: usize, variant: bool) -> Arc<Graph> {
    let mut case = Case::new(1);
    let delta = Delta {
        q: case.input(key_heads * size),
        k: case.input(key_heads * size),
        v: case.input(heads * size),
        z: case.input(heads * size),
        beta: case.input(heads),
        alpha: case.input(heads),
        alpha_bias: case.vector(heads, 0.0).iter().map(|bias| 60.0 * bias).collect(),
        decay_rate: case.vector(heads, -0.6),
        convolution: case.vector((2 * key_heads + heads) * size * taps, 0.0),
        head_size: size,
        grouped_heads: variant,
        norm: case.head_norm(size),
        sigmoid_gate: variant,
        out: case.builder.value(heads * size),
    };
    let out = delta.out;
    case.builder.push(Op::Delta(delta));
    case.finish(out)
}

pub fn delta_nets() -> [Arc<Graph>; 3] {
    [delta_net(128, 2, 6, 4, false), delta_net(16, 3, 6, 3, true), delta_net(32, 1, 1, 1, false)]
}

pub fn ngram_mix() -> Arc<Graph> {
    let (streams, width) = (3, 544);
    let mut case = Case::new(1);
    let mix = NgramMix {
        stream: case.input(streams * width),
        key: case.input(streams * width),
        value: case.input(width),
        key_gain: case.vector(streams * width, 1.0),
        query_gain: case.vector(streams * width, 1.0),
        convolution_gain: case.vector(streams * width, 1.0),
        epsilon: 1e-6,
        convolution: case.vector(streams * width * 4, 0.0),
        dilation: 3,
        out: case.builder.value(streams * width),
    };
    let out = mix.out;
    case.builder.push(Op::NgramMix(mix));
    case.finish(out)
}
