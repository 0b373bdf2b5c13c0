//! Threads that read experts, in pieces, so that even one expert is read by many at once.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_deque::{Injector, Steal};

use super::source::Source;
use super::{Disturbance, Layer};
use crate::{Error, Result};

/// How often a wait for reads looks at whatever else it waits for.
const GLANCE: Duration = Duration::from_micros(200);

/// Memory that reads land in.
pub trait Sink: Send + Sync {
    /// Has `read` fill these bytes.
    ///
    /// # Safety
    /// Nothing else may use them meanwhile.
    unsafe fn fill(&self, range: Range<usize>, read: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()>;
}

/// One part of an expert, and where it goes.
pub struct Transfer {
    pub part: usize,
    pub sink: Arc<dyn Sink>,
    pub offset: usize,
}

/// What serves the reads.
#[derive(Clone, Copy, Debug)]
pub struct Medium {
    pub threads: usize,
    /// The most bytes in one call.
    pub piece: usize,
    /// How long a thread without work stays awake.
    pub spin: Duration,
    pub uncached: bool,
}

impl Medium {
    /// For a GPU that shares the system's memory, where the page cache would hold everything twice.
    pub const DISK: Self = Self { threads: 8, piece: 1 << 20, spin: Duration::ZERO, uncached: true };

