//! Queues windows, checks them, and runs them when they are waited for.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;

use super::pass::{Pass, Place, Sequence, Values};
use super::product::Precision;
use super::sample;
use crate::executor::{Executor, Id, MAX_SEQUENCES, MAX_WINDOW, Output, TAPPED_TOKENS, Timing, Token, Want, Window};
use crate::graph::{Feed, Graph, Op, Source, Value};
use crate::{Error, ExpertMap, Result};

/// The most tokens in a chunk, which is long enough to use a decoded row well and short enough to be cancelled.
const MAX_CHUNK: usize = 128;
/// The most outputs of a chunk that wants them all.
const MAX_OUTPUTS: usize = 1 << 23;

/// Runs a graph on all cores, straight from the file's weights.
pub struct CpuExecutor {
    pub(super) graph: Arc<Graph>,
    precision: Precision,
    /// The index of the last op that reads each value.
    last_reads: HashMap<Value, usize>,
    pub(super) sequences: [Sequence; MAX_SEQUENCES],
    pub(super) saved: BTreeMap<u64, Sequence>,
    queue: VecDeque<Queued>,
    /// Of windows that had to run before they were waited for.
    outputs: VecDeque<Result<Output>>,
    previous_samples: Vec<Option<u32>>,
    /// Per layer, by the latest window.
    routed: Vec<Vec<u32>>,
}

struct Queued {
    window: Window,
    /// Sequences that were released while this window was the newest.
    then_release: Vec<usize>,
}

impl CpuExecutor {
    /// The oracle, all in f64. `graph` must pass [`Graph::check`].
    pub fn new(graph: Arc<Graph>) -> Self {
        let reads =
            graph.ops.iter().enumerate().flat_map(|(index, op)| op.reads().into_iter().map(move |x| (x, index)));
        let last_reads =
            reads.chain(graph.tap.into_iter().chain([graph.output]).map(|kept| (kept, graph.ops.len()))).collect();
        Self {
            graph,
            precision: Precision::Double,
            last_reads,
            sequences: Default::default(),
            saved: BTreeMap::new(),
            queue: VecDeque::new(),
            outputs: VecDeque::new(),
            previous_samples: Vec::new(),
            routed: Vec::new(),
        }
    }

    /// With its matrix products and attention in f32, which is several times as fast.
    pub fn fast(graph: Arc<Graph>) -> Self {
        Self { precision: Precision::Single, ..Self::new(graph) }
    }

    /// Runs all the windows that are queued.
    pub(super) fn catch_up(&mut self) {
        while !self.queue.is_empty() {
            let output = self.run_oldest();
            self.outputs.push_back(output);
        }
    }

    fn run_oldest(&mut self) -> Result<Output> {
        let queued = self.queue.pop_front().ok_or_else(|| Error::Input("no window is queued".into()))?;
        let output = self.compute(&queued.window, None);
        queued.then_release.into_iter().for_each(|sequence| self.sequences[sequence] = Sequence::default());
        output
    }

    fn compute(&mut self, window: &Window, mut timings: Option<&mut Vec<Timing>>) -> Result<Output> {
        let places = self.admit(window)?;
        let graph = &*self.graph;
        let (precision, sequences) = (self.precision, &mut self.sequences);
        let mut pass = Pass { precision, values: Values::default(), places, sequences, routed: Vec::new() };
        let mut run = |pass: &mut Pass, ops: Range<usize>| {
            // On a thread of the pool, each parallel step starts without waiting for one to wake.
            rayon::scope(|_| {
                for (index, op) in ops.clone().zip(&graph.ops[ops]) {
                    let start = Instant::now();
                    pass.run(op)?;
                    let done = op.reads().into_iter().filter(|x| self.last_reads[x] == index);
                    done.for_each(|x| pass.values.remove(x));
                    if let Some(timings) = &mut timings {
                        let (time, bytes) = (start.elapsed(), op.weight_bytes_per_token());
                        timings.push(Timing { name: name(op), time, bytes });
                    }
                }
                Ok::<_, Error>(())
            })
        };

        let (mut output, count) = (Output::default(), window.tokens.len());
        let narrowed = |values: &[f64]| Vec::from_iter(values.iter().map(|&x| x as f32));
        run(&mut pass, 0..graph.head)?;
        if let Some(tap) = graph.tap {
            output.taps = narrowed(&pass.values.all(tap)[count.saturating_sub(TAPPED_TOKENS)..].concat());
        }
        let skipped = if window.want == Want::Samples && count > MAX_WINDOW { count - 1 } else { 0 };
        if skipped > 0 {
            pass.values.keep_last_token();
            pass.places.drain(..skipped);
        }
        if window.want != Want::Nothing {
            run(&mut pass, graph.head..graph.ops.len())?;
            let rows = pass.values.all(graph.output);
            if window.want == Want::Values {
                output.values = Vec::from_iter(rows.into_iter().map(narrowed)).concat();
            } else {
                let draw = |(row, token): (_, &Token)| sample(&narrowed(row), &token.sampling, token.position);
                output.samples = vec![None; skipped];
                output.samples.par_extend(rows.into_par_iter().zip(&window.tokens[skipped..]).map(draw));
            }
        }
        if count <= MAX_WINDOW {
            self.routed = pass.routed;
        }
        self.previous_samples.clone_from(&output.samples);
        Ok(output)
    }

