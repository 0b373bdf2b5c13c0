//! Runs windows and chunks on an arena that holds only some of the experts.

mod reads;
mod size;
mod sweep;
mod window;

use std::time::{Duration, Instant};

use super::Gpu;
use super::cap::within;
use super::memory::{Arena, ExpertBuffers, PADDING, Readback};
use super::submitter::Submitter;
use crate::experts::{Cache, Division, ExpertCounts, Layer, Medium, Reader, Streaming};
use crate::{Error, Result};
use reads::Pending;
use sweep::Trays;

/// How often the usage profile is saved while a model runs.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

pub struct Streamer {
    gpu: Gpu,
    settings: Streaming,
    guarded: bool,
    layers: Vec<Layer>,
    cache: Cache,
    reader: Reader,
    /// Reads into the arena that the cache has not been told the end of.
    pending: Vec<Pending>,
    /// `[layer][expert]`: the slot map as the latest submission sees it.
    published: Vec<Vec<u32>>,
    trays: Trays,
    spare_reports: Vec<Readback>,
    /// The recent share of layers that needed a read.
    trouble: f32,
    /// What the arena was last asked to keep within.
    limit: u64,
    /// The least arena that runs.
    least: u64,
    /// The room that the arena was last fitted to.
    fitted: u64,
    /// Without `bytes_read`, which the reader counts.
    counts: ExpertCounts,
    bytes_warmed: u64,
    /// Since when the usage has changed without being saved.
    unsaved: Option<Instant>,
    /// Whether the file was ever seen changed, after which no expert in the arena can be trusted.
    is_spoilt: bool,
}

impl Gpu {
    /// How experts are read for this GPU.
    pub fn medium(&self) -> Medium {
        if self.shares_memory() { Medium::DISK } else { Medium::page_cache() }
    }
}

impl Streamer {
    /// Checks the settings against the executor's `cap` and the `others` bytes that it will need. Allocates nothing.
    pub fn new(
        gpu: &Gpu,
        layers: Vec<Layer>,
        settings: &Streaming,
        cap: u64,
        others: u64,
        guarded: bool,
    ) -> Result<Self> {
        let least = Division::new(&layers, 0, usize::MAX).least_bytes();
        if settings.arena < least {
            return Err(Error::Input(format!("the experts need at least {least} bytes, not {}", settings.arena)));
        }
        let whole = layers.iter().map(|layer| (layer.experts * layer.expert_bytes()) as u64).sum();
        let settings = Streaming { arena: settings.arena.min(whole), ..settings.clone() };
        let arena = settings.arena.min(within(cap, others, least)?);
        let division = Division::new(&layers, arena, gpu.target.binding_limit - PADDING);
        if settings.bonus.is_some_and(|bonus| !(0.0..=1e6).contains(&bonus)) {
            return Err(Error::Input("the bonus for resident experts must be from 0 to 1000000".into()));
        }
        let mut cache = Cache::new(&layers, division);
        if let Some(path) = &settings.profile
            && let Err(error) = cache.usage.load(path)
        {
            log::debug!("{} was not read: {error}", path.display());
        }
        Ok(Self {
            gpu: gpu.clone(),
            guarded,
            reader: Reader::open(&layers, gpu.medium(), settings.disturbance.clone())?,
            pending: Vec::new(),
            published: vec![Vec::new(); layers.len()],
            trays: Trays::new(gpu, &layers, arena),
            spare_reports: Vec::new(),
            // As after one miss, so that a cold arena does not begin with the longest segments.
            trouble: window::TROUBLE_SPAN.recip(),
            limit: u64::MAX,
            least,
            fitted: arena,
            counts: ExpertCounts::default(),
            bytes_warmed: 0,
            unsaved: None,
            is_spoilt: false,
            settings,
            cache,
            layers,
        })
    }

    pub fn counts(&self) -> ExpertCounts {
        ExpertCounts { bytes_read: self.reader.bytes_read() - self.bytes_warmed, ..self.counts }
    }

    pub fn has(&self, layer: usize, expert: usize) -> bool {
        self.cache.has(layer, expert)
    }

    /// Submits a whole window or chunk, which takes until its last layer has its experts.
    pub fn run(&mut self, submitter: &mut Submitter) -> Result<()> {
        // Otherwise the window before has just checked.
        if submitter.was_idle {
            self.check_files()?;
        }
        let ran = if submitter.run.is_chunk() { self.run_chunk(submitter) } else { self.run_window(submitter) };
        if ran.is_err() {
            // Leaves nothing under way, so that the next window starts afresh.
            self.pending.retain(|pending| !pending.abandon(&mut self.cache));
            _ = self.drain();
            let halt = &arena(&submitter.executor.buffers.experts).halt;
            self.gpu.queue.write_buffer(halt, 0, &vec![0; halt.size() as usize]);
            _ = self.gpu.finish();
        }
        if self.unsaved.get_or_insert_with(Instant::now).elapsed() > SAVE_INTERVAL {
            self.save_usage();
        }
        self.check_files().and(ran)
    }

    fn check_files(&mut self) -> Result<()> {
        let checked = self.reader.check();
        match (&checked, self.layers[0].parts[0].origin()) {
            (Err(Error::Model { .. }), _) => self.is_spoilt = true,
            (Ok(()), Some((origin, _))) if self.is_spoilt => return Err(origin.changed()),
            _ => {}
        }
        checked
    }

    fn save_usage(&mut self) {
        if let (Some(_), Some(path)) = (self.unsaved.take(), &self.settings.profile)
            && let Err(error) = self.cache.usage.save(path)
        {
            log::warn!("{} was not saved: {error}", path.display());
        }
    }

    /// A buffer of at least `size` to read what was routed.
    fn report(&mut self, size: usize) -> Result<Readback> {
        match self.spare_reports.pop() {
            Some(spare) if spare.buffer.size() as usize >= size => Ok(spare),
            _ => Readback::new(&self.gpu, size),
        }
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        self.save_usage();
    }
}

fn arena(buffers: &ExpertBuffers) -> &Arena {
    buffers.arena.as_ref().expect("an executor that streams has one")
}
