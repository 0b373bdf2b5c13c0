//! `cargo bench --bench experts`: the measurements in docs/streaming.md.

mod disk;
mod exact;
mod policy;

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use moebius::experts::{Footprint, Streaming};
use moebius::gguf::Gguf;
use moebius::gpu::{Choice, Gpu, GpuExecutor, Settings};
use moebius::graph::Graph;
use moebius::models;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Arguments {
    /// A GGUF file.
    model: Option<PathBuf>,
    #[command(subcommand)]
    kind: Option<Kind>,
    /// Percentages of the experts to keep in the arena.
    #[arg(long, global = true, value_delimiter = ',', default_value = "25,35,50")]
    cached: Vec<u64>,
    /// Cargo passes this.
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Kind {
    /// Hit rates and perplexity over a text, a token at a time.
    Policy(policy::Arguments),
    /// Compares streamed logits with resident ones, also under delayed reads.
    Exact(exact::Arguments),
    /// Reads random experts into GPU memory as streaming does, with nothing computed.
    Disk(disk::Arguments),
}

struct Model {
    file: Gguf,
    graph: Arc<Graph>,
}

impl Model {
    fn load(&self, gpu: &Gpu, streaming: Option<Streaming>) -> Result<GpuExecutor> {
        Ok(GpuExecutor::new(gpu, self.graph.clone(), &Settings { streaming, ..Default::default() }, &mut |_| {})?)
    }

    /// With at least the least arena.
    fn streaming(&self, percent: u64) -> Streaming {
        let Footprint { experts, least, .. } = Footprint::of(&self.graph);
        Streaming::new(least.max(experts * percent / 100))
    }
}

fn main() -> Result<()> {
    let Arguments { model, kind, cached, .. } = Arguments::parse();
    // A plain `cargo bench` has no model to measure.
    let Some((model, kind)) = model.zip(kind) else { return Ok(()) };
    let file = Gguf::open(&model)?;
    let model = Model { graph: Arc::new(models::build(&file)?.graph), file };
    let gpu = Gpu::open(&Choice::Any)?;
    match kind {
        Kind::Policy(arguments) => policy::run(&gpu, &model, &cached, &arguments),
        Kind::Exact(arguments) => exact::run(&gpu, &model, &cached, &arguments),
        Kind::Disk(arguments) => disk::run(&gpu, &model, &arguments),
    }
}
