//! Timing of prompts, decoding and the MoE layers, on random tokens. None of it needs a tokenizer.

use std::cmp::Reverse;
use std::f32::consts::TAU;
use std::iter::repeat_with;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::budget::Needs;
use super::device::Backend;
use super::layout;
use super::request::Prompt;
use super::sequence::Sequence;
use super::{Device, LoadOptions, Model, ModelFile, Reply, ReplyOptions};
use crate::executor::{Id, MAX_SEQUENCES, MAX_WINDOW, Sampling, Timing, Token, Want, Window};
use crate::experts::Footprint;
use crate::gpu::{Memory, StateSize};
use crate::{Error, ExpertCounts, Progress, Result, models};

/// Windows that run untimed before a measurement, which compiles their pipelines.
const WARM_UP: usize = 4;
/// The most untimed runs that fill the cache of streamed experts.
const CACHE_WARM_UP: usize = 4;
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
    /// If experts stream, that work over all the repetitions.
    pub experts: Option<ExpertCounts>,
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
    model: Model,
    options: ReplyOptions,
    random: Rng,
}

impl Bench {
    /// Sampling values that `options` leaves out are temperature 1 and no cutoffs, whatever the file says.
    ///
    /// # Errors
    /// If an option is out of range.
    pub fn new(model: &Model, options: &ReplyOptions) -> Result<Self> {
        let options = ReplyOptions {
            temperature: options.temperature.or(Some(1.0)),
            top_k: options.top_k.or(Some(0)),
            top_p: options.top_p.or(Some(1.0)),
            min_p: options.min_p.or(Some(0.0)),
            ..options.clone()
        };
        options.check()?;
        Ok(Self { model: model.clone(), random: Rng::with_seed(options.seed.unwrap_or(0)), options })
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
        self.model.check_fits(tokens)?;
        // Chunks grow as the device shows its speed, and a longer one compiles new kernels.
        let short = |model: &Model| {
            let size = Sequence::new(model)?.window_size(tokens, Want::Samples)?;
            Ok::<_, Error>(tokens.min(WARM_UP * size + tokens % size))
        };
        self.warm_up(3, |bench| bench.time_prompt(short(&bench.model)?))?;
        let measured = self.measure(method.repetitions, &[Vec::new()], tokens, 1)?;
        Ok(Measurement { profile: self.profile_prompt(method, tokens)?, ..measured })
    }

    /// Times generating `tokens` in each of `sequences` replies at once, after a prompt of `depth` that is read once.
    /// If experts stream, up to four such runs with other seeds warm their cache first.
    ///
    /// # Errors
    /// If there are not 1 to 8 sequences, the tokens do not fit the context, or the device fails.
    pub fn decode(&mut self, tokens: usize, depth: usize, sequences: usize, method: Method) -> Result<Measurement> {
        if !(1..=MAX_SEQUENCES).contains(&sequences) {
            return Err(Error::Input(format!("1 to {MAX_SEQUENCES} sequences run at once, not {sequences}")));
        }
        self.model.check_fits(depth.saturating_add(tokens))?;
        let contexts = (0..sequences).map(|_| self.read(depth)).collect::<Result<Vec<_>>>()?;
        self.warm_up(1, |bench| bench.time(&contexts, 1, (WARM_UP * sequences).min(tokens)))?;
        for _ in 0..self.model.expert_counts().map_or(0, |_| CACHE_WARM_UP) {
            if self.measure(1, &contexts, 1, tokens)?.experts.is_none_or(|counts| counts.misses == 0) {
                break;
            }
        }
        let measured = self.measure(method.repetitions, &contexts, 1, tokens)?;
        Ok(Measurement { profile: self.profile_decode(method, contexts)?, ..measured })
    }

    /// Times the first token after a prompt of `tokens` that follows `depth` which the model has read before.
    ///
    /// # Errors
    /// If the tokens do not fit the context, or the device fails.
    pub fn next_turn(&mut self, tokens: usize, depth: usize, method: Method) -> Result<Measurement> {
        self.model.check_fits(depth.saturating_add(tokens))?;
        let context = [self.read(depth)?];
        self.warm_up(1, |bench| bench.time(&context, tokens, 1))?;
        self.measure(method.repetitions, &context, tokens, 1)
    }

    /// Runs untimed, at least `least` times. How often depends on the clock, so it draws ids of its own.
    fn warm_up(&mut self, least: usize, run: impl Fn(&mut Self) -> Result<Duration>) -> Result<()> {
        let mut twin = Self { model: self.model.clone(), options: self.options.clone(), random: self.random.fork() };
        (1..least).try_for_each(|_| run(&mut twin).map(drop))?;
        warm_up(self.model.device(), || run(&mut twin))
    }

    fn measure(&mut self, runs: usize, contexts: &[Vec<u32>], added: usize, tokens: usize) -> Result<Measurement> {
        let before = self.model.expert_counts();
        let measured = Measurement::of(runs, || self.time(contexts, added, tokens))?;
        Ok(measured.between(before, self.model.expert_counts()))
    }

    fn time_prompt(&mut self, tokens: usize) -> Result<Duration> {
        self.time(&[Vec::new()], tokens, 1)
    }

    /// Random ids, whose state the model then holds.
    fn read(&mut self, tokens: usize) -> Result<Vec<u32>> {
        let ids = self.random_ids(tokens);
        if tokens > 0 {
            let options = ReplyOptions { max_tokens: Some(1), ..self.options.clone() };
            self.model.start(None, Prompt::Ids(&ids), &options)?.finish()?;
        }
        Ok(ids)
    }

