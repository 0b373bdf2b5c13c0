//! Kernels against the CPU executor, on every adapter, with poisoned outputs and guarded buffers.

mod attention;
mod checks;
mod dense;
mod experts;
mod faults;
mod formats;
mod memory;
mod models;
mod prompt;
mod restricted;
mod route;
mod sample;
mod streaming;
mod translation;
mod tuning;

use std::sync::{Arc, LazyLock};

use super::check::case::Case;
use super::check::trial::{Script, Trial};
use super::check::{self, layers, suite};
use super::{Gpu, GpuExecutor, Settings, Site, Tile, Tiles, device};
use crate::cpu::CpuExecutor;
use crate::executor::{Executor, Id, Sampling, Token, Want, Window};
use crate::gguf::Tensor;
use crate::graph::*;
use crate::quant::Format;

static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let open = |adapter: &wgpu::Adapter| {
        Gpu::on(adapter, &restricted::descriptor(adapter))
            .unwrap_or_else(|why| panic!("{} {why}", adapter.get_info().name))
    };
    // Such as DirectX without its newer compiler. Users never get those.
    let usable = |adapter: &&wgpu::Adapter| adapter.features().contains(wgpu::Features::SUBGROUP);
    let gpus: Vec<_> = device::adapters().iter().filter(usable).map(open).map(restricted::tiles).collect();
    assert!(!gpus.is_empty(), "these tests need a GPU or a software adapter; scripts/test installs one");
    gpus
});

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

/// Every adapter must pass every trial.
fn assert_pass(trials: impl IntoIterator<Item = Trial>) {
    for trial in trials {
        for gpu in GPUS.iter() {
            let outcome = trial.run(gpu, &Settings { guarded: true, ..Default::default() });
            outcome.unwrap_or_else(|error| panic!("{}: {error}", trial.name));
        }
    }
}

impl Script {
    fn run(&self, executor: &mut dyn Executor, sizes: &[usize]) -> Vec<f32> {
        self.outputs(executor, sizes).unwrap()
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
        let outcome = self.compare(executor, expected, schedules, tolerance.into());
        outcome.unwrap_or_else(|error| panic!("{label}: {error}"))
    }
}

fn token(sequence: usize, position: usize) -> Token {
    Token { id: Id::Known(0), sequence, position, sampling: Sampling::GREEDY }
}

/// One token, whose successor is drawn at temperature 1.
fn sampled_window(id: Id, position: usize) -> Window {
    let sampling = Sampling { temperature: 1.0, seed: 3, ..Sampling::GREEDY };
    Window { tokens: vec![Token { id, sequence: 0, position, sampling }], want: Want::Samples, input: Vec::new() }
}

/// Each row's error must be within `tolerance` of its length.
fn assert_close(label: &str, got: &[f32], expected: &[f32], width: usize, tolerance: f64) {
    check::trial::close(got, expected, width, tolerance.into()).unwrap_or_else(|error| panic!("{label}: {error}"));
}

fn assert_same_bits(label: &str, got: &[f32], expected: &[f32]) {
    check::trial::same_bits(got, expected).unwrap_or_else(|error| panic!("{label}: {error}"));
}
