//! The ops that read matrices, against sums over the whole decoded tensor.

use super::{Rig, logistic};
use crate::cpu::product::Precision;
use crate::gguf::Tensor;
use crate::graph::*;
use crate::quant::Format;

const WIDTH: usize = 64;

/// A random matrix, and its rows.
fn matrix(format: Format, rows: usize, seed: u64) -> (Matrix, Vec<Vec<f64>>) {
    let bytes = format.random(rows * WIDTH, seed);
    let mut weights = vec![0.0; rows * WIDTH];
    format.decode(&bytes, &mut weights);
    let decoded = weights.chunks(WIDTH).map(|row| row.iter().map(|&weight| f64::from(weight)).collect()).collect();
    (Matrix::whole(Tensor::from_bytes("test", [WIDTH, rows], format, bytes)), decoded)
}

fn x(token: usize, i: usize) -> f64 {
    ((token * 37 + i * i * 11) % 41) as f64 - 20.0
}

fn times(row: &[f64], x: impl Fn(usize) -> f64) -> f64 {
    row.iter().enumerate().map(|(i, weight)| weight * x(i)).sum()
}

fn project(rig: &mut Rig, x: Value, matrix: Matrix, bias: Option<Vector>, finish: Finish, width: usize) -> Value {
    rig.op(width, |out| Op::Project(Project { name: "test", x, parts: vec![Projection { matrix, bias, finish, out }] }))
}

#[test]
fn embeddings_are_scaled_and_repeated() {
    let (table, rows) = matrix(Format::Q5_1, 3, 1);
    let mut rig = Rig::new(3);
    let out = rig.op(2 * WIDTH, |out| Op::Embed(Embed { table, scale: 12.0, out }));
    rig.expect(out, |token, i| 12.0 * rows[token][i % WIDTH]);
}

#[test]
fn one_input_gets_the_bits_that_it_gets_beside_another_in_every_format() {
    const COLUMNS: usize = 768;
    let inputs = [0, 1].map(|token| Vec::from_iter((0..COLUMNS).map(|i| x(token, i) / 7.0)));
    for format in Format::ALL {
        let tensor = Tensor::from_bytes("test", [COLUMNS, 18], format, format.random(18 * COLUMNS, 1));
        let view = Matrix { tensor, rows: 9, first: 1, run: 3, stride: 6 };
        let product = |inputs: &[&[f64]]| Precision::Single.product(&view, None, 2..9, inputs).remove(0);
        assert_eq!(product(&[&inputs[0]]), product(&[&inputs[0], &inputs[1]]), "{format}");
    }
}

#[test]
fn a_view_of_many_rows_is_multiplied_and_finished() {
    const ROWS: usize = 1101;
    let ((whole, rows), (up, up_rows)) = (matrix(Format::Q2_0, 2 * ROWS, 1), matrix(Format::F16, ROWS, 2));
    let view = Matrix { rows: ROWS, first: 2, run: 3, stride: 6, ..whole };
    let taken = Vec::from_iter(rows.chunks(6).flat_map(|group| &group[2..5]));
    let y = |token, row: usize| times(taken[row], |i| x(token, i)) + (row % 5) as f64;
    let silu = |y| y * logistic(y);
    let check = |finish, expected: &dyn Fn(usize, usize) -> f64| {
        let mut rig = Rig::new(3);
        let input = rig.input(WIDTH, x);
        let bias = (0..ROWS).map(|row| (row % 5) as f32).collect();
        let out = project(&mut rig, input, view.clone(), Some(bias), finish, ROWS);
        rig.expect(out, expected);
    };
    check(Finish::Scale(0.5), &|token, row| 0.5 * y(token, row));
    check(Finish::Silu(0.25), &|token, row| silu(0.25 * y(token, row)));
    check(Finish::SwiGlu { up }, &|token, row| silu(y(token, row)) * times(&up_rows[row], |i| x(token, i)));
}