    /// Generates `tokens` after each of `contexts` and `added` random ids.
    fn time(&mut self, contexts: &[Vec<u32>], added: usize, tokens: usize) -> Result<Duration> {
        let (model, start) = (self.model.clone(), Instant::now());
        let requests = contexts.iter().map(|context| {
            let (seed, reuse) = (Some(self.random.u64(..)), !context.is_empty());
            let options = ReplyOptions { max_tokens: Some(tokens), seed, reuse, ..self.options.clone() };
            model.request(None, Prompt::Ids(&[&context[..], &self.random_ids(added)].concat()), &options)
        });
        let (replies, requests): (Vec<Reply>, Vec<_>) = requests.collect::<Result<_>>()?;
        model.worker().post(|scheduler| requests.into_iter().for_each(|request| scheduler.enqueue(request)));
        replies.into_iter().try_for_each(|reply| reply.finish().map(drop))?;
        Ok(start.elapsed())
    }

    /// Profiles a prompt's first window.
    fn profile_prompt(&mut self, method: Method, tokens: usize) -> Result<Vec<OpTime>> {
        method.profile(|| {
            let mut sequence = Sequence::new(&self.model)?;
            let size = sequence.window_size(tokens, Want::Samples)?;
            let tokens = sequence.feed(&self.random_ids(size), Sampling::GREEDY);
            self.profile(tokens, Want::Nothing)
        })
    }

    fn profile_decode(&mut self, method: Method, contexts: Vec<Vec<u32>>) -> Result<Vec<OpTime>> {
        if !method.profile {
            return Ok(Vec::new());
        }
        let mut sequences = Vec::new();
        for context in contexts {
            sequences.push_mut(Sequence::new(&self.model)?).resume(context)?;
        }
        let sampling = self.options.sampling(&self.model.file().gguf)?;
        method.profile(|| {
            let mut tokens = Vec::new();
            for sequence in &mut sequences {
                self.model.check_fits(sequence.fed + 1)?;
                tokens.extend(sequence.feed(&self.random_ids(1), sampling));
            }
            self.profile(tokens, Want::Samples)
        })
    }

    fn profile(&self, tokens: Vec<Token>, want: Want) -> Result<Vec<Timing>> {
        self.model
            .worker()
            .call(move |scheduler| scheduler.executor().profile(Window { tokens, want, input: Vec::new() }))
    }

    fn random_ids(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.model.info().vocabulary;
        repeat_with(|| self.random.usize(..vocabulary) as u32).take(count).collect()
    }
}

/// Every layer's `x += moe(rms_norm(x))` and nothing else. It loads only those tensors, from any architecture.
pub struct MoeStack {
    executor: Box<dyn Backend>,
    device: Device,
    width: usize,
    random: Rng,
}

impl MoeStack {
    /// The most tokens that [`time`](Self::time) takes.
    pub const MAX_TOKENS: usize = 4096;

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
        let state = StateSize { most_pages: usize::MAX, ..StateSize::default() };
        let needs = Needs { footprint: Footprint::of(&graph), state, draft_block: 0, context: 1 };
        let settings = layout::settings(layout::plan_for(device, needs, options)?.as_ref(), file, options);
        let executor = device.load(graph, settings, options, progress)?;
        Ok(Self { executor, device: device.clone(), width, random: Rng::with_seed(0) })
    }

    /// Times one window from its submission until it is done, on a fresh, normally distributed x each run.
    ///
    /// # Errors
    /// If `tokens` is 0 or more than the device takes at once, or the device fails.
    pub fn time(&mut self, tokens: usize, method: Method) -> Result<Measurement> {
        let size = self.executor.window_size(0, tokens, Want::Values);
        if tokens == 0 || size < tokens {
            let most = self.executor.window_size(0, Self::MAX_TOKENS, Want::Values);
            return Err(Error::Input(format!("a window holds 1 to {most} tokens, not {tokens}")));
        }
        let mut window = || {
            let random = &mut self.random;
            let normal = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos();
            let token = |position| Token { id: Id::Known(0), sequence: 0, position, sampling: Sampling::GREEDY };
            let input = repeat_with(normal).take(tokens * self.width).collect();
            Window { tokens: (0..tokens).map(token).collect(), want: Want::Values, input }
        };
        warm_up(&self.device, || self.executor.time(window()))?;
        let before = self.executor.expert_counts();
        let measured = Measurement::of(method.repetitions, || self.executor.time(window()))?;
        let measured = measured.between(before, self.executor.expert_counts());
        Ok(Measurement { profile: method.profile(|| self.executor.profile(window()))?, ..measured })
    }

    /// The GPU memory now in use. `None` on the CPU.
    pub fn memory(&self) -> Option<Memory> {
        self.executor.gpu_memory()
    }
}

/// Runs untimed, at least once.
fn warm_up(device: &Device, mut run: impl FnMut() -> Result<Duration>) -> Result<()> {
    match &device.gpu {
        Some(gpu) => gpu.warm_up(run),
        None => run().map(drop),
    }
}

impl Method {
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
    fn of(runs: usize, run: impl FnMut() -> Result<Duration>) -> Result<Self> {
        let last =
            runs.checked_sub(1).ok_or_else(|| Error::Input("a measurement needs at least one repetition".into()))?;
        let mut times: Vec<_> = repeat_with(run).take(runs).collect::<Result<_>>()?;
        times.sort();
        let median = (times[last / 2] + times[last.div_ceil(2)]) / 2;
        Ok(Self { median, fastest: times[0], slowest: times[last], profile: Vec::new(), experts: None })
    }

    fn between(self, before: Option<ExpertCounts>, after: Option<ExpertCounts>) -> Self {
        Self { experts: after.zip(before).map(|(after, before)| after - before), ..self }
    }
}
