//! Times the kernels that a generated token spends its time in, at the sizes of a real model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::KernelSpeed;
use super::layers::{self, AttentionLayer, ExpertLayer, PLAIN};
use super::trial::Script;
use crate::Result;
use crate::executor::{Executor, MAX_WINDOW};
use crate::gpu::{Gpu, GpuExecutor, Settings, random_window};
use crate::graph::Graph;
use crate::quant::Format;

/// Long enough for the GPU's clock to rise. The median is taken.
const TIME: Duration = Duration::from_millis(300);
const LEAST_ROUNDS: usize = 3;
/// A launch that reads less measures only what a dispatch costs.
const LEAST_BYTES: usize = 64 << 10;

pub fn measure(gpu: &Gpu) -> Result<Vec<KernelSpeed>> {
    // The weights exceed any GPU's cache, but a software adapter would take minutes over them.
    let shrink = if gpu.info().software { 16 } else { 1 };
    let mut speeds = Vec::new();
    for format in [Format::Q8_0, Format::Q6_K] {
        speeds.extend(time(gpu, layers::product(format, 2048, 65536 / shrink), 0)?);
    }
    for format in [Format::Q4_K, Format::MXFP4, Format::IQ2_S] {
        let layer =
            ExpertLayer { experts: 128 / shrink, width: 2048, hidden: 768, top_k: 8, ..ExpertLayer::plain(format) };
        speeds.extend(time(gpu, layer.graph(), 0)?);
    }
    speeds.extend(time(gpu, AttentionLayer { heads: 32, key_heads: 4, size: 128, ..PLAIN }.graph(), 4096 / shrink)?);
    speeds.extend(time(gpu, layers::delta_net(128, 16, 32, 4, false), 0)?);
    Ok(speeds)
}

/// Each launch of a window of one token, at `position`.
fn time(gpu: &Gpu, graph: Arc<Graph>, position: usize) -> Result<Vec<KernelSpeed>> {
    let mut executor = GpuExecutor::new(gpu, graph.clone(), &Settings::default(), &mut |_| {})?;
    if position > 0 {
        Script::random(&graph, position, 0).outputs(&mut executor, &[MAX_WINDOW])?;
    }
    let window = |seed| {
        let mut window = random_window(&graph, 1, seed);
        window.tokens[0].position = position;
        window
    };
    executor.run(window(0))?;
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while rounds.len() < LEAST_ROUNDS || start.elapsed() < TIME {
        rounds.push(executor.profile_sites(&window(rounds.len() as u64))?);
    }
    let hot = rounds[0].iter().enumerate().filter(|(_, (timing, _))| timing.bytes >= LEAST_BYTES);
    let speeds = hot.map(|(index, (timing, site))| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[index].0.time));
        KernelSpeed {
            name: site.as_ref().map_or_else(|| timing.name.to_owned(), ToString::to_string),
            bytes: timing.bytes as u64,
            time: *times.select_nth_unstable(rounds.len() / 2).1,
        }
    });
    Ok(speeds.collect())
}
