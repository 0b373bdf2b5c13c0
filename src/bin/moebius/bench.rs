//! `moebius bench`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::HumanBytes;
use moebius::bench::{self, Measurement, Method, MoeStack, OpTime};
use moebius::{Device, LoadOptions, Memory, ModelFile, ReplyOptions};
use serde_json::{Value, json};

use crate::Result;
use crate::setup::{ModelName, Sampling, Setup, load};
use crate::terminal::{say, streamed, with_progress};

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelName,
    /// Lengths of the prompts to time; 0 skips them
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "512")]
    prompt: Vec<usize>,
    /// Tokens to generate; 0 skips that [default: 128, or 64 at a depth]
    #[arg(long, value_name = "N")]
    decode: Option<usize>,
    /// Tokens in the context before decoding
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Replies that are generated at once; the rate is their total
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=8))]
    sequences: Vec<usize>,
    /// Also time the first token after N more tokens of prompt, at each depth
    #[arg(long, value_name = "N")]
    turn: Option<NonZeroUsize>,
    /// Time only the MoE layers, in windows of these sizes
    #[arg(long, value_name = "N,…", value_delimiter = ',', conflicts_with_all = ["prompt", "decode", "depth", "sequences", "turn"])]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MoeStack::MAX_TOKENS as u64))]
    moe: Vec<usize>,
    /// Timed runs, of which the median counts [default: 3, or 101 with --moe]
    #[arg(short, long, value_name = "N")]
    repetitions: Option<NonZeroUsize>,
    /// List each op's time, dispatches and share of the bandwidth
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Use the WGSL files in this folder instead of the built-in ones
    #[arg(long, value_name = "DIR")]
    shaders: Option<PathBuf>,
    #[command(flatten)]
    sampling: Sampling,
}

impl Bench {
    pub fn execute(self, setup: &Setup) -> Result {
        let sampling = self.sampling.options()?;
        let (device, file) = setup.open(&self.model)?;
        let options = LoadOptions { shaders: self.shaders.clone(), ..setup.options_for(&sampling) };
        let mut report = Report { is_json: self.json, bandwidth: None, facts: json!({}), results: Vec::new() };
        report.text("model", &file.path().display().to_string())?;
        report.text("device", &device.to_string())?;
        if self.profile {
            report.bandwidth(device.bandwidth()?)?;
        }
        let memory = if self.moe.is_empty() {
            self.time_model(file, &device, &options, &sampling, &mut report)?
        } else {
            self.time_moe(&file, &device, &options, &mut report)?
        };
        report.finish(memory)
    }

    fn time_model(
        &self,
        file: ModelFile,
        device: &Device,
        options: &LoadOptions,
        sampling: &ReplyOptions,
        report: &mut Report,
    ) -> Result<Option<Memory>> {
        let start = Instant::now();
        let model = load(file, device, options)?;
        report.time("load", start.elapsed())?;
        let mut bench = bench::Bench::new(&model, sampling)?;
        let cold = bench.first_token()?;
        report.time("first_token", cold)?;
        if device.adapter().is_some() {
            report.time("shaders", cold.saturating_sub(bench.first_token()?))?;
        }

        let method = self.method(3);
        for &tokens in self.prompt.iter().filter(|&&tokens| tokens > 0) {
            report.result("prompt", tokens, 0, 1, &bench.prompt(tokens, method)?)?;
        }
        for &depth in &self.depth {
            let tokens = self.decode.unwrap_or(if depth == 0 { 128 } else { 64 });
            for &sequences in self.sequences.iter().filter(|_| tokens > 0) {
                report.result("decode", tokens, depth, sequences, &bench.decode(tokens, depth, sequences, method)?)?;
            }
            if let Some(tokens) = self.turn.map(NonZeroUsize::get) {
                report.result("turn", tokens, depth, 1, &bench.next_turn(tokens, depth, method)?)?;
            }
        }
        Ok(model.memory())
    }

    fn time_moe(
        &self,
        file: &ModelFile,
        device: &Device,
        options: &LoadOptions,
        report: &mut Report,
    ) -> Result<Option<Memory>> {
        let start = Instant::now();
        let mut stack = with_progress(|progress| MoeStack::load(file, device, options, progress))?;
        report.time("load", start.elapsed())?;
        for &tokens in &self.moe {
            report.result("moe", tokens, 0, 1, &stack.time(tokens, self.method(101))?)?;
        }
        Ok(stack.memory())
    }

    fn method(&self, repetitions: usize) -> Method {
        Method { repetitions: self.repetitions.map_or(repetitions, NonZeroUsize::get), profile: self.profile }
    }
}

/// Prints each figure as it comes, or all of them as JSON at the end.
struct Report {
    is_json: bool,
    /// Bytes a second.
    bandwidth: Option<f64>,
    facts: Value,
    results: Vec<Value>,
}

