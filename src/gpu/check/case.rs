//! Builds small graphs of random weights.

use std::sync::Arc;

use crate::gguf::Tensor;
use crate::graph::*;
use crate::quant::Format;

/// A graph under construction, with seeded random weights.
pub struct Case {
    pub builder: Builder,
    rng: fastrand::Rng,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        Self { builder: Builder::default(), rng: fastrand::Rng::with_seed(seed) }
    }

    pub fn feed(&mut self, source: Source, width: usize) -> Value {
        let out = self.builder.value(width);
        self.builder.push(Op::Feed(Feed { source, out }));
        out
    }

    pub fn input(&mut self, width: usize) -> Value {
        self.feed(Source::Caller, width)
    }

    pub fn matrix(&mut self, format: Format, columns: usize, rows: usize) -> Matrix {
        let bytes = format.random(columns * rows, self.rng.u64(..));
        Matrix::whole(Tensor::from_bytes("test", [columns, rows], format, bytes))
    }

    /// Uniform within 0.5 of `mean`.
    pub fn vector(&mut self, length: usize, mean: f32) -> Vector {
        (0..length).map(|_| mean + self.rng.f32() - 0.5).collect()
    }

    pub fn head_norm(&mut self, size: usize) -> HeadNorm {
        HeadNorm { gain: self.vector(size, 1.2), epsilon: 1e-6 }
    }

    pub fn norm(&mut self, x: Value, streams: usize) -> Value {
        let (gain, out) = (self.vector(x.width, 1.0), self.builder.value(x.width));
        self.builder.push(Op::Norm(Norm { x, gain, streams, epsilon: 1e-5, out }));
        out
    }

    pub fn part(&mut self, matrix: Matrix, finish: Finish, width: usize) -> Projection {
        Projection { matrix, bias: None, finish, out: self.builder.value(width) }
    }

    /// Returns the last part's output.
    pub fn project(&mut self, x: Value, parts: Vec<Projection>) -> Value {
        let out = parts.last().expect("a part").out;
        self.builder.push(Op::Project(Project { name: "test", x, parts }));
        out
    }

    pub fn linear(&mut self, x: Value, format: Format, rows: usize) -> Value {
        let matrix = self.matrix(format, x.width, rows);
        let part = self.part(matrix, Finish::Scale(1.0), rows);
        self.project(x, vec![part])
    }

    pub fn finish(self, output: Value) -> Arc<Graph> {
        Arc::new(self.builder.finish(output))
    }
}
