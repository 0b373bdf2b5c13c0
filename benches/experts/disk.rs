use std::time::Instant;

use moebius::experts::{self, Medium, Reader, Transfer, Urgency};
use moebius::gpu::{Gpu, Store};

use super::{Model, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many experts a round reads. None is read twice.
    #[arg(long, default_value_t = 300)]
    experts: usize,
    /// The first also has the system provide the memory.
    #[arg(long, default_value_t = 4)]
    rounds: usize,
    /// Reads as for a GPU that shares the RAM, whatever this one does.
    #[arg(long)]
    uncached: bool,
}

pub fn run(gpu: &Gpu, model: &Model, arguments: &Arguments) -> Result<()> {
    let (layers, medium) =
        (experts::layers(&model.graph), if arguments.uncached { Medium::DISK } else { gpu.medium() });
    let all =
        layers.iter().enumerate().flat_map(|(index, layer)| (0..layer.experts).map(move |expert| (index, expert)));
    let mut all: Vec<_> = all.collect();
    fastrand::shuffle(&mut all);
    let slot_bytes = layers.iter().map(experts::Layer::expert_bytes).max().unwrap_or(0);
    let slots = (0..arguments.experts).map(|_| Store::new(gpu, "an expert", slot_bytes, false));
    let slots = slots.collect::<moebius::Result<Vec<_>>>()?;
    let reader = Reader::open(&layers, medium, None)?;
    println!("parts of {:?} bytes; {medium:?}", layers[0].part_bytes());

    for round in all.chunks(arguments.experts.max(1)).take(arguments.rounds) {
        let (start, before) = (Instant::now(), reader.bytes_read());
        let reads = round.iter().zip(&slots).map(|(&(layer, expert), slot)| {
            let sizes = layers[layer].part_bytes();
            let offset = |part| sizes[..part].iter().sum();
            let transfers = (0..sizes.len()).map(|part| Transfer { part, sink: slot.clone(), offset: offset(part) });
            // SAFETY: each expert of a round has a slot of its own, and a round ends before the next.
            unsafe { reader.start(layer, expert, transfers.collect(), Urgency::Needed) }
        });
        for read in reads.collect::<Vec<_>>().iter().rev() {
            reader.wait_until(|| read.is_over());
            read.outcome()?;
        }
        gpu.finish()?;
        println!("{:.0} MB/s", (reader.bytes_read() - before) as f64 / start.elapsed().as_secs_f64() / 1e6);
    }
    Ok(())
}
