//! `cargo bench`: times each stage per format, tile and window size. See docs/kernels.md.

mod graphs;
mod measure;

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Parser, ValueEnum};
use measure::Bench;
use moebius::executor::{Executor, Want};
use moebius::gguf::Gguf;
use moebius::gpu::{Choice, Gpu, GpuExecutor, Kernels, Settings, Tiles, random_window};
use moebius::graph::Graph;
use moebius::quant::Format;
use moebius::{Result, models};

#[derive(Parser)]
struct Arguments {
    /// Formats to time, or all of them.
    #[arg(long, value_delimiter = ',', value_parser = format)]
    formats: Vec<Format>,
    /// What to time.
    #[arg(long, value_delimiter = ',', default_value = "route,dense,moe,shared")]
    kinds: Vec<Kind>,
    /// Window sizes.
    #[arg(long, value_delimiter = ',', default_value = "1,2,3,4,8", value_parser = clap::value_parser!(u8).range(1..=8))]
    tokens: Vec<u8>,
    /// Times this GGUF file instead: the whole model for `dense`, or its MoE stack.
    #[arg(long)]
    model: Option<PathBuf>,
    /// Positions to cache before the timed windows.
    #[arg(long, default_value_t = 0)]
    depth: usize,
    /// Times every candidate tile, of the products whose description contains TEXT.
    #[arg(long, value_name = "TEXT", num_args = 0..=1, default_missing_value = "")]
    tiles: Option<String>,
    /// A baseline folder of shaders to pair with the current one. May be repeated.
    #[arg(long, value_name = "DIR")]
    ab: Vec<PathBuf>,
    /// The current folder of shaders, read at run time.
    #[arg(long, value_name = "DIR", default_value = "wgsl")]
    shaders: PathBuf,
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Part of an adapter's name.
    #[arg(long)]
    device: Option<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// The route kernel alone, with and without a slot map and its bonus.
    Route,
    /// A large matrix.
    Dense,
    /// MoE layers, with random routing.
    Moe,
    /// MoE layers, with all tokens on the same experts.
    Shared,
}

fn format(name: &str) -> Result<Format, String> {
    Format::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name)).ok_or("no such format".into())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Arguments::parse();
    let gpu = Gpu::open(&arguments.device.clone().map_or(Choice::Any, Choice::Named))?;
    let bandwidth = gpu.bandwidth()?;
    println!("{} ({}) reads {:.0} GB/s", gpu.info().name, gpu.info().backend, bandwidth / 1e9);
    let budget = if gpu.info().software { 8 << 20 } else { 384 << 20 };

    for &kind in &arguments.kinds {
        if kind == Kind::Route {
            measure::routes(&gpu, &arguments.shaders, &arguments.tokens, arguments.rounds.into())?;
            continue;
        }
        if let Some(path) = &arguments.model {
            let file = Gguf::open(path)?;
            let graph = if kind == Kind::Dense { models::build(&file)?.graph } else { models::moe_stack(&file)? };
            time(&gpu, bandwidth, &arguments, kind, &path.display().to_string(), &Arc::new(graph))?;
            continue;
        }
        for &format in if arguments.formats.is_empty() { &Format::ALL[..] } else { &arguments.formats } {
            let graph = if kind == Kind::Dense { graphs::dense(format, budget) } else { graphs::moe(format, budget) };
            time(&gpu, bandwidth, &arguments, kind, format.name(), &graph)?;
        }
    }
    Ok(())
}

fn time(gpu: &Gpu, bandwidth: f64, arguments: &Arguments, kind: Kind, label: &str, graph: &Arc<Graph>) -> Result<()> {
    let settings = Settings { shaders: Some(arguments.shaders.clone()), ..Default::default() };
    let mut executor = GpuExecutor::new(gpu, graph.clone(), &settings, &mut |_| {})?;
    let mut start = 0;
    while start < arguments.depth {
        let size = executor.window_size(start, arguments.depth - start, Want::Nothing);
        let mut window = random_window(graph, size, start as u64);
        window.tokens.iter_mut().for_each(|token| token.position += start);
        start += size;
        window.want = Want::Nothing;
        executor.run(window)?;
    }
    let baselines =
        arguments.ab.iter().map(|folder| (folder.clone(), Kernels::new(Some(folder.clone()), Tiles::default())));
    let mut bench = Bench {
        executor,
        graph,
        baselines: baselines.collect(),
        bandwidth,
        rounds: arguments.rounds.into(),
        depth: arguments.depth,
    };
    for tokens in
        arguments.tokens.iter().map(|&tokens| usize::from(tokens)).filter(|&tokens| kind != Kind::Shared || tokens > 1)
    {
        if let Some(filter) = &arguments.tiles {
            bench.tiles(label, tokens, filter)?;
        } else {
            bench.stages(label, tokens, kind == Kind::Shared)?;
        }
    }
    Ok(())
}
