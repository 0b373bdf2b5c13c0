//! Timing of prompts, decoding and the MoE layers, on random tokens. None of it needs a tokenizer.

use std::cmp::Reverse;
use std::f32::consts::TAU;
use std::iter::repeat_with;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::device::Backend;
use super::sequence::Sequence;
use super::{Device, LoadOptions, Model, ModelFile, ReplyOptions, Tokens};
use crate::executor::{Id, MAX_WINDOW, Sampling, Timing, Token, Want, Window};
use crate::gpu::Memory;
use crate::{Error, Progress, Result, models};

/// Windows that run untimed before a measurement, which compiles their pipelines.
const WARM_UP: usize = 4;
/// Windows that a profile averages.
const PROFILED: usize = 8;

/// How often to measure, and in what detail.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    /// Timed runs, at least 1.
    pub repetitions: usize,
    /// Whether to time each op too, in further windows.
    pub profile: bool,
}

/// The wall-clock time of one run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The median over the repetitions.
    pub median: Duration,
    /// The fastest of them.
    pub fastest: Duration,
    /// The slowest of them.
    pub slowest: Duration,
    /// The ops of a window, the slowest first, if the [`Method`] asks for them.
    pub profile: Vec<OpTime>,
}

/// All the dispatches of one name in a window, as the mean over several windows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The kernel, or the op on the CPU.
    pub name: &'static str,
    /// Their time together.
    pub time: Duration,
    /// How many there are.
    pub dispatches: f64,
    /// Bytes of weights and state that they read.
    pub bytes: f64,
}

/// Times a whole model through the code that generates replies. Every run has its own tokens and seed.
pub struct Bench {
    sequence: Sequence,
    options: ReplyOptions,
    random: Rng,
}

impl Bench {
    /// Sampling values that `options` leaves out are temperature 1 and no cutoffs, whatever the file says.
    ///
    /// # Errors
    /// If the model has no room for another chat.
    pub fn new(model: &Model, options: &ReplyOptions) -> Result<Self> {
        let options = ReplyOptions {
            temperature: options.temperature.or(Some(1.0)),
            top_k: options.top_k.or(Some(0)),
            top_p: options.top_p.or(Some(1.0)),
            min_p: options.min_p.or(Some(0.0)),
            ..options.clone()
        };
        Ok(Self { sequence: Sequence::new(model)?, random: Rng::with_seed(options.seed.unwrap_or(0)), options })
    }

    /// The time until the first token of a short prompt. On a model just loaded, that includes compiling shaders.
    ///
    /// # Errors
    /// If the device fails.
    pub fn first_token(&mut self) -> Result<Duration> {
        self.time_prompt(MAX_WINDOW + 1)
    }

    /// Times reading a new prompt, until its first token is delivered.
    ///
    /// # Errors
    /// If the prompt is empty or does not fit the context, or the device fails.
    pub fn prompt(&mut self, tokens: usize, method: Method) -> Result<Measurement> {
        self.sequence.model.check_fits(tokens)?;
        self.time_prompt(tokens.min(WARM_UP * MAX_WINDOW + tokens % MAX_WINDOW))?;
        let times = method.repeat(|| self.time_prompt(tokens))?;
        Ok(Measurement::new(times, method.profile(|| self.profile(MAX_WINDOW, Want::Nothing))?))
    }

    /// Times generating `tokens` after a prompt of `depth`, which is read once.
    ///
    /// A model that cannot rewind starts each run where the one before ended, unless the depth is 0.
    ///
    /// # Errors
    /// If the tokens do not fit the context, or the device fails.
    pub fn decode(&mut self, tokens: usize, depth: usize, method: Method) -> Result<Measurement> {
        let drifts = depth > 0 && !self.sequence.model.can_rewind();
        let added = if drifts { tokens.saturating_mul(method.repetitions).saturating_add(WARM_UP) } else { tokens };
        self.sequence.model.check_fits(depth.saturating_add(added))?;
        let mut run = |kept: usize, tokens: usize| {
            let mut prompt: Vec<u32> = self.sequence.fed().iter().copied().take(kept).collect();
            prompt.extend(self.random_ids(depth.saturating_sub(prompt.len()) + 1));
            self.time(prompt, tokens)
        };
        run(depth, WARM_UP.min(tokens))?;
        let times = method.repeat(|| run(if drifts { usize::MAX } else { depth }, tokens))?;
        Ok(Measurement::new(times, method.profile(|| self.profile(1, Want::Samples))?))
    }

    fn time_prompt(&mut self, tokens: usize) -> Result<Duration> {
        self.sequence.restart();
        let prompt = self.random_ids(tokens);
        self.time(prompt, 1)
    }

