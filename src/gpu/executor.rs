//! Feeds windows to the GPU, encoding each while the one before runs.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::inputs::{Inputs, NOT_FINITE, Results};
use super::launch::prompt::MAX_CHUNK;
use super::memory::{Buffers, Memory, Readback};
use super::pace::Pace;
use super::plan::{Extent, Plan, Streams};
use super::profile::Profiler;
use super::program::{Kernels, Run, capacity};
use super::streaming::Streamer;
use super::submitter::{Submitted, Submitter, VALUES_AT, cuts_around_pause, cuts_from_idle};
use super::tiles::{Site, Tile};
use super::{Gpu, launch, tune};
use crate::executor::{Executor, Id, MAX_SEQUENCES, MAX_WINDOW, Output, TAPPED_TOKENS, Timing, Want, Window};
use crate::experts::{self, ExpertCounts, ExpertMap, Footprint, Streaming};
use crate::graph::Graph;
use crate::{Error, Progress, Result, Stage};

/// Up to this many tokens, windows can be quicker than a chunk.
const FEW_TOKENS: usize = 2 * MAX_WINDOW;
/// Every chunk reads the absent experts anew, so an op of a streamed one may take this many times as long.
const STREAMED_PATIENCE: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The folder that holds tuned tiles.
    pub cache: Option<PathBuf>,
    /// A folder of shader templates to use instead of the built-in ones.
    pub shaders: Option<PathBuf>,
    /// For tests: kernels keep their bounds checks, outputs start as NaN, and writes past a buffer's end fail.
    pub guarded: bool,
    /// A cap on all of the executor's memory. What would pass it is refused, unless an arena can give way.
    pub memory: Option<u64>,
    /// Without it, all experts are resident.
    pub streaming: Option<Streaming>,
}

pub struct GpuExecutor {
    pub(super) gpu: Gpu,
    pub(super) graph: Arc<Graph>,
    inputs: Inputs,
    pub(super) buffers: Buffers,
    pub(super) kernels: Kernels,
    /// Away while it runs a window.
    pub(super) streamer: Option<Streamer>,
    pub(super) cap: Option<u64>,
    pub(super) windows_since_chunk: usize,
    pace: Pace,
    guarded: bool,
    serial: u32,
    /// The size of the latest window that was no chunk.
    routed_tokens: usize,
    running: VecDeque<Running>,
    /// Outputs that were read before their turn, because a later window needed their samples.
    ready: VecDeque<Output>,
    /// Of the last window that was read.
    samples: Vec<Option<u32>>,
    /// Each sequence's ids, if a feed needs them.
    pub(super) histories: [Vec<u32>; MAX_SEQUENCES],
    spare_readbacks: Vec<Readback>,
}

struct Running {
    submitted: Submitted,
    /// Whether its time says more of the disk than of the device.
    has_stalled: bool,
    readback: Readback,
    serial: u32,
    run: Run,
}

impl GpuExecutor {
    /// Uploads the weights. Kernels are compiled when a window first needs them.
    pub fn new(gpu: &Gpu, graph: Arc<Graph>, settings: &Settings, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        graph.check().map_err(Error::Input)?;
        let tiles = settings.cache.as_ref().map(|cache| tune::load(gpu, cache)).unwrap_or_default();
        let (mut gpu, layers) = (gpu.clone(), experts::layers(&graph));
        let streaming = settings.streaming.as_ref().filter(|_| !layers.is_empty());
        gpu.target.streams = streaming.map(|it| Streams { bonus: it.bonus, prefetch: it.prefetch });
        let (plan, others) = (launch::plan(&graph, gpu.target, &tiles, 1)?, Footprint::of(&graph).others);
        let cap = settings.memory.unwrap_or(u64::MAX);
        let streamer =
            streaming.map(|it| Streamer::new(&gpu, layers, it, cap, others, settings.guarded)).transpose()?;

        let (arena, mut weights) = (streamer.as_ref().map_or(0, Streamer::first_bytes), 0);
        let kernels = Kernels::new(settings.shaders.clone(), tiles);
        let mut executor = Self::for_plan(&gpu, graph, &plan, kernels, settings.guarded, &mut |uploaded| {
            weights = uploaded.total;
            progress(Progress { total: weights + arena, ..uploaded });
        })?;
        executor.cap = settings.memory;
        if let Some(mut streamer) = streamer {
            let (spare, total) = (cap.saturating_sub(executor.memory().total()), weights + arena);
            let mut tell = |done| progress(Progress { stage: Stage::Load, done, total });
            executor.buffers.experts.arena = Some(streamer.open(spare, &mut |read| tell(weights + read))?);
            executor.streamer = Some(streamer);
            tell(total);
        }
        Ok(executor)
    }