#[test]
fn each_stream_takes_the_output_with_its_own_gate() {
    let (weights, rows) = matrix(Format::Q8_0, 5, 1);
    let mut rig = Rig::new(2);
    let (input, stream) = (rig.input(WIDTH, x), rig.input(15, |_, i| i as f64));
    let gain = Gain::Gated(rig.input(3, |token, stream| stream as f64 - token as f64));
    let out = project(&mut rig, input, weights, None, Finish::Residual(Residual { stream, gain }), 15);
    rig.expect(out, |token, i| {
        i as f64 + 2.0 * logistic((i / 5) as f64 - token as f64) * times(&rows[i % 5], |i| x(token, i))
    });
}

#[test]
fn streams_are_normed_apart_and_mixed() {
    let (weights, rows) = matrix(Format::BF16, WIDTH, 1);
    let mut rig = Rig::new(1);
    // With an epsilon of 16, the roots are 5 and 4.
    let x = rig.input(WIDTH, |_, i| if i < 32 { -3.0 } else { 0.0 });
    let gain = (0..WIDTH).map(|i| i as f32).collect();
    let normed = rig.op(WIDTH, |out| Op::Norm(Norm { x, gain, streams: 2, epsilon: 16.0, out }));
    let out = project(&mut rig, normed, weights, None, Finish::Mix { normed }, 32);
    let normed = |i| if i < 32 { -0.6 * i as f64 } else { 0.0 };
    rig.expect(out, |_, i| normed(i) * logistic(times(&rows[i], normed)) / 2.0);
}

#[test]
fn experts_are_mixed_with_the_shared_one() {
    let formats = [(Format::Q4_0, 1), (Format::MXFP4, 2), (Format::IQ4_NL, 3)];
    let [gate, up, down] = formats.map(|(format, seed)| matrix(format, 3 * WIDTH, seed));
    let (shared_down, shared_rows) = matrix(Format::F32, WIDTH, 4);
    let bias = |row: usize| (row % 19) as f64 - 9.0;
    let experts = |matrix: &Matrix| Experts {
        matrix: matrix.clone(),
        bias: Some((0..matrix.rows).map(|row| bias(row) as f32).collect()),
    };
    for activation in [Activation::SwiGlu, Activation::ClampedSwiGlu] {
        let mut rig = Rig::new(4);
        let input = rig.input(WIDTH, x);
        // Token t ranks expert t + 2 first and t + 1 second, modulo 3.
        let scores = rig.input(3, |token, expert| ((expert + 2 * token) % 3) as f64);
        let shared = SharedExpert { hidden: input, down: shared_down.clone(), gate: Some(rig.input(1, |_, _| -1.0)) };
        let residual = Residual { stream: input, gain: Gain::Constant(0.5) };
        let out = rig.op(WIDTH, |out| {
            let (gate, up, down, shared) = (experts(&gate.0), experts(&up.0), experts(&down.0), Some(shared));
            Op::Moe(Moe { x: input, scores, top_k: 2, gate, up, down, activation, shared, residual, out })
        });
        rig.expect(out, |token, i| {
            let expert = |expert: usize| {
                let hidden = |j: usize| {
                    let row = expert % 3 * WIDTH + j;
                    let [g, u] = [&gate.1[row], &up.1[row]].map(|weights| times(weights, |i| x(token, i)) + bias(row));
                    match activation {
                        Activation::SwiGlu => g * logistic(g) * u,
                        Activation::ClampedSwiGlu => {
                            g.min(7.0) * logistic(1.702 * g.min(7.0)) * (u.clamp(-7.0, 7.0) + 1.0)
                        }
                    }
                };
                let row = expert % 3 * WIDTH + i;
                times(&down.1[row], hidden) + bias(row)
            };
            let shared = logistic(-1.0) * times(&shared_rows[i], |i| x(token, i));
            x(token, i) + 0.5 * (logistic(1.0) * expert(token + 2) + logistic(-1.0) * expert(token + 1) + shared)
        });
    }
}
