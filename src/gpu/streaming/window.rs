//! A window is queued in *segments* of whole layers, each of which ends just after a layer has chosen its experts.
//!
//! The next segment is queued before the host has seen that choice, so the GPU waits only if an expert is absent.
//! It then skips what was queued, and the host queues that again once it has read the expert.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::{Streamer, arena};
use crate::Result;
use crate::experts::{ABSENT, Urgency};
use crate::gpu::commands::Commands;
use crate::gpu::memory::{ExpertBuffers, Readback};
use crate::gpu::submitter::{AHEAD, Submitter};

/// The most layers in a segment.
const MOST_LAYERS: usize = 8;
/// The most in the first.
const FIRST_LAYERS: usize = 2;
/// The layers that the share of troubled ones is a mean of.
const TROUBLE_SPAN: f32 = 256.0;
/// Ranks that the bonus leaves alone, as in `wgsl/moe/choose.wgsl`.
const PROTECTED: usize = 3;

struct Segment {
    /// Those whose experts it runs.
    layers: Range<usize>,
    /// The launch after its last.
    end: usize,
    commands: Commands,
    /// The records of the layers that it routes. The window's last segment routes none.
    report: Option<(Range<usize>, Readback)>,
}

struct Flight {
    submission: wgpu::SubmissionIndex,
    routes: Range<usize>,
    report: Readback,
    /// Whether the GPU skips it.
    is_halted: bool,
}

struct Driver<'a, 'b> {
    streamer: &'a mut Streamer,
    submitter: &'a mut Submitter<'b>,
    /// Layers in a segment.
    length: usize,
    guesses: bool,
    /// The first layer whose experts are not queued.
    next: usize,
    /// The first layer whose choice the host has not seen.
    unseen: usize,
    /// Since when the layer before that has been waiting for reads.
    stalled: Option<Instant>,
    /// What was fetched on a guess for the layer `unseen`.
    guessed: Vec<usize>,
    encoded: Vec<Segment>,
    flights: VecDeque<Flight>,
}

impl Streamer {
    pub(super) fn run_window(&mut self, submitter: &mut Submitter) -> Result<()> {
        // A cut costs the same every time, and a miss costs more the more is queued behind it.
        let length = ((0.5 / self.trouble.sqrt()) as usize).clamp(1, MOST_LAYERS);
        let guesses = self.settings.prefetch && length == 1;
        let (guessed, encoded, flights) = Default::default();
        Driver {
            streamer: self,
            submitter,
            length,
            guesses,
            next: 0,
            unseen: 0,
            stalled: None,
            guessed,
            encoded,
            flights,
        }
        .run()
    }
}

impl Driver<'_, '_> {
    fn run(&mut self) -> Result<()> {
        let count = self.streamer.layers.len();
        let opening = self.encode(0..0)?;
        self.submit(opening)?;
        self.look_ahead()?;
        while self.next < count || self.unseen < count {
            if self.next == count {
                self.land()?;
                continue;
            }
            let index = self.prepare(self.next)?;
            if self.next < self.unseen {
                self.await_reads()?;
            } else if !self.await_turn() {
                self.land()?;
                continue;
            }
            let segment = self.encoded.remove(index);
            self.submit(segment)?;
            self.look_ahead()?;
        }
        Ok(())
    }

    /// Waits for the reads of the layer `next`, whose choice is known.
    fn await_reads(&mut self) -> Result<()> {
        if self.streamer.is_waiting(self.next) {
            self.look_ahead()?;
        }
        self.streamer.reader.wait_until(|| !self.streamer.is_waiting(self.next));
        self.streamer.counts.stalled += self.stalled.take().map(|since| since.elapsed()).unwrap_or_default();
        Ok(())
    }

    /// Whether to queue the layer `next` before its choice is known, which waits for what was guessed for it.
    fn await_turn(&mut self) -> bool {
        let (streamer, next) = (&*self.streamer, self.next);
        let running = self.flights.iter().filter(|flight| !flight.is_halted).count();
        // What is timed must not be skipped.
        if running > 1 || self.submitter.profiler.is_some() {
            return false;
        }
        let mut has_landed = false;
        if streamer.is_waiting(next) {
            let oldest = &mut self.flights[0].report;
            streamer.reader.wait_until(|| {
                has_landed = oldest.is_ready(&streamer.gpu);
                has_landed || !streamer.is_waiting(next)
            });
        }
        !has_landed
    }

    /// Has the segments from `next` on encoded, while this thread goes on.
    fn look_ahead(&mut self) -> Result<()> {
        let mut layer = self.next;
        for _ in 0..AHEAD {
            if layer < self.streamer.layers.len() {
                let index = self.prepare(layer)?;
                layer = self.encoded[index].layers.end;
            }
        }
        Ok(())
    }