    pub(super) fn for_plan(
        gpu: &Gpu,
        graph: Arc<Graph>,
        plan: &Plan,
        kernels: Kernels,
        guarded: bool,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let inputs = Inputs::new(&graph, MAX_WINDOW);
        Ok(Self {
            buffers: Buffers::new(gpu, plan, &inputs, experts::layers(&graph), guarded, progress)?,
            gpu: gpu.clone(),
            graph,
            inputs,
            kernels,
            streamer: None,
            cap: None,
            windows_since_chunk: 0,
            pace: Pace::new(gpu.target),
            guarded,
            serial: 0,
            routed_tokens: 0,
            running: VecDeque::new(),
            ready: VecDeque::new(),
            samples: Vec::new(),
            histories: Default::default(),
            spare_readbacks: Vec::new(),
        })
    }

    pub fn memory(&self) -> Memory {
        let experts = self.streamer.as_ref().map_or(0, Streamer::bytes);
        let scratch = self.kernels.scratch_bytes() + self.buffers.inputs.size() + self.tray_bytes(false);
        Memory { weights: self.buffers.fixed.bytes(), experts, state: self.buffers.states.bytes(), scratch }
    }

    /// To change tiles, or to swap in other kernels over the same weights.
    pub fn kernels(&mut self) -> &mut Kernels {
        &mut self.kernels
    }

    /// The graph's matrix products, each with its tile for windows of `tokens`.
    pub fn sites(&self, tokens: usize) -> Result<Vec<(Site, Tile)>> {
        let (tiles, capacity) = (self.kernels.tiles(), capacity(tokens));
        let plan = launch::plan(&self.graph, self.gpu.target, tiles, capacity)?;
        let sites: BTreeSet<_> = plan.launches.into_iter().filter_map(|launch| launch.site).collect();
        Ok(sites.into_iter().map(|site| (site.clone(), tiles.get(self.gpu.target.class, &site, capacity))).collect())
    }

    /// Every intermediate buffer, as the last window of this size left it.
    pub fn read_scratch(&self, tokens: usize) -> Result<Vec<Vec<u8>>> {
        self.kernels.program(tokens).map_or(Ok(Vec::new()), |program| program.read_scratch(&self.gpu))
    }

    /// As [`Executor::profile`], with the product that each launch computes.
    pub fn profile_sites(&mut self, window: &Window) -> Result<Vec<(Timing, Option<Site>)>> {
        let mut profiler = Profiler::new(&self.gpu)?;
        self.start(window, Some(&mut profiler))?;
        self.wait()?;
        profiler.finish(&self.gpu)
    }

