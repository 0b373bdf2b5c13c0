//! What the engine asks of a device: run windows of tokens through a graph.

use std::time::{Duration, Instant};

use crate::Result;
use crate::experts::{ExpertCounts, ExpertMap};

/// The most tokens that run together. Each gets the same bits as it would alone.
pub const MAX_WINDOW: usize = 8;
/// The most sequences that an executor holds state for.
pub const MAX_SEQUENCES: usize = 8;
/// The most tokens at the end of a chunk whose taps the host gets.
pub const TAPPED_TOKENS: usize = 256;

/// How a token is drawn from the logits.
///
/// The logits are divided by the temperature. Top-k applies first, then top-p to what is left, then min-p.
/// Tokens that tie at a cutoff all stay. The draw is a function of the seed and the position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 always picks the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities reach this sum; 1 keeps all.
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the likeliest; 0 keeps all.
    pub min_p: f32,
    /// The same seed gives the same text.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// The keys of the draw at `position`. Token i's random bits are `scramble(scramble(i ^ first) + second)`.
    pub(crate) fn keys(&self, position: usize) -> [u32; 2] {
        let first = scramble(self.seed as u32 ^ scramble(position as u32));
        [first, scramble(((self.seed >> 32) as u32).wrapping_add(first))]
    }

    /// Draws at position `to` as this does at `from`.
    pub(crate) fn moved(self, from: usize, to: usize) -> Self {
        Self { seed: self.seed ^ u64::from(scramble(from as u32) ^ scramble(to as u32)), ..self }
    }
}

/// A bijection in which each bit of `x` affects every bit of the result.
#[inline]
pub(crate) fn scramble(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Id {
    /// Below the vocabulary's size.
    Known(u32),
    /// What this token of the previous window sampled, which the host need not have seen yet.
    Sampled(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub id: Id,
    /// Below [`MAX_SEQUENCES`].
    pub sequence: usize,
    /// The sequence's next position, or 0 to start it anew. If the graph can rewind, any earlier one too.
    pub position: usize,
    pub sampling: Sampling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Want {
    /// Only the state: the graph's head is skipped.
    Nothing,
    Samples,
    /// The graph's output.
    Values,
}

#[derive(Clone, Debug)]
pub struct Window {
    /// 1 to [`MAX_WINDOW`]. A sequence's tokens are adjacent, at consecutive positions.
    ///
    /// More, up to [`Executor::window_size`], make a *chunk*. It has one sequence, and only its last token samples.
    pub tokens: Vec<Token>,
    pub want: Want,
    /// `[token][caller feeds]`; empty for a whole model.
    pub input: Vec<f32>,
}

/// Holds whatever the window wanted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// Per token; `None` where the logits hold NaN or infinity, and [`Id::Sampled`] then reads 0. Also `None` for
    /// all of a chunk but its last token.
    pub samples: Vec<Option<u32>>,
    /// `[token][output width]`
    pub values: Vec<f32>,
    /// `[token][tap width]`, for the last [`TAPPED_TOKENS`], if the graph has a tap.
    pub taps: Vec<f32>,
}

/// One dispatch, or one op on the CPU.
#[derive(Clone, Debug)]
pub struct Timing {
    pub name: &'static str,
    pub time: Duration,
    /// Weights and state read.
    pub bytes: usize,
}

pub trait Executor: Send {
    /// Queues a window behind those already queued, so that the next can be encoded while one runs.
    fn submit(&mut self, window: Window) -> Result<()>;

    /// How many of a sequence's `waiting` tokens, from `position` on, the next window should take.
    fn window_size(&mut self, _position: usize, waiting: usize, _want: Want) -> usize {
        waiting.min(MAX_WINDOW)
    }

    /// The output of the oldest window that has not been waited for.
    fn wait(&mut self) -> Result<Output>;

    /// Frees a sequence's cache for others.
    fn release(&mut self, sequence: usize);

    /// Runs a window alone and times each step of it.
    fn profile(&mut self, window: Window) -> Result<Vec<Timing>>;

    /// Since it was made; `None` unless it streams experts.
    fn expert_counts(&self) -> Option<ExpertCounts> {
        None
    }

    /// Waits for the queued windows to run. Empty if the executor does not keep it.
    fn expert_map(&mut self) -> Result<ExpertMap> {
        Ok(ExpertMap::default())
    }

    /// Shrinks or grows the arena of streamed experts now, to at most `bytes`, but no further than it needs to run
    /// and than its settings allow.
    fn limit_experts(&mut self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, window: Window) -> Result<Output> {
        self.submit(window)?;
        self.wait()
    }

    /// Runs a window alone; the wall clock from its submission until it is done.
    fn time(&mut self, window: Window) -> Result<Duration> {
        let start = Instant::now();
        self.run(window)?;
        Ok(start.elapsed())
    }
}

/// The state of a sequence at one moment, which its executor holds until it is told to forget it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Snapshot(pub(crate) u64);

/// Keeps and brings back the states of sequences. Every call takes effect after the windows already queued.
pub trait Snapshots {
    /// `length` is the sequence's next position. The sequence may go on, but not go back before that.
    fn save(&mut self, sequence: usize, length: usize) -> Result<Snapshot>;

    /// Sets a sequence to the state after `ids`: those that were saved or, if the graph can rewind, their start.
    /// The sequence must have been released, unless this is its own latest snapshot.
    fn restore(&mut self, snapshot: &Snapshot, sequence: usize, ids: &[u32]) -> Result<()>;

    fn forget(&mut self, snapshot: Snapshot);

    /// The memory that the snapshots hold together.
    fn saved_bytes(&self) -> u64;

    /// Gives back what memory it can. No sequence may be in use.
    fn trim(&mut self);

    /// Equal for executors of one graph that can import each other's exports.
    fn layout(&self) -> String;

    fn export(&mut self, snapshot: &Snapshot) -> Result<Vec<u8>>;

    fn import(&mut self, length: usize, bytes: &[u8]) -> Result<Snapshot>;
}
