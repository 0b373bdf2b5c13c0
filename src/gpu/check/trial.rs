//! Runs a graph on the GPU and on the CPU, and compares what comes out.

use std::sync::Arc;

use crate::cpu::CpuExecutor;
use crate::executor::{Executor, MAX_WINDOW, Token, Want, Window};
use crate::gpu::{Gpu, GpuExecutor, Settings, random_window};
use crate::graph::Graph;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Mismatch(String),
    #[error(transparent)]
    Error(#[from] crate::Error),
}

impl Failure {
    /// Not if memory or disk space ran short.
    pub fn would_recur(&self) -> bool {
        !matches!(self, Self::Error(crate::Error::OutOfMemory(_) | crate::Error::Io { .. }))
    }
}

pub type Verdict<T = ()> = Result<T, Failure>;

/// A graph, and how to run it.
pub struct Trial {
    pub name: String,
    pub graph: Arc<Graph>,
    pub tokens: usize,
    /// Sizes of windows. The first schedule must be close to the CPU, and the others must give its very bits.
    pub schedules: &'static [&'static [usize]],
    pub tolerance: Tolerance,
}

#[derive(Clone, Copy)]
pub struct Tolerance {
    /// The most error in a row, as a share of its length.
    pub error: f64,
    /// The rows that may exceed it.
    pub strays: usize,
}

impl From<f64> for Tolerance {
    fn from(error: f64) -> Self {
        Self { error, strays: 0 }
    }
}

impl Trial {
    pub fn run(&self, gpu: &Gpu, settings: &Settings) -> Verdict {
        let script = Script::random(&self.graph, self.tokens, 1);
        let expected = script.outputs(&mut CpuExecutor::new(self.graph.clone()), &[MAX_WINDOW])?;
        let mut executor = GpuExecutor::new(gpu, self.graph.clone(), settings, &mut |_| {})?;
        script.compare(&mut executor, &expected, self.schedules, self.tolerance).map(drop)
    }
}

/// Tokens with their inputs, to be run in windows of any size.
#[derive(Clone)]
pub struct Script {
    pub tokens: Vec<Token>,
    pub input: Vec<f32>,
}

impl Script {
    pub fn random(graph: &Graph, tokens: usize, seed: u64) -> Self {
        let Window { tokens, input, .. } = random_window(graph, tokens, seed);
        Self { tokens, input }
    }

    pub fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let width = self.input.len() / self.tokens.len();
        self.input.chunks_mut(width)
    }

    /// Runs windows of `sizes`, repeated.
    pub fn outputs(&self, executor: &mut dyn Executor, sizes: &[usize]) -> crate::Result<Vec<f32>> {
        let width = self.input.len() / self.tokens.len();
        let (mut values, mut start) = (Vec::new(), 0);
        for size in sizes.iter().cycle() {
            let end = self.tokens.len().min(start + size);
            if start == end {
                break;
            }
            let input = self.input[start * width..end * width].to_vec();
            let window = Window { tokens: self.tokens[start..end].to_vec(), want: Want::Values, input };
            values.extend(executor.run(window)?.values);
            start = end;
        }
        Ok(values)
    }

    /// Returns the outputs, if they are as [`Trial::schedules`] says.
    pub fn compare(
        &self,
        executor: &mut GpuExecutor,
        expected: &[f32],
        schedules: &[&[usize]],
        tolerance: Tolerance,
    ) -> Verdict<Vec<f32>> {
        let first = self.outputs(executor, schedules[0])?;
        close(&first, expected, expected.len() / self.tokens.len(), tolerance)?;
        for sizes in &schedules[1..] {
            let differ = |how| Failure::Mismatch(format!("windows of {sizes:?} differ from {:?}: {how}", schedules[0]));
            same_bits(&self.outputs(executor, sizes)?, &first).map_err(differ)?;
        }
        Ok(first)
    }
}

/// The error as a share of the expected length, and never small if that is 0.
pub fn relative_error(got: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = got.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let length: f64 = expected.iter().map(|&b| f64::from(b).powi(2)).sum();
    (error / length).sqrt()
}

pub fn close(got: &[f32], expected: &[f32], width: usize, tolerance: Tolerance) -> Verdict {
    same_length(got, expected)?;
    let errors = got.chunks(width).zip(expected.chunks(width)).map(|(got, expected)| relative_error(got, expected));
    let mut wrong = errors.enumerate().filter(|&(_, off)| off.is_nan() || off > tolerance.error);
    wrong.nth(tolerance.strays).map_or(Ok(()), |(row, off)| {
        Err(Failure::Mismatch(format!("row {row} is off by {off:.1e}, and may be by {:.0e}", tolerance.error)))
    })
}

pub fn same_bits(got: &[f32], expected: &[f32]) -> Verdict {
    same_length(got, expected)?;
    let differing = got.iter().zip(expected).position(|(a, b)| a.to_bits() != b.to_bits());
    differing
        .map_or(Ok(()), |at| Err(Failure::Mismatch(format!("value {at} is {:e}, not {:e}", got[at], expected[at]))))
}

fn same_length(got: &[f32], expected: &[f32]) -> Verdict {
    if got.len() != expected.len() {
        return Err(Failure::Mismatch(format!("there are {} values, not {}", got.len(), expected.len())));
    }
    Ok(())
}