    fn start(&mut self, window: &Window, profiler: Option<&mut Profiler>) -> Result<()> {
        let gpu = &self.gpu.clone();
        let tokens = &window.tokens;
        if tokens.len() > MAX_CHUNK
            || (tokens.len() > MAX_WINDOW && tokens.iter().any(|token| token.sequence != tokens[0].sequence))
        {
            return Err(Error::Input(format!("a chunk holds at most {MAX_CHUNK} tokens, all of one sequence")));
        }
        let depth = window.tokens.iter().map(|token| token.position + 1).max().unwrap_or(0);
        let run = Run { extent: Extent { tokens: window.tokens.len(), depth }, want: window.want };
        let lasts = tokens.chunk_by(|a, b| a.sequence == b.sequence).filter_map(<[_]>::last);
        self.make_room(self.buffers.states.growth(lasts.map(|last| (last.sequence, last.position + 1)), 0), Some(run))?;
        window.tokens.iter().try_for_each(|token| self.buffers.states.reserve(gpu, token))?;
        let size = self.output_bytes(run).iter().sum();
        let readback = match self.spare_readbacks.pop() {
            Some(spare) if spare.buffer.size() as usize >= size => spare,
            _ => Readback::new(gpu, size)?,
        };

        let program = self.kernels.prepare(gpu, &self.graph, &self.buffers, run, self.guarded)?;
        if self.guarded {
            program.poison(gpu);
        }
        self.serial = self.serial.wrapping_add(1);
        let (pause, end) = (program.plan.pause, program.plan.launches.len());
        let was_idle = self.running.is_empty();
        let cuts = if run.is_chunk() {
            self.pace.cuts(&self.graph, &program.plan, run.extent).into_iter().chain(pause).collect()
        } else if was_idle {
            cuts_from_idle(&program.plan)
        } else {
            cuts_around_pause(&program.plan)
        };
        let (inputs, buffer) = self.inputs_for(run.extent.tokens);
        inputs.write_early(&gpu.queue, buffer, window, self.serial)?;

        let mut streamer = self.streamer.take();
        let stalled = |streamer: &Option<Streamer>| streamer.as_ref().map_or(Duration::ZERO, |it| it.counts().stalled);
        let stalled_before = stalled(&streamer);
        let mut submitter =
            Submitter { executor: self, window, run, profiler, cuts, was_idle, readback, pause, submitted: None };
        let queued = match &mut streamer {
            Some(streamer) => streamer.run(&mut submitter),
            None => submitter.queue(0..end),
        };
        let (Submitter { readback, submitted, .. }, stalled) = (submitter, stalled(&streamer) - stalled_before);
        self.streamer = streamer;
        queued?;
        let submitted = submitted.expect("every plan ends with a stamp");
        let has_stalled = 4 * stalled > submitted.since.elapsed();
        self.routed_tokens = if run.is_chunk() { self.routed_tokens } else { run.extent.tokens };
        self.running.push_back(Running { submitted, has_stalled, readback, serial: self.serial, run });
        Ok(())
    }

    /// Of the results, the graph's output and its tap, which lie in a readback buffer in this order.
    pub(super) fn output_bytes(&self, run: Run) -> [usize; 3] {
        let values = if run.want == Want::Values { run.extent.tokens * self.graph.output.width } else { 0 };
        let taps = self.graph.tap.map_or(0, |tap| run.extent.tokens.min(TAPPED_TOKENS) * tap.width);
        [VALUES_AT, 4 * values, 4 * taps]
    }

    /// Of the prepared program for windows of `tokens`.
    fn inputs_for(&self, tokens: usize) -> (&Inputs, &wgpu::Buffer) {
        let chunk = self.kernels.program(tokens).and_then(|program| program.chunk.as_ref());
        chunk.map_or((&self.inputs, &self.buffers.inputs), |chunk| (&chunk.inputs, &chunk.buffer))
    }

    pub(super) fn write_late_feeds(&mut self, window: &Window) -> Result<()> {
        for token in &window.tokens {
            let id = match token.id {
                Id::Known(id) => id,
                Id::Sampled(index) => {
                    while let Some(running) = self.running.pop_front() {
                        let output = self.read(running)?;
                        self.ready.push_back(output);
                    }
                    self.samples.get(index).copied().flatten().unwrap_or(0)
                }
            };
            let history = &mut self.histories[token.sequence];
            history.resize(token.position, 0);
            history.push(id);
        }
        let histories: Vec<_> =
            window.tokens.iter().map(|token| &self.histories[token.sequence][..=token.position]).collect();
        let (inputs, buffer) = self.inputs_for(histories.len());
        inputs.write_late(&self.gpu.queue, buffer, &histories)
    }

