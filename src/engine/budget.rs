//! Decides how much GPU memory a model may take, and how that is divided.

use std::fmt;

use bytesize::ByteSize;

use super::{ExpertCache, LoadOptions};
use crate::experts::Footprint;
use crate::gpu::{Pool, Room, StateSize};
use crate::{Error, Result};

/// Wiring more of the RAM has crashed whole Macs.
const RAM_PERCENT: u64 = 60;
/// For windows and short chunks, and for the longest chunks.
const LEAST_SCRATCH: u64 = 64 << 20;
const MOST_SCRATCH: u64 = 1 << 30;
/// Experts stay resident only if that leaves room for a chat this long, unless a context is asked for.
const USUAL_CONTEXT: usize = 32_768;

/// How a model uses a GPU's memory, in bytes. It displays as one line for the user.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The most that the model takes, states and scratch included.
    pub budget: u64,
    /// Why the budget is no larger.
    pub bound: Bound,
    /// The weights that are always resident: all but the routed experts.
    pub weights: u64,
    /// The routed experts.
    pub experts: u64,
    /// The most of them on the GPU at a time, if they are streamed from the file. It gives way to long chats.
    pub expert_cache: Option<u64>,
    /// The most tokens in a chat.
    pub context: usize,
    /// Whether that is less than the model was trained for, because no more fits.
    pub is_context_cut: bool,
    /// The part of the weights that is a draft block's.
    pub(super) draft_block: u64,
    /// The most that the states of running replies may take.
    pub(super) state_room: u64,
}

/// What sets a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// [`LoadOptions::memory`]
    Requested,
    /// What the driver allows this process.
    Gpu,
    /// 60 % of the RAM, which the GPU shares.
    ShareOfRam,
    /// The RAM that other programs leave.
    FreeRam,
    /// Nothing: the system does not tell.
    Unknown,
}

/// What a model asks of a GPU.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub footprint: Footprint,
    pub state: StateSize,
    pub draft_block: u64,
    /// What was asked for, or else what the model was trained for.
    pub context: usize,
}

/// What is left of a pool for the system, the driver and this program's own heap.
pub(super) fn headroom(pool: Pool) -> u64 {
    (pool.total / 16).min(1 << 30)
}

fn budget(room: Room, requested: Option<u64>) -> (u64, Bound) {
    let spare = |pool: Pool| pool.free.saturating_sub(headroom(pool));
    let gpu = room.gpu.map(|gpu| (spare(gpu), Bound::Gpu));
    let others = match requested {
        // The user may know better than these defaults, but not than the hardware.
        Some(bytes) => [Some((bytes, Bound::Requested)), room.ram.map(|ram| (ram.total - headroom(ram), Bound::Gpu))],
        None => [
            room.ram.map(|ram| (ram.total / 100 * RAM_PERCENT, Bound::ShareOfRam)),
            room.ram.map(|ram| (spare(ram), Bound::FreeRam)),
        ],
    };
    others.into_iter().chain([gpu]).flatten().min_by_key(|&(bytes, _)| bytes).unwrap_or((u64::MAX, Bound::Unknown))
}

impl MemoryPlan {
    pub(super) fn new(room: Room, needs: Needs, options: &LoadOptions) -> Result<Self> {
        let Needs { footprint: Footprint { experts, others, least }, state, draft_block, context } = needs;
        let (budget, bound) = budget(room, options.memory);
        let weights = others + draft_block;
        let requested = options.expert_cache.map(|cache| cache.bytes(experts, least)).transpose()?;

        let shortest = options.context.unwrap_or(1);
        let addressable = state.longest(u64::MAX, context);
        if addressable < shortest {
            let cause = format!("this GPU's bindings hold a context of {addressable} tokens, not {shortest}");
            return Err(Error::OutOfMemory(cause));
        }
        let needed = (weights + least + LEAST_SCRATCH).saturating_add(state.bytes([shortest]));
        if budget < needed {
            let chat = options.context.map_or(String::new(), |tokens| format!(" with a context of {tokens} tokens"));
            let (needed, budget) = (needed.div_ceil(1 << 20), budget >> 20);
            let cause =
                format!("the model needs at least {needed} MiB{chat}, but the budget is {budget} MiB ({bound})");
            return Err(Error::OutOfMemory(cause));
        }

        let scratch = ((weights + experts) / 8).clamp(LEAST_SCRATCH, MOST_SCRATCH);
        let usual = state.bytes([options.context.unwrap_or(addressable.min(USUAL_CONTEXT))]);
        let fits = (weights + experts + scratch).saturating_add(usual) <= budget;
        let spare = budget - weights - LEAST_SCRATCH;
        let expert_cache = (requested.is_some() || !fits && least < experts)
            .then(|| requested.unwrap_or(experts).min(experts).min(spare - state.bytes([1])));
        let state_room = spare - if expert_cache.is_some() { least } else { experts };
        let longest = state.longest(state_room, context);
        Ok(Self {
            budget,
            bound,
            weights,
            experts,
            expert_cache,
            context: longest,
            is_context_cut: longest < context,
            draft_block,
            state_room,
        })
    }
}

impl ExpertCache {
    fn bytes(self, experts: u64, least: u64) -> Result<u64> {
        let bytes = match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent @ 0.0..=100.0) => (experts as f64 * percent / 100.0).ceil() as u64,
            Self::Percent(percent) => {
                return Err(Error::Input(format!("the expert cache must be 0 to 100 %, but is {percent} %")));
            }
        };
        if bytes < least {
            let (size, unit) = if least < 10 << 20 { (1 << 10, "KiB") } else { (1 << 20, "MiB") };
            let (least, percent) = (least.div_ceil(size), (1000 * least).div_ceil(experts) as f64 / 10.0);
            let given = ByteSize(bytes);
            let cause = format!("the expert cache must be at least {least} {unit} or {percent} %, but is {given}");
            return Err(Error::Input(cause));
        }
        Ok(bytes)
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bound {
            Bound::Unknown => write!(f, "no known limit")?,
            bound => write!(f, "up to {} ({bound})", ByteSize(self.budget))?,
        }
        match self.expert_cache {
            None => write!(f, "; all {} of weights are resident", ByteSize(self.weights + self.experts))?,
            Some(cache) => {
                let (percent, all) = (100.0 * cache as f64 / self.experts as f64, ByteSize(self.experts));
                write!(f, "; {all} of experts stream through a cache of {} ({percent:.0} %)", ByteSize(cache))?;
            }
        }
        if self.is_context_cut {
            write!(f, "; a chat can have {} tokens", self.context)?;
        }
        Ok(())
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => f.write_str("as requested"),
            Self::Gpu => f.write_str("what the GPU allows"),
            Self::ShareOfRam => write!(f, "{RAM_PERCENT} % of RAM"),
            Self::FreeRam => f.write_str("what is free now"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}
