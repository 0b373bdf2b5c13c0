//! `cargo bench --bench table -- MODEL.gguf...`: the table of speeds, beside llama.cpp's where that is installed.
//!
//! Each figure comes from a process of its own, so that the two engines never share the GPU.

use std::error::Error;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use clap::Parser;
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Arguments {
    /// GGUF files
    #[arg(required = true)]
    models: Vec<PathBuf>,
    /// Lengths of prompts; 0 skips them
    #[arg(long, value_delimiter = ',', default_value = "512,4096")]
    prompt: Vec<usize>,
    /// Tokens in the context before decoding
    #[arg(long, value_delimiter = ',', default_value = "0,16384")]
    depth: Vec<usize>,
    /// Replies that are generated at once, in one more row; 1 skips it
    #[arg(long, default_value_t = 8)]
    sequences: usize,
    /// Timed runs, of which the median counts
    #[arg(short, long, default_value_t = 3)]
    repetitions: usize,
    /// More arguments for `moebius bench`, such as "--expert-cache 35%"
    #[arg(long, value_name = "ARGUMENTS", default_value = "", allow_hyphen_values = true)]
    ours: String,
    /// More arguments for llama.cpp, such as "-dev CUDA0" or "-cmoe"
    #[arg(long, value_name = "ARGUMENTS", default_value = "", allow_hyphen_values = true)]
    theirs: String,
    /// The folder with llama-bench and llama-batched-bench [default: the PATH]
    #[arg(long, value_name = "DIR")]
    llama: Option<PathBuf>,
    /// The program to time
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_moebius"))]
    moebius: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy)]
enum Test {
    Prompt(usize),
    Decode {
        tokens: usize,
        depth: usize,
    },
    /// Of 128 tokens each.
    Replies(usize),
}

/// Tokens a second, and what they were measured on if the report says.
struct Figure {
    rate: f64,
    device: Option<String>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let decode = |&depth| Test::Decode { tokens: if depth == 0 { 128 } else { 64 }, depth };
    let prompts = arguments.prompt.iter().filter(|&&tokens| tokens > 0).map(|&tokens| Test::Prompt(tokens));
    let replies = (arguments.sequences > 1).then_some(Test::Replies(arguments.sequences));
    let tests: Vec<_> = arguments.depth.iter().map(decode).chain(replies).chain(prompts).collect();

    println!("| model | tokens a second | moebius | llama.cpp | ratio |\n|---|---|---|---|---|");
    let (mut notes, mut status) = (Vec::new(), ExitCode::SUCCESS);
    for (model, &test) in arguments.models.iter().flat_map(|model| tests.iter().map(move |test| (model, test))) {
        let name = model.file_stem().unwrap_or_default().to_string_lossy();
        let results =
            [("moebius", arguments.time_ours(model, test)), ("llama.cpp", arguments.time_theirs(model, test))];
        let [ours, theirs] = results.map(|(engine, result)| {
            let note = match &result {
                Ok(figure) => figure.device.as_ref().map(|device| format!("{engine} ran on {device}.")),
                Err(cause) => Some(format!("No figure from {engine}: {cause}")),
            };
            notes.extend(note.filter(|note| !notes.contains(note)));
            result.ok().map(|figure| figure.rate)
        });
        if ours.is_none() {
            status = ExitCode::FAILURE;
        }
        let ratio = ours.zip(theirs).map_or(String::new(), |(ours, theirs)| format!("{:.2}", ours / theirs));
        let [ours, theirs] = [ours, theirs].map(|rate| rate.map_or("–".into(), |rate| format!("{rate:.1}")));
        println!("| {name} | {} | {ours} | {theirs} | {ratio} |", test.label());
    }
    println!("\n{}", notes.join("\n"));
    status
}

impl Test {
    fn label(self) -> String {
        match self {
            Self::Prompt(tokens) => format!("a prompt of {tokens}"),
            Self::Decode { depth: 0, .. } => "decoding".into(),
            Self::Decode { depth, .. } => format!("decoding, {depth} deep"),
            Self::Replies(count) => format!("{count} replies in all"),
        }
    }
}

impl Arguments {
    fn time_ours(&self, model: &Path, test: Test) -> Result<Figure> {
        let sizes = match test {
            Test::Prompt(tokens) => format!("--prompt {tokens} --decode 0"),
            Test::Decode { tokens, depth } => format!("--prompt 0 --decode {tokens} --depth {depth}"),
            Test::Replies(count) => format!("--prompt 0 --decode 128 --sequences {count}"),
        };
        let words = format!("--json --draft off -r {} {sizes} {}", self.repetitions, self.ours);
        let report: Value = serde_json::from_str(&output(&self.moebius, "bench", model, &words)?)?;
        let (result, device) = (&report["results"][0], text(&report["device"]));
        let device = if result["experts"].is_null() { device } else { format!("{device}, streaming experts") };
        Ok(Figure { rate: median([&result["tokens_per_s"]])?, device: Some(device) })
    }

    fn time_theirs(&self, model: &Path, test: Test) -> Result<Figure> {
        let run = |name: &str, sizes: String| {
            let program = self.llama.clone().unwrap_or_default().join(name);
            output(&program, "-m", model, &format!("-fa on -b 2048 -ub 2048 {sizes} {}", self.theirs))
        };
        let sizes = match test {
            Test::Prompt(tokens) => format!("-p {tokens} -n 0"),
            Test::Decode { tokens, depth } => format!("-p 0 -n {tokens} -d {depth}"),
            Test::Replies(count) => {
                // Its first pass is the warm-up.
                let passes = vec![count.to_string(); 1 + self.repetitions].join(",");
                let sizes = format!("-c {} -npp 1 -ntg 128 -npl {passes} --output-format jsonl", 256 * count);
                let lines = run("llama-batched-bench", sizes)?;
                let passes = Vec::from_iter(lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
                let rate = median(passes.iter().skip(1).map(|pass| &pass["speed_tg"]))?;
                return Ok(Figure { rate, device: None });
            }
        };
        let report: Value =
            serde_json::from_str(&run("llama-bench", format!("{sizes} -r {} -o json", self.repetitions))?)?;
        let [backends, gpu, cpu] = ["backends", "gpu_info", "cpu_info"].map(|key| text(&report[0][key]));
        let device = if gpu.is_empty() { format!("{cpu} ({} threads)", report[0]["n_threads"]) } else { gpu };
        let rate = median(report[0]["samples_ts"].as_array().into_iter().flatten())?;
        Ok(Figure { rate, device: Some(format!("{device}, with {backends}")) })
    }
}

/// Standard output, or the last line of standard error as the cause.
fn output(program: &Path, first: &str, model: &Path, words: &str) -> Result<String> {
    let mut command = Command::new(program);
    command.arg(first).arg(model).args(words.split_whitespace()).stdin(Stdio::null());
    let output = command.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!("{} is not installed.", program.display()),
        _ => format!("{}: {error}", program.display()),
    })?;
    if !output.status.success() {
        let notes = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{} ({})", notes.trim().lines().last().unwrap_or_default(), output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn median<'a>(rates: impl IntoIterator<Item = &'a Value>) -> Result<f64> {
    let mut rates: Vec<f64> = rates.into_iter().filter_map(Value::as_f64).collect();
    let last = rates.len().checked_sub(1).ok_or("its report has no rate.")?;
    rates.sort_by(f64::total_cmp);
    Ok((rates[last / 2] + rates[last.div_ceil(2)]) / 2.0)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