    /// The index in `encoded` of the segment that starts at `layer`.
    fn prepare(&mut self, layer: usize) -> Result<usize> {
        if let Some(index) = self.encoded.iter().position(|segment| segment.layers.start == layer) {
            return Ok(index);
        }
        // The first ones are short, since the GPU soon needs them. A miss moves no end, so later ones stay of use.
        let last = self.streamer.layers.len() - 1;
        let end = (layer + 1).next_multiple_of(self.length).min(if layer < FIRST_LAYERS { FIRST_LAYERS } else { last });
        let segment = self.encode(layer..if layer == last { last + 1 } else { last.min(end) })?;
        segment.commands.finish_ahead();
        self.encoded.push(segment);
        Ok(self.encoded.len() - 1)
    }

    /// No layers stand for the launches before the first one's experts.
    fn encode(&mut self, layers: Range<usize>) -> Result<Segment> {
        let plan = &self.submitter.program().plan;
        let (mut launches, routes) =
            (Vec::new(), layers.start + usize::from(!layers.is_empty())..plan.stops.len().min(layers.end + 1));
        let mut start = if layers.is_empty() { 0 } else { plan.stops[layers.start].admit };
        for stop in plan.stops[..layers.end].iter().skip(layers.start + 1) {
            launches.push(start..stop.joined + 1);
            start = stop.rejoin;
        }
        match plan.stops.get(layers.end) {
            Some(stop) => launches
                .extend([start..stop.joined, stop.joined + 1..if self.guesses { stop.admit } else { stop.guess }]),
            None => launches.push(start..plan.launches.len()),
        }
        let (end, mut encoder) = (launches[launches.len() - 1].end, self.submitter.encode(&launches));
        let mut report = None;
        if !routes.is_empty() {
            let (buffers, tokens) = (&self.submitter.executor.buffers.experts, self.submitter.run.extent.tokens);
            let size = (routes.len() - 1) * buffers.record_bytes + buffers.filled_bytes(tokens, self.guesses);
            let mut readback = self.streamer.report(MOST_LAYERS * buffers.record_bytes)?;
            let start = routes.start * buffers.record_bytes;
            encoder.copy_buffer_to_buffer(&buffers.records, start as u64, &readback.buffer, 0, size as u64);
            readback.map_after(&encoder);
            report = Some((routes, readback));
        }
        Ok(Segment { layers, end, commands: encoder.into(), report })
    }

    fn submit(&mut self, Segment { layers, end, commands, report }: Segment) -> Result<()> {
        // With a bonus, routing reads the slot map too.
        let routed = usize::from(self.streamer.settings.bonus.is_some() && report.is_some());
        self.publish(layers.start..layers.end + routed)?;
        let submission = self.submitter.submit(commands, end)?;
        self.flights.extend(report.map(|(routes, report)| Flight { submission, routes, report, is_halted: false }));
        self.next = layers.end;
        Ok(())
    }

    /// Brings the layers' rows of the slot map up to date for the next submission.
    fn publish(&mut self, layers: Range<usize>) -> Result<()> {
        self.streamer.settle()?;
        let (Streamer { cache, published, gpu, .. }, arena) =
            (&mut *self.streamer, arena(&self.submitter.executor.buffers.experts));
        let Some(first) = layers.clone().find(|&layer| published[layer] != cache.row(layer)) else { return Ok(()) };
        let mut words = Vec::new();
        for (layer, row) in (first..).zip(&mut published[first..layers.end]) {
            cache.row(layer).clone_into(row);
            words.resize((layer - first) * arena.row_bytes / 4, 0);
            words.extend(cache.row(layer).iter().chain([&(layer as u32)]));
        }
        gpu.queue.write_buffer(&arena.table, (first * arena.row_bytes) as u64, bytemuck::cast_slice::<u32, _>(&words));
        Ok(())
    }

    /// Waits for the oldest segment, and acts on the choices in it up to the first that missed.
    fn land(&mut self) -> Result<()> {
        let Flight { submission, routes, mut report, is_halted } = self.flights.pop_front().expect("one routes `next`");
        let (gpu, record_words) = (self.streamer.gpu.clone(), self.submitter.executor.buffers.experts.record_bytes / 4);
        self.streamer.reader.spin_until(|| report.is_ready(&gpu));
        let landed = report.read(&gpu, submission, |bytes| {
            for (layer, record) in routes.zip(bytemuck::cast_slice(bytes).chunks(record_words)) {
                if is_halted || self.see(layer, record)? {
                    break;
                }
            }
            Ok(())
        })?;
        self.streamer.spare_reports.push(report);
        landed
    }