    /// For a GPU with memory of its own, to which the page cache is a second tier. A read from there takes no longer
    /// than waking a thread, so threads stay awake between misses if there are cores to spare.
    pub fn page_cache() -> Self {
        match thread::available_parallelism().map_or(1, usize::from) {
            ..8 => Self { uncached: false, ..Self::DISK },
            cores => {
                Self { threads: (cores - 3).min(13), piece: 64 << 10, spin: Duration::from_millis(1), uncached: false }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    Needed,
    /// Waits for all that is needed.
    Guessed,
}

/// The reading of one expert.
pub struct Read {
    layer: usize,
    expert: usize,
    transfers: Vec<Transfer>,
    /// Each with its index in `transfers`, and its bytes of that part.
    pieces: Vec<(usize, Range<usize>)>,
    claimed: AtomicUsize,
    unfinished: AtomicUsize,
    failure: Mutex<Option<Error>>,
}

impl Read {
    /// Whether its memory is no longer written to.
    pub fn is_over(&self) -> bool {
        self.unfinished.load(Acquire) == 0
    }

    /// Drops it unless it has begun, and says whether it did.
    pub fn cancel(&self) -> bool {
        let is_cancelled = self.claimed.compare_exchange(0, self.pieces.len(), Relaxed, Relaxed).is_ok();
        if is_cancelled {
            self.unfinished.store(0, Release);
        }
        is_cancelled
    }

    /// Of a read that is over. A failure is given once.
    pub fn outcome(&self) -> Result<()> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

pub struct Reader {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    source: Source,
    /// `[layer][part]`
    part_bytes: Vec<Vec<usize>>,
    medium: Medium,
    /// By [`Urgency`]. A read is queued once for each piece.
    queues: [Injector<Arc<Read>>; 2],
    bytes_read: AtomicU64,
    finished: (Mutex<()>, Condvar),
    is_closed: AtomicBool,
}

impl Reader {
    pub fn open(layers: &[Layer], medium: Medium, disturbance: Option<Disturbance>) -> Result<Self> {
        let shared = Arc::new(Shared {
            source: Source::open(layers, medium.uncached, disturbance)?,
            part_bytes: layers.iter().map(Layer::part_bytes).collect(),
            medium,
            queues: Default::default(),
            bytes_read: AtomicU64::new(0),
            finished: Default::default(),
            is_closed: AtomicBool::new(false),
        });
        let mut reader = Self { shared, threads: Vec::new() };
        for _ in 0..medium.threads {
            let shared = reader.shared.clone();
            let spawned = thread::Builder::new().name("moebius-read".into()).spawn(move || shared.serve());
            reader.threads.push(spawned.map_err(|error| Error::Input(format!("cannot start a thread: {error}")))?);
        }
        Ok(reader)
    }

    /// Starts reading parts of an expert.
    ///
    /// # Safety
    /// Nothing else may use the bytes that they go to until the read is over.
    pub unsafe fn start(&self, layer: usize, expert: usize, transfers: Vec<Transfer>, urgency: Urgency) -> Arc<Read> {
        let mut pieces = Vec::new();
        for (index, transfer) in transfers.iter().enumerate() {
            let size = self.shared.part_bytes[layer][transfer.part];
            let each = size.div_ceil(size.div_ceil(self.shared.medium.piece)).next_multiple_of(64);
            pieces.extend((0..size).step_by(each).map(|start| (index, start..size.min(start + each))));
        }
        let (claimed, unfinished) = (AtomicUsize::new(0), AtomicUsize::new(pieces.len()));
        let read = Arc::new(Read { layer, expert, transfers, pieces, claimed, unfinished, failure: Mutex::default() });
        self.queue(&read, urgency);
        read
    }

    /// Makes a guess needed.
    pub fn hurry(&self, read: &Arc<Read>) {
        self.queue(read, Urgency::Needed);
    }

    fn queue(&self, read: &Arc<Read>, urgency: Urgency) {
        for _ in read.claimed.load(Relaxed)..read.pieces.len() {
            self.shared.queues[urgency as usize].push(read.clone());
        }
        self.threads.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Asks `is_ready` whenever a read ends, and at short intervals, until it is.
    pub fn wait_until(&self, mut is_ready: impl FnMut() -> bool) {
        if self.spin_until(&mut is_ready) {
            return;
        }
        let (lock, finished) = &self.shared.finished;
        let mut guard = lock.lock().unwrap_or_else(PoisonError::into_inner);
        while !is_ready() {
            guard = finished.wait_timeout(guard, GLANCE).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Asks `is_ready` for as long as this medium's threads stay awake.
    pub fn spin_until(&self, mut is_ready: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        while start.elapsed() < self.shared.medium.spin {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    pub fn bytes_read(&self) -> u64 {
        self.shared.bytes_read.load(Relaxed)
    }

    /// Fails if a file has changed or is gone.
    pub fn check(&self) -> Result<()> {
        self.shared.source.check()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    fn serve(&self) {
        let mut worked: Option<Instant> = None;
        while !self.is_closed.load(Relaxed) {
            match self.queues.iter().map(Injector::steal).find(|stolen| !stolen.is_empty()) {
                Some(Steal::Success(read)) => {
                    self.read_piece(&read);
                    worked = Some(Instant::now());
                }
                None if worked.is_none_or(|worked| worked.elapsed() >= self.medium.spin) => thread::park(),
                // Rarely enough to leave the core to a thread that shares it.
                _ => (0..16).for_each(|_| std::hint::spin_loop()),
            }
        }
    }

    fn read_piece(&self, read: &Read) {
        let Some((index, bytes)) = read.pieces.get(read.claimed.fetch_add(1, Relaxed)) else { return };
        let Transfer { part, sink, offset } = &read.transfers[*index];
        let start = read.expert * self.part_bytes[read.layer][*part] + bytes.start;
        let mut fill = |out: &mut [u8]| self.source.read(read.layer, *part, start, out);
        // SAFETY: the caller of `start` set these bytes aside, and each piece is claimed once.
        match unsafe { sink.fill(offset + bytes.start..offset + bytes.end, &mut fill) } {
            Ok(()) => _ = self.bytes_read.fetch_add(bytes.len() as u64, Relaxed),
            Err(error) => *read.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error),
        }
        if read.unfinished.fetch_sub(1, AcqRel) == 1 {
            drop(self.finished.0.lock());
            self.finished.1.notify_all();
        }
    }
}
