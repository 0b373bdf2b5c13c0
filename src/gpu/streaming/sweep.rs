//! A chunk needs most of a layer's experts, so the absent ones pass through a few *trays* and leave the arena alone.
//!
//! Each product runs in *waves*: one over the resident experts, and one over each tray, while the next are read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use super::{Streamer, arena};
use crate::Result;
use crate::experts::{ABSENT, Layer, Read, Transfer, Urgency};
use crate::gpu::Gpu;
use crate::gpu::memory::{ALIGNMENT, PADDING, Store};
use crate::gpu::plan::{ExpertResource, Resource};
use crate::gpu::submitter::Submitter;

const TRAYS: usize = 4;
const MOST_TRAY_BYTES: usize = 127 << 20;
/// A tray's room for aligning and padding its parts.
const SLACK: usize = 3 * (ALIGNMENT + PADDING);
/// Experts are read before they are chosen only if the layer before needed one in this many of its absent ones.
const GUESS_ODDS: usize = 4;
/// Words in `Pair` of `wgsl/prompt/pair.wgsl`, whose first is the expert.
const PAIR_WORDS: usize = 2;

pub struct Trays {
    size: usize,
    /// Made when a chunk first needs them, each with whether it is free.
    stores: Vec<(Arc<Store>, Arc<AtomicBool>)>,
}

impl Trays {
    pub fn new(gpu: &Gpu, layers: &[Layer], arena: u64) -> Self {
        let size = |layer: &Layer| {
            let most = MOST_TRAY_BYTES.min(gpu.target.binding_limit - SLACK - PADDING).min(arena as usize / 8);
            (layer.experts * layer.expert_bytes() / TRAYS).min(most).max(layer.expert_bytes()) + SLACK
        };
        Self { size: layers.iter().map(size).max().unwrap_or(0), stores: Vec::new() }
    }

    fn free(&self) -> Option<usize> {
        self.stores.iter().position(|(_, is_free)| is_free.load(Acquire))
    }
}

/// One of a layer's products.
#[derive(Clone)]
struct Stage {
    layer: usize,
    /// The launch that selects its spans, which the product follows.
    select: usize,
    /// Each part that it reads, with its bytes for an expert and where it starts in a tray.
    parts: Vec<(usize, usize, usize)>,
    /// Of a tray.
    slots: usize,
}

/// A tray's contents.
struct Load {
    stage: Stage,
    urgency: Urgency,
    /// By slot.
    experts: Vec<usize>,
}

struct Loading {
    load: Load,
    tray: usize,
    /// By slot.
    reads: Vec<Arc<Read>>,
}

struct Sweeper<'a, 'b> {
    streamer: &'a mut Streamer,
    submitter: &'a mut Submitter<'b>,
    /// The first launch that is not queued.
    at: usize,
    /// In the order of their waves, which come after those of `loading`.
    waiting: VecDeque<Load>,
    loading: VecDeque<Loading>,
    /// The layer's experts that move into the arena from their trays, each as (layer, expert, slot).
    promoted: Vec<(usize, usize, usize)>,
}

impl Streamer {
    /// What the trays take, or will once a chunk needs them.
    pub fn tray_bytes(&self, for_chunk: bool) -> u64 {
        (if for_chunk { TRAYS } else { self.trays.stores.len() } * (self.trays.size + PADDING)) as u64
    }

    pub fn drop_trays(&mut self) {
        self.trays.stores.clear();
    }

    pub(super) fn run_chunk(&mut self, submitter: &mut Submitter) -> Result<()> {
        self.drain()?;
        while self.trays.stores.len() < TRAYS {
            let store = Store::new(&self.gpu, "tray", self.trays.size, self.guarded)?;
            self.trays.stores.push((store, Arc::new(true.into())));
        }
        let (waiting, loading, promoted) = Default::default();
        Sweeper { streamer: self, submitter, at: 0, waiting, loading, promoted }.run()
    }
}

impl Sweeper<'_, '_> {
    fn run(&mut self) -> Result<()> {
        let Layer { experts, top_k, .. } = self.streamer.layers[0];
        self.guess(0, if self.submitter.run.extent.tokens * top_k >= GUESS_ODDS * experts { 1.0 } else { 0.0 });
        for layer in 0..self.streamer.layers.len() {
            let counts = self.route(layer)?;
            let resident = self.streamer.cache.row(layer).to_vec();
            self.plan_loads(layer, &counts);
            for stage in self.stages(layer) {
                self.submitter.queue(self.at..stage.select)?;
                self.at = stage.select + 2;
                self.write_wave(&resident);
                self.submitter.queue(stage.select..self.at)?;
                while self.next_load().is_some_and(|load| load.stage.select == stage.select) {
                    self.run_tray(&counts)?;
                }
            }
            self.promoted.drain(..).for_each(|(layer, expert, slot)| self.streamer.cache.fill(layer, expert, slot));
        }
        self.submitter.queue(self.at..self.submitter.program().plan.launches.len())
    }

