//! Kernels against the CPU executor, on every adapter, with poisoned outputs and guarded buffers.

mod attention;
mod dense;
mod experts;
mod formats;
mod memory;
mod models;
mod prompt;
mod recurrent;
mod route;
mod sample;
mod translation;
mod tuning;

use std::sync::{Arc, LazyLock};

use super::{Gpu, GpuExecutor, Settings, Site, Tile, Tiles, device};
use crate::cpu::CpuExecutor;
use crate::executor::{Executor, Id, Sampling, Token, Want, Window};
use crate::gguf::Tensor;
use crate::graph::*;
use crate::quant::Format;

static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let open =
        |adapter: &wgpu::Adapter| Gpu::on(adapter).unwrap_or_else(|why| panic!("{} {why}", adapter.get_info().name));
    let gpus: Vec<_> = device::adapters().iter().map(open).collect();
    assert!(!gpus.is_empty(), "these tests need a GPU or a software adapter; scripts/test installs one");
    gpus
});

/// A graph under construction, with seeded random weights.
struct Case {
    builder: Builder,
    rng: fastrand::Rng,
}

impl Case {
    fn new(seed: u64) -> Self {
        Self { builder: Builder::default(), rng: fastrand::Rng::with_seed(seed) }
    }

    fn feed(&mut self, source: Source, width: usize) -> Value {
        let out = self.builder.value(width);
        self.builder.push(Op::Feed(Feed { source, out }));
        out
    }

    fn input(&mut self, width: usize) -> Value {
        self.feed(Source::Caller, width)
    }

    fn matrix(&mut self, format: Format, columns: usize, rows: usize) -> Matrix {
        let bytes = format.random(columns * rows, self.rng.u64(..));
        Matrix::whole(Tensor::from_bytes("test", [columns, rows], format, bytes))
    }

    /// Uniform within 0.5 of `mean`.
    fn vector(&mut self, length: usize, mean: f32) -> Vector {
        (0..length).map(|_| mean + self.rng.f32() - 0.5).collect()
    }

    fn head_norm(&mut self, size: usize) -> HeadNorm {
        HeadNorm { gain: self.vector(size, 1.2), epsilon: 1e-6 }
    }

    fn norm(&mut self, x: Value, streams: usize) -> Value {
        let (gain, out) = (self.vector(x.width, 1.0), self.builder.value(x.width));
        self.builder.push(Op::Norm(Norm { x, gain, streams, epsilon: 1e-5, out }));
        out
    }

    fn part(&mut self, matrix: Matrix, finish: Finish, width: usize) -> Projection {
        Projection { matrix, bias: None, finish, out: self.builder.value(width) }
    }

    /// Returns the last part's output.
    fn project(&mut self, x: Value, parts: Vec<Projection>) -> Value {
        let out = parts.last().expect("a part").out;
        self.builder.push(Op::Project(Project { name: "test", x, parts }));
        out
    }

    fn linear(&mut self, x: Value, format: Format, rows: usize) -> Value {
        let matrix = self.matrix(format, x.width, rows);
        let part = self.part(matrix, Finish::Scale(1.0), rows);
        self.project(x, vec![part])
    }

    fn finish(self, output: Value) -> Arc<Graph> {
        Arc::new(self.builder.finish(output))
    }
}

fn guarded(gpu: &Gpu, graph: &Arc<Graph>) -> GpuExecutor {
    GpuExecutor::new(gpu, graph.clone(), &Settings { guarded: true, ..Default::default() }, &mut |_| {}).unwrap()
}

/// Gives every site, for every window size, the candidate that is least by `cost`, given that and the default.
fn retile<K: Ord>(executor: &mut GpuExecutor, cost: impl Fn(&Site, &Tile, &Tile) -> K) {
    executor.kernels().set_tiles(Tiles::default());
    let mut tiles = Tiles::default();
    for capacity in [1, 2, 4, 8] {
        for (site, default) in executor.sites(capacity).unwrap() {
            let candidates = site.candidates(capacity).into_iter();
            tiles.set(&site, capacity, candidates.min_by_key(|tile| cost(&site, tile, &default)).unwrap());
        }
    }
    executor.kernels().set_tiles(tiles);
}

/// Tokens with their inputs, to be run in windows of any size.
#[derive(Clone)]
struct Script {
    tokens: Vec<Token>,
    input: Vec<f32>,
}

impl Script {
    fn random(graph: &Graph, tokens: usize, seed: u64) -> Self {
        let Window { tokens, input, .. } = super::random_window(graph, tokens, seed);
        Self { tokens, input }
    }

    fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let width = self.input.len() / self.tokens.len();
        self.input.chunks_mut(width)
    }

    /// Runs windows of `sizes`, repeated, and returns all outputs.
    fn run(&self, executor: &mut dyn Executor, sizes: &[usize]) -> Vec<f32> {
        let width = self.input.len() / self.tokens.len();
        let (mut values, mut start) = (Vec::new(), 0);
        for size in sizes.iter().cycle() {
            let end = self.tokens.len().min(start + size);
            if start == end {
                break;
            }
            let input = self.input[start * width..end * width].to_vec();
            let window = Window { tokens: self.tokens[start..end].to_vec(), want: Want::Values, input };
            values.extend(executor.run(window).unwrap().values);
            start = end;
        }
        values
    }

    fn on_cpu(&self, graph: &Arc<Graph>) -> Vec<f32> {
        self.run(&mut CpuExecutor::new(graph.clone()), &[8])
    }

    /// Checks every adapter against the CPU, and that every schedule of window sizes gives the same bits.
    fn check(&self, label: &str, graph: &Arc<Graph>, schedules: &[&[usize]], tolerance: f64) {
        let expected = self.on_cpu(graph);
        for gpu in GPUS.iter() {
            self.check_executor(label, &mut guarded(gpu, graph), &expected, schedules, tolerance);
        }
    }

    fn check_executor(
        &self,
        label: &str,
        executor: &mut GpuExecutor,
        expected: &[f32],
        schedules: &[&[usize]],
        tolerance: f64,
    ) -> Vec<f32> {
        let first = self.run(executor, schedules[0]);
        assert_close(label, &first, expected, expected.len() / self.tokens.len(), tolerance);
        for sizes in &schedules[1..] {
            assert_same_bits(&format!("{label}, windows of {sizes:?}"), &self.run(executor, sizes), &first);
        }
        first
    }
}

fn token(sequence: usize, position: usize) -> Token {
    Token { id: Id::Known(0), sequence, position, sampling: Sampling::GREEDY }
}

/// The error as a share of the expected length, and never small if that is 0.
fn relative_error(got: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = got.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let length: f64 = expected.iter().map(|&b| f64::from(b).powi(2)).sum();
    (error / length).sqrt()
}

/// Each row's error must be within `tolerance` of its length.
fn assert_close(label: &str, got: &[f32], expected: &[f32], width: usize, tolerance: f64) {
    assert_eq!(got.len(), expected.len(), "{label}");
    for (row, (got, expected)) in got.chunks(width).zip(expected.chunks(width)).enumerate() {
        let off = relative_error(got, expected);
        assert!(off <= tolerance, "{label}: row {row} is off by {off:e}");
    }
}

fn assert_same_bits(label: &str, got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len(), "{label}");
    if let Some(at) = got.iter().zip(expected).position(|(a, b)| a.to_bits() != b.to_bits()) {
        panic!("{label}: value {at} is {:e}, not {:e}", got[at], expected[at]);
    }
}