    /// Acts on a layer's choice, and says whether it missed.
    fn see(&mut self, layer: usize, record: &[u32]) -> Result<bool> {
        self.streamer.settle()?;
        let (streamer, tokens) = (&mut *self.streamer, self.submitter.run.extent.tokens);
        let mut counts = vec![0; streamer.layers[layer].experts];
        let mut chosen = Vec::new();
        for expert in self.submitter.executor.buffers.experts.chosen(layer, record, tokens) {
            chosen.extend((counts[expert as usize] == 0).then_some(expert as usize));
            counts[expert as usize] += 1;
        }
        let is_queued = layer < self.next;
        let row = if is_queued { &streamer.published[layer] } else { streamer.cache.row(layer) };
        let missing: Vec<_> = chosen.iter().copied().filter(|&expert| row[expert] == ABSENT).collect();
        let has_missed = !missing.is_empty();
        self.unseen = layer + 1;
        let is_output_skipped = has_missed && self.next == streamer.layers.len();
        if has_missed {
            self.stalled = Some(Instant::now());
            self.next = layer;
            self.flights.iter_mut().for_each(|flight| flight.is_halted = true);
        }
        self.read_missing(layer, &counts, &missing)?;
        if is_output_skipped {
            self.submitter.renew_readback()?;
        }

        let streamer = &mut *self.streamer;
        streamer.counts.hits += (chosen.len() - missing.len()) as u64;
        streamer.counts.misses += missing.len() as u64;
        let is_troubled = has_missed || self.guessed.drain(..).any(|expert| counts[expert] > 0);
        streamer.trouble += (f32::from(is_troubled) - streamer.trouble) / TROUBLE_SPAN;
        streamer.cache.usage.note(layer, &counts, tokens);
        self.guessed.clear();
        let stop = self.submitter.program().plan.stops[layer];
        if self.guesses && stop.guess < stop.admit {
            self.read_guesses(layer, &counts, ExpertBuffers::guessed(record));
        }
        if !is_queued && self.streamer.is_waiting(layer) && self.submitter.profiler.is_none() {
            // The resident groups can run meanwhile.
            self.publish(layer..layer + 1)?;
            self.submitter.queue(stop.admit..stop.combine)?;
        }
        Ok(has_missed)
    }

    /// `counts` has the tokens that chose each expert.
    fn read_missing(&mut self, layer: usize, counts: &[u32], missing: &[usize]) -> Result<()> {
        let (streamer, arena) = (&mut *self.streamer, arena(&self.submitter.executor.buffers.experts));
        streamer.pending.retain_mut(|pending| {
            if pending.layer == layer {
                pending.is_wanted = counts[pending.expert] > 0;
                if pending.is_wanted {
                    streamer.reader.hurry(&pending.read);
                }
            }
            pending.is_wanted || !pending.abandon(&mut streamer.cache)
        });
        let is_unasked = |&expert: &usize| !streamer.has(layer, expert) && !streamer.is_coming(layer, expert);
        let mut unasked: Vec<_> = missing.iter().copied().filter(is_unasked).collect();
        loop {
            let is_chosen = |its_layer, expert: usize| its_layer == layer && counts[expert] > 0;
            // SAFETY: earlier layers have run, and this miss halts the later ones.
            let started = unsafe { streamer.fetch(arena, layer, &unasked, Urgency::Needed, is_chosen) };
            unasked.drain(..started);
            if unasked.is_empty() {
                return Ok(());
            }
            // Wrong guesses hold the other slots. A pool has enough for any window.
            streamer.drain()?;
        }
    }

    /// Fetches what the layer after this one would choose, given `scores`.
    fn read_guesses(&mut self, layer: usize, counts: &[u32], scores: &[f32]) {
        let (streamer, next) = (&mut *self.streamer, layer + 1);
        let (experts, top_k) = (streamer.layers[next].experts, streamer.layers[next].top_k);
        let (mut likely, mut ranked) = (vec![false; experts], Vec::new());
        for scores in scores.chunks(experts).take(self.submitter.run.extent.tokens) {
            let mut best: Vec<_> = scores.iter().copied().zip(0..).collect();
            let order = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0);
            if let Some(bonus) = streamer.settings.bonus.filter(|_| top_k > PROTECTED) {
                let (_, _, later) = best.select_nth_unstable_by(PROTECTED - 1, order);
                later
                    .iter_mut()
                    .filter(|(_, expert)| streamer.has(next, *expert))
                    .for_each(|(score, _)| *score += bonus);
                later.select_nth_unstable_by(top_k - PROTECTED - 1, order);
            } else {
                best.select_nth_unstable_by(top_k - 1, order);
            }
            ranked.extend(best[..top_k].iter().filter(|&&(_, expert)| !std::mem::replace(&mut likely[expert], true)));
        }
        ranked.retain(|&(_, expert): &(f32, usize)| !streamer.has(next, expert) && !streamer.is_coming(next, expert));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.guessed = ranked.into_iter().map(|(_, expert)| expert).collect();
        let is_pinned = |its_layer, expert: usize| {
            (its_layer == layer && counts[expert] > 0) || (its_layer == next && likely[expert])
        };
        let arena = arena(&self.submitter.executor.buffers.experts);
        // SAFETY: earlier layers have run, and with segments of one layer no later one is queued to run.
        unsafe { streamer.fetch(arena, next, &self.guessed, Urgency::Guessed, is_pinned) };
    }
}
