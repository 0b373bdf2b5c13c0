//! Turns one window's launches into submissions.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::GpuExecutor;
use super::commands::Commands;
use super::inputs::Results;
use super::memory::Readback;
use super::plan::{Phase, Plan};
use super::profile::Profiler;
use super::program::{Program, Run};
use crate::Result;
use crate::executor::{TAPPED_TOKENS, Window};

/// Where the graph's output starts in a readback buffer, after the results.
pub const VALUES_AT: usize = size_of::<Results>().next_multiple_of(16);
/// Submissions that are recorded before their turn, and finished by other threads.
pub const AHEAD: usize = 2;

/// The run's program must have been prepared.
pub struct Submitter<'a> {
    pub executor: &'a mut GpuExecutor,
    pub window: &'a Window,
    pub run: Run,
    pub profiler: Option<&'a mut Profiler>,
    /// The launches at which [`queue`](Self::queue) starts a new submission.
    pub cuts: Vec<usize>,
    /// For the window's output.
    pub readback: Readback,
    /// Whether no other window was queued when this one began.
    pub was_idle: bool,
    /// The first launch that needs the late feeds, until they are written.
    pub pause: Option<usize>,
    pub submitted: Option<Submitted>,
}

pub struct Submitted {
    pub latest: wgpu::SubmissionIndex,
    pub previous: Option<wgpu::SubmissionIndex>,
    /// When the first was made.
    pub since: Instant,
}

impl Submitter<'_> {
    pub fn program(&self) -> &Program {
        self.executor.kernels.program(self.run.extent.tokens).expect("it was prepared")
    }

    /// Records runs of launches. One that ends the plan also brings the window's output to the host.
    pub fn encode(&mut self, launches: &[Range<usize>]) -> wgpu::CommandEncoder {
        let (executor, run) = (&*self.executor, self.run);
        let program = executor.kernels.program(run.extent.tokens).expect("it was prepared");
        let mut encoder = executor.gpu.encoder();
        if let Some(profiler) = &mut self.profiler {
            launches.iter().for_each(|range| profiler.record(&executor.gpu, &mut encoder, program, range.clone(), run));
        } else {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            launches.iter().for_each(|range| program.record(&mut pass, range.clone(), run));
        }
        if launches.last().is_some_and(|range| range.end == program.plan.launches.len()) {
            let [results, values, taps] = executor.output_bytes(run);
            let untapped = run.extent.tokens.saturating_sub(TAPPED_TOKENS) * (taps / TAPPED_TOKENS);
            let copies = [
                (Some(&executor.buffers.results), 0, 0, results),
                (Some(program.output()), 0, results, values),
                (program.tap(), untapped, results + values, taps),
            ];
            for (source, from, to, size) in copies {
                if let Some(source) = source.filter(|_| size > 0) {
                    encoder.copy_buffer_to_buffer(source, from as u64, &self.readback.buffer, to as u64, size as u64);
                }
            }
            self.readback.map_after(&encoder);
        }
        encoder
    }

    /// For when the end of the plan is to be submitted again. The first buffer is about to be mapped.
    pub fn renew_readback(&mut self) -> Result<()> {
        self.readback = Readback::new(&self.executor.gpu, self.readback.buffer.size() as usize)?;
        Ok(())
    }

    /// Submits commands whose launches all come before `end`.
    pub fn submit(&mut self, commands: Commands, end: usize) -> Result<wgpu::SubmissionIndex> {
        if self.pause.take_if(|pause| *pause < end).is_some() {
            self.executor.write_late_feeds(self.window)?;
        }
        let (commands, now) = (commands.finish()?, Instant::now());
        let submission = self.executor.gpu.submit(commands)?;
        let (previous, since) = self.submitted.take().map_or((None, now), |made| (Some(made.latest), made.since));
        self.submitted = Some(Submitted { latest: submission.clone(), previous, since });
        Ok(submission)
    }

    /// Encodes and submits launches.
    pub fn queue(&mut self, launches: Range<usize>) -> Result<()> {
        // Behind a window that still runs, all are recorded first, so that none is left for after a pause.
        let is_urgent = self.was_idle || self.run.is_chunk();
        let (mut start, mut recorded) = (launches.start, VecDeque::new());
        while start < launches.end {
            let end = self.cuts.iter().copied().filter(|&cut| cut > start).fold(launches.end, usize::min);
            let commands = Commands::from(self.encode(std::slice::from_ref(&(start..end))));
            let is_first = start == launches.start;
            if !is_first {
                commands.finish_ahead();
            }
            recorded.push_back((commands, end));
            if is_urgent && (is_first || recorded.len() == AHEAD) {
                recorded.pop_front().map(|(commands, end)| self.submit(commands, end)).transpose()?;
            }
            start = end;
        }
        recorded.into_iter().try_for_each(|(commands, end)| self.submit(commands, end).map(drop))
    }
}

/// The launches at which a window that pauses starts a new submission.
///
/// What comes before the pause keeps the GPU busy while the host waits for ids. Submitting and retiring take the host
/// longer the more launches there are, so only short submissions border on that wait.
pub fn cuts_around_pause(plan: &Plan) -> Vec<usize> {
    const SHORT: usize = 12;
    let head = plan.launches.partition_point(|launch| launch.phase == Phase::Body);
    plan.pause.map_or_else(Vec::new, |pause| vec![pause, pause + SHORT, head])
}

/// The launches at which a window starts a new submission while the GPU is idle. Each is encoded while the last runs.
pub fn cuts_from_idle(plan: &Plan) -> Vec<usize> {
    [24, 96, 288].into_iter().chain(plan.pause).collect()
}