    /// Adds the window's tokens to their sequences. A faulty window changes nothing.
    fn admit<'a>(&mut self, window: &'a Window) -> Result<Vec<Place<'a>>> {
        let Window { tokens, input, .. } = window;
        let most = if tokens.iter().all(|token| token.sequence == tokens[0].sequence) { MAX_CHUNK } else { MAX_WINDOW };
        if !(1..=most).contains(&tokens.len()) {
            return Err(Error::Input(format!("such a window holds 1 to {most} tokens, not {}", tokens.len())));
        }
        let width: usize = (self.graph.ops.iter())
            .map(|op| if let Op::Feed(Feed { source: Source::Caller, out }) = op { out.width } else { 0 })
            .sum();
        if input.len() != width * tokens.len() {
            return Err(Error::Input(format!("a window's input must have {width} numbers per token")));
        }
        let ids = tokens.iter().map(|token| self.resolve(token.id)).collect::<Result<Vec<_>>>()?;
        (0..tokens.len()).try_for_each(|index| self.check_place(&tokens[index], &tokens[..index]))?;

        let places = tokens.iter().zip(ids).enumerate().map(|(index, (&Token { sequence, position, .. }, id))| {
            let state = &mut self.sequences[sequence];
            if position == 0 {
                *state = Sequence::default();
            }
            state.ids.truncate(position);
            state.ids.push(id);
            Place { sequence, position, input: &input[index * width..][..width] }
        });
        Ok(places.collect())
    }

    fn resolve(&self, id: Id) -> Result<u32> {
        let id = match id {
            Id::Known(id) => id,
            Id::Sampled(index) => (self.previous_samples.get(index))
                .ok_or_else(|| Error::Input(format!("token {index} of the previous window sampled nothing")))?
                .unwrap_or(0),
        };
        let too_small = self.graph.ops.iter().find_map(|op| match op {
            Op::Embed(embed) if embed.table.rows <= id as usize => Some(embed.table.rows),
            _ => None,
        });
        too_small.map_or(Ok(id), |size| Err(Error::Input(format!("token id {id} is outside the vocabulary of {size}"))))
    }

    fn check_place(&self, &Token { sequence, position, .. }: &Token, earlier: &[Token]) -> Result<()> {
        let state = (self.sequences.get(sequence))
            .ok_or_else(|| Error::Input(format!("sequence {sequence} is past the limit of {MAX_SEQUENCES}")))?;
        let allowed = match earlier.iter().rfind(|token| token.sequence == sequence) {
            Some(previous) => position == previous.position + 1,
            None => [0, state.ids.len()].contains(&position) || position < state.ids.len() && self.graph.can_rewind(),
        };
        allowed
            .then_some(())
            .ok_or_else(|| Error::Input(format!("sequence {sequence} cannot go to position {position}")))
    }
}

fn name(op: &Op) -> &'static str {
    match op {
        Op::Feed(_) => "feed",
        Op::Embed(_) => "embed",
        Op::Norm(_) => "norm",
        Op::Project(project) => project.name,
        Op::Attention(_) => "attention",
        Op::Delta(_) => "delta",
        Op::Moe(_) => "experts",
        Op::NgramMix(_) => "ngram mix",
    }
}

impl Executor for CpuExecutor {
    fn submit(&mut self, window: Window) -> Result<()> {
        self.queue.push_back(Queued { window, then_release: Vec::new() });
        Ok(())
    }

    fn window_size(&mut self, _position: usize, waiting: usize, want: Want) -> usize {
        let most = if want == Want::Values { MAX_OUTPUTS / self.graph.output.width } else { MAX_CHUNK };
        waiting.min(most.clamp(MAX_WINDOW, MAX_CHUNK))
    }

    fn wait(&mut self) -> Result<Output> {
        self.outputs.pop_front().unwrap_or_else(|| self.run_oldest())
    }

    fn release(&mut self, sequence: usize) {
        match (self.sequences.get_mut(sequence), self.queue.back_mut()) {
            (Some(_), Some(newest)) => newest.then_release.push(sequence),
            (Some(state), None) => *state = Sequence::default(),
            (None, _) => {}
        }
    }

    fn expert_map(&mut self) -> Result<ExpertMap> {
        let all = |op: &Op| if let Op::Moe(moe) = op { Some(vec![true; moe.scores.width]) } else { None };
        Ok(ExpertMap { resident: self.graph.ops.iter().filter_map(all).collect(), routed: self.routed.clone() })
    }

    fn profile(&mut self, window: Window) -> Result<Vec<Timing>> {
        let mut timings = Vec::new();
        self.compute(&window, Some(&mut timings))?;
        Ok(timings)
    }
}