impl Report {
    fn line(&self, label: &str, text: &str) -> Result {
        if !self.is_json {
            say!("{label:24}{text}");
        }
        Ok(())
    }

    fn text(&mut self, name: &str, text: &str) -> Result {
        self.facts[name] = text.into();
        self.line(name, text)
    }

    fn time(&mut self, name: &str, time: Duration) -> Result {
        self.facts[format!("{name}_ms")] = milliseconds(time).into();
        self.line(&name.replace('_', " "), &format!("{:.0} ms", milliseconds(time)))
    }

    fn bandwidth(&mut self, bandwidth: Option<f64>) -> Result {
        self.bandwidth = bandwidth;
        let Some(bandwidth) = bandwidth else { return Ok(()) };
        self.facts["bandwidth_gb_per_s"] = (bandwidth / 1e9).into();
        self.line("bandwidth", &format!("{:.1} GB/s", bandwidth / 1e9))
    }

    fn result(&mut self, test: &str, tokens: usize, depth: usize, sequences: usize, measured: &Measurement) -> Result {
        let times = [measured.median, measured.fastest, measured.slowest];
        let [median, fastest, slowest] = times.map(milliseconds);
        let [rate, highest, lowest] = times.map(|time| (sequences * tokens) as f64 / time.as_secs_f64());
        let size = if sequences > 1 { format!("{sequences} × {tokens}") } else { tokens.to_string() };
        let label = if depth > 0 { format!("{test} {size} at {depth}") } else { format!("{test} {size}") };
        let figures = match test {
            "moe" | "turn" => format!("{median:.3} ms ({fastest:.3} to {slowest:.3})"),
            _ => format!("{rate:.1} tokens/s ({lowest:.1} to {highest:.1}), {:.3} ms a token", 1e3 / rate),
        };
        self.line(&label, &figures)?;
        let mut result = json!({
            "test": test, "tokens": tokens, "depth": depth, "sequences": sequences, "tokens_per_s": rate,
            "median_ms": median, "fastest_ms": fastest, "slowest_ms": slowest,
        });
        if let Some(counts) = measured.experts {
            self.line("  experts, in all runs", &streamed(counts))?;
            result["experts"] = json!({
                "hit_rate": counts.hit_rate(), "hits": counts.hits, "misses": counts.misses,
                "bytes_read": counts.bytes_read, "stalled_ms": milliseconds(counts.stalled),
            });
        }
        if !measured.profile.is_empty() {
            result["profile"] = self.profile(&measured.profile)?;
        }
        self.results.push(result);
        Ok(())
    }

    fn profile(&self, ops: &[OpTime]) -> Result<Value> {
        let rows = ops.iter().map(|op| (op.name, op.time, op.dispatches, op.bytes));
        let total = rows.clone().fold(("total", Duration::ZERO, 0.0, 0.0), |sum, (_, time, dispatches, bytes)| {
            (sum.0, sum.1 + time, sum.2 + dispatches, sum.3 + bytes)
        });
        self.line("  one window", "        µs   time  dispatches    µs each      GB/s  bandwidth")?;
        let describe = |(name, time, dispatches, bytes): (&str, Duration, f64, f64)| {
            let (microseconds, rate) = (time.as_secs_f64() * 1e6, bytes / time.as_secs_f64());
            let share = self.bandwidth.map(|bandwidth| rate / bandwidth);
            let figures = format!(
                "{microseconds:10.1} {:5.1}% {dispatches:11} {:10.2} {:9.1} {:>10}",
                100.0 * time.div_duration_f64(total.1),
                microseconds / dispatches,
                rate / 1e9,
                share.map_or(String::new(), |share| format!("{:.1}%", 100.0 * share)),
            );
            self.line(&format!("  {name}"), &figures)?;
            Ok(json!({
                "op": name, "us": microseconds, "dispatches": dispatches, "bytes": bytes,
                "gb_per_s": rate / 1e9, "bandwidth_share": share,
            }))
        };
        rows.chain([total]).map(describe).collect()
    }

    fn finish(mut self, memory: Option<Memory>) -> Result {
        if let Some(memory @ Memory { weights, experts, state, scratch }) = memory {
            self.facts["gpu_memory_bytes"] = json!(memory);
            let cache = if experts > 0 { format!("{} of expert cache, ", HumanBytes(experts)) } else { String::new() };
            let [weights, state, scratch] = [weights, state, scratch].map(HumanBytes);
            self.line("GPU memory", &format!("{weights} of weights, {cache}{state} of state, {scratch} of scratch"))?;
        }
        if self.is_json {
            self.facts["results"] = self.results.into();
            say!("{}", self.facts);
        }
        Ok(())
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
