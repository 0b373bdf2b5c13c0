//! Keeps an executor within its cap on memory. An arena of experts gives way before anything else grows.

use super::GpuExecutor;
use super::program::Run;
use super::streaming::Streamer;
use crate::{Error, Result};

/// What a chunk's scratch may take, leaving a little of 1 GiB for the windows' programs.
const CHUNK_SCRATCH: u64 = 960 << 20;
/// Every chunk reads the absent experts anew, so a streamed one may take more: up to this, and a quarter of the arena.
const STREAMED_SCRATCH: u64 = 2 << 30;
/// After this many windows, the arena takes back what it gave to a chunk. Sooner would not repay copying it.
const WINDOWS_AFTER_CHUNK: usize = 128;

impl GpuExecutor {
    /// Call before states grow by `growth` bytes, and before a run is prepared.
    pub(super) fn make_room(&mut self, growth: u64, run: Option<Run>) -> Result<()> {
        if let Some(run) = run {
            self.windows_since_chunk = if run.is_chunk() { 0 } else { self.windows_since_chunk + 1 };
        }
        if self.windows_since_chunk >= WINDOWS_AFTER_CHUNK && self.streamer.as_ref().is_some_and(Streamer::is_squeezed)
        {
            self.kernels.drop_chunks();
        }
        let spare = self.spare(growth, run).or_else(|_| {
            // A long chunk's scratch may be all that is in the way.
            self.kernels.drop_chunks();
            self.spare(growth, run)
        })?;
        let streaming = self.streamer.as_mut().zip(self.buffers.experts.arena.as_mut());
        streaming.map_or(Ok(()), |(streamer, arena)| streamer.fit(arena, spare))
    }

    pub(super) fn limit_arena(&mut self, bytes: u64) -> Result<()> {
        let spare = self.spare(0, None).unwrap_or(0);
        let streaming = self.streamer.as_mut().zip(self.buffers.experts.arena.as_mut());
        streaming.map_or(Ok(()), |(streamer, arena)| streamer.set_limit(arena, spare, bytes))
    }

    /// Whether such a chunk's scratch is within bounds, and leaves an arena at least half of its room.
    pub(super) fn can_afford(&mut self, run: Run) -> bool {
        let Some(cost) = self.kernels.cost(&self.gpu, &self.graph, run) else { return false };
        let (memory, growth) = (self.memory(), self.buffers.states.growth_for_any(run.extent.tokens));
        let lasting = memory.total() - memory.experts - self.kernels.chunk_bytes() - self.tray_bytes(false) + growth;
        let spare = self.cap.unwrap_or(u64::MAX).saturating_sub(lasting);
        let (room, kept) = self.streamer.as_ref().map_or((0, 0), |it| (it.room(spare), it.room(spare / 2)));
        cost <= (room / 4).clamp(CHUNK_SCRATCH, STREAMED_SCRATCH) && cost + self.tray_bytes(true) + kept <= spare
    }

    pub(super) fn tray_bytes(&self, for_chunk: bool) -> u64 {
        self.streamer.as_ref().map_or(0, |streamer| streamer.tray_bytes(for_chunk))
    }

    /// What the cap leaves an arena after such growth and such a run.
    fn spare(&mut self, growth: u64, run: Option<Run>) -> Result<u64> {
        if self.kernels.chunk_bytes() == 0 {
            self.streamer.iter_mut().for_each(Streamer::drop_trays);
        }
        let Some(cap) = self.cap else { return Ok(u64::MAX) };
        let (memory, present) = (self.memory(), self.kernels.scratch_bytes() + self.tray_bytes(false));
        let coming = run.map_or(present, |run| {
            self.kernels.scratch_bytes_for(&self.gpu, &self.graph, run) + self.tray_bytes(run.is_chunk())
        });
        let least = self.streamer.as_ref().map_or(0, |streamer| streamer.room(0));
        within(cap, memory.total() - memory.experts - present + coming + growth, least)
    }
}

/// What `cap` leaves beside `others`, which must be at least `least`.
pub fn within(cap: u64, others: u64, least: u64) -> Result<u64> {
    let refusal = || Error::OutOfMemory(format!("this needs {} bytes, and the budget is {cap}", others + least));
    cap.checked_sub(others).filter(|&spare| spare >= least).ok_or_else(refusal)
}