    fn read(&mut self, running: Running) -> Result<Output> {
        let Running { mut readback, serial, run, submitted, has_stalled } = running;
        let tokens_if = |want| if run.want == want { run.extent.tokens } else { 0 };
        let [_, value_bytes, tap_bytes] = self.output_bytes(run);
        // The bulk of a window is retired while its end runs.
        submitted.previous.map_or(Ok(()), |previous| self.gpu.wait(previous))?;
        let (results, values, taps): (Results, _, _) = readback.read(&self.gpu, submitted.latest, |bytes| {
            let values = bytemuck::pod_collect_to_vec(&bytes[VALUES_AT..][..value_bytes]);
            let taps = bytemuck::pod_collect_to_vec(&bytes[VALUES_AT + value_bytes..][..tap_bytes]);
            (bytemuck::pod_read_unaligned(&bytes[..size_of::<Results>()]), values, taps)
        })?;
        self.spare_readbacks.push(readback);
        if results.serial != serial {
            return Err(Error::Device("it dropped a window without reporting why".into()));
        }
        if let Some(program) = self.kernels.program(run.extent.tokens).filter(|_| self.guarded) {
            program.check_guards(&self.gpu)?;
            self.buffers.states.check_guards(&self.gpu)?;
        }
        let mut sampled = tokens_if(Want::Samples);
        self.samples.clear();
        if run.is_chunk() {
            if !has_stalled {
                self.pace.record(&self.graph, run.extent, submitted.since.elapsed());
            }
            self.samples.resize(sampled.saturating_sub(1), None);
            sampled = sampled.min(1);
        }
        self.samples.extend(results.samples[..sampled].iter().map(|&id| (id != NOT_FINITE).then_some(id)));
        Ok(Output { samples: self.samples.clone(), values, taps })
    }
}

impl Executor for GpuExecutor {
    fn submit(&mut self, window: Window) -> Result<()> {
        self.start(&window, None)
    }

    fn window_size(&mut self, position: usize, waiting: usize, want: Want) -> usize {
        // Those who want every token's output choose the path by what they ask for.
        let least = if want == Want::Values { MAX_WINDOW } else { FEW_TOKENS };
        if waiting <= least {
            return waiting.min(MAX_WINDOW);
        }
        let mut tokens = waiting.min(MAX_CHUNK);
        while tokens > MAX_WINDOW {
            let run = Run { extent: Extent { tokens, depth: position + tokens }, want };
            let paced = Extent {
                tokens: if self.streamer.is_some() { tokens / STREAMED_PATIENCE } else { tokens },
                ..run.extent
            };
            if self.pace.allows(&self.graph, paced) && self.can_afford(run) {
                break;
            }
            tokens = tokens.next_power_of_two() / 2;
        }
        // The rest stays a chunk too, so that every token gets the same bits however the prompt is cut.
        if tokens > 2 * least && (1..=least).contains(&(waiting - tokens)) { tokens - least } else { tokens }
    }

    fn wait(&mut self) -> Result<Output> {
        if let Some(output) = self.ready.pop_front() {
            return Ok(output);
        }
        let running = self.running.pop_front().ok_or_else(|| Error::Input("no window was submitted".into()))?;
        self.read(running)
    }

    fn release(&mut self, sequence: usize) {
        self.buffers.states.release(sequence);
    }

    fn profile(&mut self, window: Window) -> Result<Vec<Timing>> {
        Ok(self.profile_sites(&window)?.into_iter().map(|(timing, _)| timing).collect())
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.streamer.as_ref().map(Streamer::counts)
    }

    fn expert_map(&mut self) -> Result<ExpertMap> {
        let has = |layer, expert| self.streamer.as_ref().is_none_or(|streamer| streamer.has(layer, expert));
        let layers = self.buffers.experts.layers.iter().enumerate();
        let resident = layers.map(|(layer, its)| (0..its.experts).map(|expert| has(layer, expert)).collect()).collect();
        Ok(ExpertMap { resident, routed: self.buffers.experts.fetch_chosen(&self.gpu, self.routed_tokens)? })
    }

    fn limit_experts(&mut self, bytes: u64) -> Result<()> {
        self.limit_arena(bytes)
    }

    fn time(&mut self, window: Window) -> Result<Duration> {
        self.start(&window, None)?;
        let running = self.running.back().expect("it was just started");
        self.gpu.wait(running.submitted.latest.clone())?;
        let time = running.submitted.since.elapsed();
        self.wait()?;
        Ok(time)
    }
}