    fn next_load(&self) -> Option<&Load> {
        self.loading.front().map(|loading| &loading.load).or(self.waiting.front())
    }

    fn stages(&self, layer: usize) -> Vec<Stage> {
        let (plan, part_bytes) = (&self.submitter.program().plan, self.streamer.layers[layer].part_bytes());
        let stage = |(select, parts): &(usize, Vec<usize>)| {
            let slots = (self.streamer.trays.size - SLACK) / parts.iter().map(|&part| part_bytes[part]).sum::<usize>();
            let parts = parts.iter().scan(0, |end, &part| {
                let start = *end;
                *end += (slots * part_bytes[part] + PADDING).next_multiple_of(ALIGNMENT);
                Some((part, part_bytes[part], start))
            });
            Stage { layer, select: *select, parts: parts.collect(), slots }
        };
        let products = plan.sweeps[layer].products.iter();
        products.filter(|(select, _)| plan.launches[*select].work_in(self.submitter.run).is_some()).map(stage).collect()
    }

    /// Runs up to a layer's choice, and returns the tokens that chose each expert.
    fn route(&mut self, layer: usize) -> Result<Vec<u32>> {
        let (Layer { experts, top_k, .. }, gpu) = (self.streamer.layers[layer].clone(), self.streamer.gpu.clone());
        let size = 4 * PAIR_WORDS * self.submitter.run.extent.tokens * top_k;
        self.fill_trays();
        let routed = self.submitter.program().plan.sweeps[layer].routed;
        self.submitter.queue(std::mem::replace(&mut self.at, routed)..routed)?;
        let (mut report, mut encoder, program) = (self.streamer.report(size)?, gpu.encoder(), self.submitter.program());
        let pairs = program.scratch(program.plan.sweeps[layer].pairs);
        encoder.copy_buffer_to_buffer(pairs, 0, &report.buffer, 0, size as u64);
        report.map_after(&encoder);
        let submission = gpu.submit(encoder.finish())?;
        self.fill_trays_until(|sweeper| sweeper.waiting.is_empty() || report.is_ready(&gpu))?;
        self.streamer.reader.spin_until(|| report.is_ready(&gpu));

        let mut counts = vec![0; experts];
        report.read(&gpu, submission, |bytes| {
            let chosen = bytemuck::cast_slice::<_, u32>(&bytes[..size]).iter().step_by(PAIR_WORDS);
            chosen.for_each(|&expert| counts[(expert as usize).min(experts - 1)] += 1);
        })?;
        self.streamer.spare_reports.push(report);
        Ok(counts)
    }

    /// Replaces the guesses for a layer by what it needs, and guesses for the next.
    fn plan_loads(&mut self, layer: usize, counts: &[u32]) {
        let absent = self.absent(layer);
        let missing: Vec<_> = absent.iter().copied().filter(|&expert| counts[expert] > 0).collect();
        let mut unread = missing.clone();
        self.waiting.clear();
        for Loading { load, reads, .. } in &self.loading {
            unread.retain(|expert| !load.experts.contains(expert));
            for (&expert, read) in load.experts.iter().zip(reads) {
                if counts[expert] > 0 { self.streamer.reader.hurry(read) } else { _ = read.cancel() }
            }
        }
        for (index, stage) in self.stages(layer).iter().enumerate() {
            self.add_loads(stage, if index == 0 { &unread } else { &missing }, Urgency::Needed);
        }
        self.fill_trays();

        let streamer = &mut *self.streamer;
        streamer.counts.hits += (counts.iter().filter(|&&count| count > 0).count() - missing.len()) as u64;
        streamer.counts.misses += missing.len() as u64;
        streamer.cache.usage.note(layer, counts, self.submitter.run.extent.tokens);
        let promoted = streamer.cache.promote(layer, &missing).into_iter();
        self.promoted = promoted.map(|(expert, slot)| (layer, expert, slot)).collect();
        if layer + 1 < streamer.layers.len() {
            self.guess(layer + 1, missing.len() as f32 / absent.len().max(1) as f32);
        }
    }

    /// Plans to read, for a layer's first product, the likeliest `share` of its absent experts.
    fn guess(&mut self, layer: usize, share: f32) {
        if let Some(stage) = self.stages(layer).first()
            && self.streamer.settings.prefetch
            && share * GUESS_ODDS as f32 >= 1.0
        {
            let mut absent = self.absent(layer);
            self.streamer.cache.sort_likeliest_first(layer, &mut absent);
            absent.truncate((absent.len() as f32 * share).ceil() as usize);
            self.add_loads(stage, &absent, Urgency::Guessed);
        }
    }

    fn absent(&self, layer: usize) -> Vec<usize> {
        (0..self.streamer.layers[layer].experts).filter(|&expert| !self.streamer.has(layer, expert)).collect()
    }

    fn add_loads(&mut self, stage: &Stage, experts: &[usize], urgency: Urgency) {
        let load = |experts: &[usize]| Load { stage: stage.clone(), urgency, experts: experts.to_vec() };
        self.waiting.extend(experts.chunks(stage.slots).map(load));
    }

