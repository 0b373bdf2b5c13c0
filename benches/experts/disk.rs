use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use moebius::experts::{self, Medium, Reader, Sink, Transfer, Urgency};

use super::{Model, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many experts to read, each once.
    #[arg(long, default_value_t = 600)]
    experts: usize,
}

/// Buffers that are used again and again, as an arena's slots are.
#[derive(Default)]
struct Buffers(Mutex<Vec<Vec<u8>>>);

impl Sink for Buffers {
    unsafe fn fill(
        &self,
        range: Range<usize>,
        read: &mut dyn FnMut(&mut [u8]) -> moebius::Result<()>,
    ) -> moebius::Result<()> {
        let mut buffer = self.0.lock().unwrap().pop().unwrap_or_default();
        buffer.resize(range.len(), 0);
        read(&mut buffer).map(|()| self.0.lock().unwrap().push(buffer))
    }
}

pub fn run(model: &Model, arguments: &Arguments) -> Result<()> {
    let (layers, medium, sink) = (experts::layers(&model.graph), Medium::DISK, Arc::new(Buffers::default()));
    let all =
        layers.iter().enumerate().flat_map(|(index, layer)| (0..layer.experts).map(move |expert| (index, expert)));
    let mut all: Vec<_> = all.collect();
    fastrand::shuffle(&mut all);
    let (reader, start) = (Reader::open(&layers, medium, None)?, Instant::now());
    let reads = all.into_iter().take(arguments.experts).map(|(layer, expert)| {
        let transfers = (0..layers[layer].parts.len()).map(|part| Transfer { part, sink: sink.clone(), offset: 0 });
        // SAFETY: this sink gives each piece a buffer of its own.
        unsafe { reader.start(layer, expert, transfers.collect(), Urgency::Needed) }
    });
    for read in reads.collect::<Vec<_>>().iter().rev() {
        reader.wait_until(|| read.is_over());
        read.outcome()?;
    }
    let rate = reader.bytes_read() as f64 / start.elapsed().as_secs_f64() / 1e6;
    println!("{rate:.0} MB/s, {} reads at a time of {:?} bytes", medium.threads, layers[0].part_bytes());
    Ok(())
}
