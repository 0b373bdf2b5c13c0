//! Graphs of random weights that exercise one format, and are too large for any cache.

use std::sync::Arc;

use moebius::gguf::Tensor;
use moebius::graph::*;
use moebius::quant::Format;

const LAYERS: usize = 8;

/// At most `rows` rows, and about `budget` bytes.
fn rows_within(budget: usize, format: Format, columns: usize, rows: usize) -> usize {
    rows.min(budget / format.bytes(columns))
}

fn matrix(format: Format, columns: usize, rows: usize, seed: u64) -> Matrix {
    // A prime number of rows, repeated, is as good as fresh ones and far quicker to make.
    let mut bytes = format.random(columns * rows.min(1009), seed).repeat(rows.div_ceil(1009));
    bytes.truncate(rows * format.bytes(columns));
    Matrix::whole(Tensor::from_bytes("bench", [columns, rows], format, bytes))
}

fn input(builder: &mut Builder, width: usize) -> Value {
    let out = builder.value(width);
    builder.push(Op::Feed(Feed { source: Source::Caller, out }));
    out
}

fn linear(builder: &mut Builder, name: &'static str, x: Value, matrix: Matrix) -> Value {
    let out = builder.value(matrix.rows);
    builder.push(Op::Project(Project {
        name,
        x,
        parts: vec![Projection { matrix, bias: None, finish: Finish::Scale(1.0), out }],
    }));
    out
}

/// Three matrices of 65,536 × 4,096, or of `budget` bytes if that is less.
pub fn dense(format: Format, budget: usize) -> Arc<Graph> {
    let mut builder = Builder::default();
    let x = input(&mut builder, 4096);
    let rows = rows_within(budget, format, x.width, 1 << 16);
    let [.., out] = [1, 2, 3].map(|seed| linear(&mut builder, "dense", x, matrix(format, x.width, rows, seed)));
    Arc::new(builder.finish(out))
}

/// Layers of up to 512 experts, 10 at a time, of 2,560 × 640 (768 where a block needs it).
/// All layers draw on the same experts, each through its own router.
pub fn moe(format: Format, budget: usize) -> Arc<Graph> {
    let (width, hidden) = (2560, 640_usize.next_multiple_of(format.block_weights()));
    let experts = (rows_within(budget, format, width, 512 * hidden) / hidden).max(16);
    let [gate, up, down] = [(width, hidden, 1), (width, hidden, 2), (hidden, width, 3)]
        .map(|(columns, rows, seed)| Experts { matrix: matrix(format, columns, rows * experts, seed), bias: None });
    let mut builder = Builder::default();
    let mut stream = input(&mut builder, width);
    for layer in 0..LAYERS {
        let [x, out] = [width; 2].map(|width| builder.value(width));
        builder.push(Op::Norm(Norm { x: stream, gain: vec![1.0; width].into(), streams: 1, epsilon: 1e-6, out: x }));
        let scores = linear(&mut builder, "router", x, matrix(Format::BF16, width, experts, 10 + layer as u64));
        builder.push(Op::Moe(Moe {
            x,
            scores,
            top_k: 10,
            gate: gate.clone(),
            up: up.clone(),
            down: down.clone(),
            activation: Activation::SwiGlu,
            shared: None,
            residual: Residual { stream, gain: Gain::Constant(1.0) },
            out,
        }));
        stream = out;
    }
    Arc::new(builder.finish(stream))
}