    /// Starts waiting loads on the trays that are free.
    fn fill_trays(&mut self) {
        let Streamer { trays, reader, .. } = &*self.streamer;
        while let Some(tray) = trays.free()
            && let Some(load) = self.waiting.pop_front()
        {
            let (store, is_free) = &trays.stores[tray];
            is_free.store(false, Release);
            let start = |(slot, &expert): (usize, &usize)| {
                let transfer =
                    |&(part, bytes, start)| Transfer { part, sink: store.clone(), offset: start + slot * bytes };
                // SAFETY: a tray is freed only once its reads are over and its wave has run.
                unsafe {
                    reader.start(
                        load.stage.layer,
                        expert,
                        load.stage.parts.iter().map(transfer).collect(),
                        load.urgency,
                    )
                }
            };
            let reads = load.experts.iter().enumerate().map(start).collect();
            self.loading.push_back(Loading { load, tray, reads });
        }
    }

    fn fill_trays_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) -> Result<()> {
        loop {
            self.fill_trays();
            let (mut done, mut polled) = (false, Ok(()));
            self.streamer.reader.wait_until(|| {
                polled = self.streamer.gpu.poll();
                done = polled.is_err() || is_done(self);
                done || (!self.waiting.is_empty() && self.streamer.trays.free().is_some())
            });
            if done {
                return polled;
            }
        }
    }

    /// Waits for the next load, and queues its wave.
    fn run_tray(&mut self, counts: &[u32]) -> Result<()> {
        let start = Instant::now();
        self.fill_trays_until(|sweeper| sweeper.loading.front().is_some_and(Loading::is_over))?;
        self.streamer.counts.stalled += start.elapsed();
        self.loading[0].reads.iter().try_for_each(|read| read.outcome())?;
        let Loading { load: Load { stage, experts, .. }, tray, .. } = &self.loading[0];
        let (store, is_free) = self.streamer.trays.stores[*tray].clone();
        let mut slots = vec![ABSENT; counts.len()];
        (0..).zip(experts).filter(|&(_, &expert)| counts[expert] > 0).for_each(|(slot, &expert)| slots[expert] = slot);
        self.write_wave(&slots);

        let (product, executor) = (stage.select + 1, &mut *self.submitter.executor);
        let program = executor.kernels.program_mut(self.submitter.run.extent.tokens).expect("it was prepared");
        let on_tray = program.bind(&executor.gpu, &executor.buffers, product, |resource| {
            let &Resource::Experts(ExpertResource::Weights { part, .. }) = resource else { return None };
            let &(_, bytes, start) = stage.parts.iter().find(|&&(its_part, ..)| its_part == part)?;
            let size = wgpu::BufferSize::new((stage.slots * bytes + PADDING) as u64);
            Some(wgpu::BufferBinding { buffer: store.buffer(), offset: start as u64, size })
        })?;
        let on_pool = program.swap_group(product, on_tray);
        let mut encoder = self.submitter.encode(std::slice::from_ref(&(stage.select..product + 1)));
        let executor = &mut *self.submitter.executor;
        executor
            .kernels
            .program_mut(self.submitter.run.extent.tokens)
            .expect("it was prepared")
            .swap_group(product, on_pool);

        let pool = arena(&executor.buffers.experts).pool(stage.layer);
        for &(part, bytes, start) in &stage.parts {
            for &(_, expert, slot) in self.promoted.iter().filter(|&&(_, expert, _)| slots[expert] != ABSENT) {
                let [from, to] = [start + slots[expert] as usize * bytes, slot * bytes].map(|at| at as u64);
                encoder.copy_buffer_to_buffer(store.buffer(), from, pool[part].buffer(), to, bytes as u64);
            }
        }
        encoder.on_submitted_work_done(move || is_free.store(true, Release));
        self.submitter.submit(encoder.into(), product + 1)?;
        self.loading.pop_front();
        Ok(())
    }

    /// Gives the next wave its experts' slots.
    fn write_wave(&self, slots: &[u32]) {
        let arena = arena(&self.submitter.executor.buffers.experts);
        let at = self.streamer.layers.len() * arena.row_bytes;
        self.streamer.gpu.queue.write_buffer(&arena.table, at as u64, bytemuck::cast_slice(slots));
    }
}

impl Loading {
    fn is_over(&self) -> bool {
        self.reads.iter().rev().all(|read| read.is_over())
    }
}

/// Only a chunk that failed leaves anything to undo.
impl Drop for Sweeper<'_, '_> {
    fn drop(&mut self) {
        self.loading.iter().flat_map(|loading| &loading.reads).for_each(|read| _ = read.cancel());
        self.streamer.reader.wait_until(|| self.loading.iter().all(Loading::is_over));
        self.loading.iter().for_each(|loading| self.streamer.trays.stores[loading.tray].1.store(true, Release));
        self.promoted.iter().for_each(|&(layer, _, slot)| self.streamer.cache.vacate(layer, slot));
    }
}
