//! Keeps replies within the budget, and gives the expert cache's memory back when others need it.

use std::time::{Duration, Instant};

use super::Scheduler;
use crate::engine::budget::headroom;
use crate::gpu::{Gpu, Pool, Room, StateSize};
use crate::{Memory, Result};

/// How often the system is asked what is free, while experts stream.
const WATCH: Duration = Duration::from_secs(2);

/// What bounds a model on a GPU.
pub struct Limits {
    gpu: Gpu,
    state: StateSize,
    state_room: u64,
    /// On the expert cache: the caller's, and what the system has room for.
    requested: u64,
    affordable: u64,
    /// Whether the cache is given back until the next reply.
    is_asleep: bool,
    applied: u64,
    watched: Instant,
}

impl Limits {
    pub fn new(gpu: Gpu, state: StateSize, state_room: u64) -> Self {
        let (requested, affordable, applied) = (u64::MAX, u64::MAX, u64::MAX);
        Self { gpu, state, state_room, requested, affordable, is_asleep: false, applied, watched: Instant::now() }
    }
}

impl Scheduler<'_> {
    pub fn memory(&self) -> Option<Memory> {
        let mut memory = self.executor.gpu_memory()?;
        let block = self.predictor.as_ref().and_then(|it| it.executor.gpu_memory()).unwrap_or_default();
        memory.weights += block.weights;
        memory.state += block.state;
        memory.scratch += block.scratch;
        Some(memory)
    }

    /// Whether a prompt of this length fits beside the replies that run. One alone always does.
    pub(super) fn has_room_for(&self, prompt: usize) -> bool {
        let lengths = self.running.iter().map(|(_, job)| job.ids.len()).chain([prompt]);
        self.running.is_empty() || self.limits.as_ref().is_none_or(|it| it.state.bytes(lengths) <= it.state_room)
    }

    pub fn limit_expert_cache(&mut self, bytes: u64) -> Result<()> {
        self.change_limits(|limits| limits.requested = bytes)
    }

    pub(super) fn set_asleep(&mut self, is_asleep: bool) {
        self.change_limits(|limits| limits.is_asleep = is_asleep).unwrap_or_else(warn);
    }

    /// How long the thread may wait for a task before it must [`watch_memory`](Self::watch_memory).
    pub fn patience(&self) -> Option<Duration> {
        let limits = self.limits.as_ref().filter(|it| !it.is_asleep && self.executor.expert_counts().is_some())?;
        Some(WATCH.saturating_sub(limits.watched.elapsed()))
    }

    pub(super) fn watch_memory(&mut self) {
        if self.patience() == Some(Duration::ZERO) {
            let cache = self.executor.gpu_memory().map_or(0, |memory| memory.experts);
            let watch = |limits: &mut Limits| {
                limits.watched = Instant::now();
                limits.affordable = affordable(limits.gpu.room(), cache, limits.affordable);
            };
            self.change_limits(watch).unwrap_or_else(warn);
        }
    }

    fn change_limits(&mut self, change: impl FnOnce(&mut Limits)) -> Result<()> {
        let Some(limits) = &mut self.limits else { return Ok(()) };
        change(limits);
        let bytes = if limits.is_asleep { 0 } else { limits.requested.min(limits.affordable) };
        if std::mem::replace(&mut limits.applied, bytes) == bytes {
            return Ok(());
        }
        self.executor.limit_experts(bytes)
    }
}

fn warn(error: crate::Error) {
    log::warn!("the expert cache was not resized: {error}");
}

/// The limit on a cache that now has `cache` bytes. It falls once half the headroom is gone, and rises only once
/// there is twice the headroom, so that it does not swing.
fn affordable(room: Room, cache: u64, limit: u64) -> u64 {
    let within = |pool: Pool| match (pool.free, headroom(pool)) {
        (free, headroom) if free < headroom / 2 => limit.min((cache + free).saturating_sub(headroom)),
        (free, headroom) if free > 2 * headroom => limit.max(cache + free - headroom),
        _ => limit,
    };
    room.gpu.into_iter().chain(room.ram).map(within).min().unwrap_or(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_gives_way_to_other_programs_and_comes_back() {
        let ram = |free| Room { gpu: Some(Pool { total: 1600, free: 900 }), ram: Some(Pool { total: 1600, free }) };
        assert_eq!(affordable(ram(50), 800, u64::MAX), u64::MAX);
        assert_eq!(affordable(ram(10), 800, u64::MAX), 710);
        assert_eq!(affordable(ram(200), 710, 710), 710);
        assert_eq!(affordable(ram(300), 710, 710), 910);
        assert_eq!(affordable(ram(0), 60, 710), 0);
    }
}