    fn time(&mut self, prompt: Vec<u32>, tokens: usize) -> Result<Duration> {
        let options =
            ReplyOptions { max_tokens: Some(tokens), seed: Some(self.random.u64(..)), ..self.options.clone() };
        let start = Instant::now();
        Tokens::new(&mut self.sequence, prompt, &options)?.try_for_each(|step| step.map(drop))?;
        Ok(start.elapsed())
    }

    fn profile(&mut self, tokens: usize, want: Want) -> Result<Vec<Timing>> {
        self.sequence.model.check_fits(self.sequence.fed().len() + tokens)?;
        let (ids, sampling) = (self.random_ids(tokens), self.options.sampling(&self.sequence.model.file().gguf)?);
        self.sequence.profile(&ids, want, sampling)
    }

    fn random_ids(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.sequence.model.info().vocabulary;
        repeat_with(|| self.random.usize(..vocabulary) as u32).take(count).collect()
    }
}

/// Every layer's `x += moe(rms_norm(x))` and nothing else. It loads only those tensors, from any architecture.
pub struct MoeStack {
    executor: Box<dyn Backend>,
    width: usize,
    random: Rng,
}

impl MoeStack {
    /// The most tokens that [`time`](Self::time) takes.
    pub const MAX_TOKENS: usize = MAX_WINDOW;

    /// Puts the MoE layers on a device.
    ///
    /// # Errors
    /// If the file has none, or they do not fit the device.
    pub fn load(
        file: &ModelFile,
        device: &Device,
        options: &LoadOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let graph = models::moe_stack(&file.gguf)?;
        let width = graph.output.width;
        Ok(Self { executor: device.load(graph, options, progress)?, width, random: Rng::with_seed(0) })
    }

    /// Times one window from its submission until it is done, on a fresh, normally distributed x each run.
    ///
    /// # Errors
    /// If `tokens` is not 1 to 8, or the device fails.
    pub fn time(&mut self, tokens: usize, method: Method) -> Result<Measurement> {
        if !(1..=Self::MAX_TOKENS).contains(&tokens) {
            return Err(Error::Input(format!("a window holds 1 to {MAX_WINDOW} tokens, not {tokens}")));
        }
        let mut window = || {
            let random = &mut self.random;
            let normal = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos();
            let token = |position| Token { id: Id::Known(0), sequence: 0, position, sampling: Sampling::GREEDY };
            let input = repeat_with(normal).take(tokens * self.width).collect();
            Window { tokens: (0..tokens).map(token).collect(), want: Want::Values, input }
        };
        (0..WARM_UP).try_for_each(|_| self.executor.time(window()).map(drop))?;
        let times = method.repeat(|| self.executor.time(window()))?;
        Ok(Measurement::new(times, method.profile(|| self.executor.profile(window()))?))
    }

    /// The GPU memory now in use. `None` on the CPU.
    pub fn memory(&self) -> Option<Memory> {
        self.executor.gpu_memory()
    }
}

impl Method {
    fn repeat(self, run: impl FnMut() -> Result<Duration>) -> Result<Vec<Duration>> {
        if self.repetitions == 0 {
            return Err(Error::Input("a measurement needs at least one repetition".into()));
        }
        repeat_with(run).take(self.repetitions).collect()
    }

    fn profile(self, mut window: impl FnMut() -> Result<Vec<Timing>>) -> Result<Vec<OpTime>> {
        let mut ops: Vec<OpTime> = Vec::new();
        if !self.profile {
            return Ok(ops);
        }
        // The first sets up the timers.
        window()?;
        for _ in 0..PROFILED {
            for Timing { name, time, bytes } in window()? {
                let index = ops.iter().position(|op| op.name == name).unwrap_or_else(|| {
                    ops.push(OpTime { name, time: Duration::ZERO, dispatches: 0.0, bytes: 0.0 });
                    ops.len() - 1
                });
                ops[index].time += time / PROFILED as u32;
                ops[index].dispatches += 1.0 / PROFILED as f64;
                ops[index].bytes += bytes as f64 / PROFILED as f64;
            }
        }
        ops.sort_by_key(|op| Reverse(op.time));
        Ok(ops)
    }
}

impl Measurement {
    fn new(mut times: Vec<Duration>, profile: Vec<OpTime>) -> Self {
        times.sort();
        let last = times.len() - 1;
        let median = (times[last / 2] + times[last.div_ceil(2)]) / 2;
        Self { median, fastest: times[0], slowest: times[last], profile }
    }
}
