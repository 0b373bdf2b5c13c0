//! A window is queued in *segments* of layers, each of which ends between a layer's choice and its sum of experts.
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
use crate::gpu::memory::{ROUTES_BYTES, Readback};
use crate::gpu::submitter::{AHEAD, Submitter};

/// The layers that the share of troubled ones is a mean of.
pub(super) const TROUBLE_SPAN: f32 = 256.0;
/// Ranks that the bonus leaves alone, as in `wgsl/moe/choose.wgsl`.
const PROTECTED: usize = 3;

struct Segment {
    /// Those whose experts it combines.
    layers: Range<usize>,
    /// Those that it looks up in the slot map. No other's row may change, since a miss is told by what the GPU saw.
    rows: Range<usize>,
    /// The launch after its last.
    end: usize,
    commands: Commands,
    /// The groups of the layers that it routes, and then any guess. The window's last segment routes none.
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
    /// The most layers in a segment.
    length: usize,
    /// Whether a segment's last layer is routed in a launch of its own, so that its experts can wait for the host.
    routes_apart: bool,
    guesses: bool,
    /// The first layer whose experts are not queued.
    next: usize,
    /// The first layer whose choice the host has not seen.
    unseen: usize,
    /// Since when the layer before that has been waiting for reads.
    stalled: Option<Instant>,
    /// The latest layer that missed.
    missed: Option<usize>,
    /// What was fetched on a guess for the layer `unseen`.
    guessed: Vec<usize>,
    encoded: Vec<Segment>,
    flights: VecDeque<Flight>,
}

impl Streamer {
    pub(super) fn run_window(&mut self, submitter: &mut Submitter) -> Result<()> {
        // A cut costs the same every time, and a miss costs more the more is queued behind it.
        let length = ((0.5 / self.trouble.sqrt()) as usize).clamp(1, self.layers.len());
        let routes_apart = length == 1;
        let guesses = self.settings.prefetch && routes_apart;
        let (guessed, encoded, flights) = Default::default();
        Driver {
            streamer: self,
            submitter,
            length,
            routes_apart,
            guesses,
            next: 0,
            unseen: 0,
            stalled: None,
            missed: None,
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
        // The first are short, since the GPU soon needs them. A miss moves no end, so later ones stay of use.
        let (last, mut end) = (self.streamer.layers.len() - 1, 0);
        while end <= layer {
            end += self.length.min(2 * end + 2);
        }
        let segment = self.encode(layer..if layer == last { last + 1 } else { last.min(end) })?;
        segment.commands.finish_ahead();
        self.encoded.push(segment);
        Ok(self.encoded.len() - 1)
    }

    /// No layers stand for the launches up to the first one's choice.
    fn encode(&mut self, layers: Range<usize>) -> Result<Segment> {
        let plan = &self.submitter.program().plan;
        let (mut launches, routes) =
            (Vec::new(), layers.start + usize::from(!layers.is_empty())..plan.stops.len().min(layers.end + 1));
        let admits = self.routes_apart || self.missed == Some(layers.start);
        let mut start = match plan.stops[layers.start] {
            _ if layers.is_empty() => 0,
            stop if admits => stop.admit,
            stop => stop.combine,
        };
        for stop in plan.stops[..layers.end].iter().skip(layers.start + 1) {
            launches.push(start..stop.joined + 1);
            start = stop.rejoin;
        }
        match plan.stops.get(layers.end) {
            Some(stop) if self.routes_apart => launches
                .extend([start..stop.joined, stop.joined + 1..if self.guesses { stop.admit } else { stop.guess }]),
            Some(stop) => launches.extend([start..stop.joined + 1, stop.rejoin..stop.combine]),
            None => launches.push(start..plan.launches.len()),
        }
        let (end, mut encoder) = (launches[launches.len() - 1].end, self.submitter.encode(&launches));
        let first_row = if admits { layers.start } else { routes.start };
        let route_reads_row = !self.routes_apart || self.streamer.settings.bonus.is_some();
        let rows = first_row..if route_reads_row { routes.end } else { layers.end };
        let report = (!routes.is_empty()).then(|| self.report(&mut encoder, routes)).transpose()?;
        Ok(Segment { layers, rows, end, commands: encoder.into(), report })
    }

    /// Has `encoder` end by bringing the host what these layers chose.
    fn report(&mut self, encoder: &mut wgpu::CommandEncoder, routes: Range<usize>) -> Result<(Range<usize>, Readback)> {
        let buffers = &self.submitter.executor.buffers.experts;
        let (start, size, guesses) =
            (routes.start * ROUTES_BYTES, routes.len() * ROUTES_BYTES, &arena(buffers).guesses);
        let mut report = self.streamer.report(buffers.routes.size() as usize + guesses.size() as usize)?;
        encoder.copy_buffer_to_buffer(&buffers.routes, start as u64, &report.buffer, 0, size as u64);
        if let Some(next) = self.streamer.layers.get(routes.end).filter(|_| self.guesses) {
            let scores = self.submitter.run.extent.tokens * next.experts;
            encoder.copy_buffer_to_buffer(guesses, 0, &report.buffer, size as u64, 4 * scores as u64);
        }
        report.map_after(encoder);
        Ok((routes, report))
    }

    fn submit(&mut self, Segment { layers, rows, end, commands, report }: Segment) -> Result<()> {
        self.publish(rows)?;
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
        let gpu = self.streamer.gpu.clone();
        self.streamer.reader.spin_until(|| report.is_ready(&gpu));
        let landed = report.read(&gpu, submission, |bytes| {
            let (all_groups, guess) = bytes.split_at(routes.len() * ROUTES_BYTES);
            for (layer, groups) in routes.zip(all_groups.chunks(ROUTES_BYTES)) {
                if is_halted || self.see(layer, bytemuck::cast_slice(groups), bytemuck::cast_slice(guess))? {
                    break;
                }
            }
            Ok(())
        })?;
        self.streamer.spare_reports.push(report);
        landed
    }

    /// Acts on a layer's choice, and says whether it missed.
    fn see(&mut self, layer: usize, groups: &[u32], guess: &[f32]) -> Result<bool> {
        self.streamer.settle()?;
        let (streamer, tokens) = (&mut *self.streamer, self.submitter.run.extent.tokens);
        let mut counts = vec![0; streamer.layers[layer].experts];
        let mut chosen = Vec::new();
        for expert in self.submitter.executor.buffers.experts.chosen(layer, groups, tokens) {
            chosen.extend((counts[expert as usize] == 0).then_some(expert as usize));
            counts[expert as usize] += 1;
        }
        let is_queued = layer < self.next || !self.routes_apart;
        let row = if is_queued { &streamer.published[layer] } else { streamer.cache.row(layer) };
        let missing: Vec<_> = chosen.iter().copied().filter(|&expert| row[expert] == ABSENT).collect();
        let has_missed = !missing.is_empty();
        self.unseen = layer + 1;
        let is_output_skipped = has_missed && self.next == streamer.layers.len();
        if has_missed {
            self.stalled = Some(Instant::now());
            (self.next, self.missed) = (layer, Some(layer));
            // Unless it begins by admitting, it cannot end the halt.
            self.encoded.retain(|segment| self.routes_apart || segment.layers.start != layer);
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
            self.read_guesses(layer, &counts, guess);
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
