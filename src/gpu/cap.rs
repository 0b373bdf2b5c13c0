//! Keeps an executor that streams within its cap on memory, by having the arena give way before anything else grows.

use super::GpuExecutor;
use super::program::Run;
use crate::Result;

impl GpuExecutor {
    /// Call before states grow by `growth` bytes, and before a run is prepared.
    pub(super) fn make_room(&mut self, growth: u64, run: Option<Run>) -> Result<()> {
        if self.streamer.is_none() {
            return Ok(());
        }
        let mut others = self.others(growth, run);
        if self.streamer.as_ref().is_some_and(|streamer| streamer.room(others).is_err()) {
            // A long chunk's scratch may be all that is in the way.
            self.kernels.drop_chunks();
            others = self.others(growth, run);
        }
        let streaming = self.streamer.as_mut().zip(self.buffers.experts.arena.as_mut());
        streaming.map_or(Ok(()), |(streamer, arena)| streamer.fit(arena, others))
    }

    pub(super) fn limit_arena(&mut self, bytes: u64) -> Result<()> {
        let others = self.others(0, None);
        let streaming = self.streamer.as_mut().zip(self.buffers.experts.arena.as_mut());
        streaming.map_or(Ok(()), |(streamer, arena)| streamer.set_limit(arena, others, bytes))
    }

    /// Whether such a chunk's scratch is within bounds, and leaves the arena enough to run.
    pub(super) fn can_afford(&mut self, run: Run) -> bool {
        let Some(cost) = self.kernels.cost(&self.gpu, &self.graph, run) else { return false };
        self.streamer.as_ref().is_none_or(|streamer| {
            let memory = self.memory();
            let growth = self.buffers.states.growth_for_any(run.extent.tokens);
            let others = memory.total() - memory.experts - streamer.tray_bytes(false) - self.kernels.chunk_bytes();
            streamer.room(others + growth + cost + streamer.tray_bytes(true)).is_ok()
        })
    }

    /// The bytes beside the arena after such growth and such a run, if they matter.
    fn others(&mut self, growth: u64, run: Option<Run>) -> u64 {
        let Some(streamer) = &mut self.streamer else { return 0 };
        if self.kernels.chunk_bytes() == 0 {
            streamer.drop_trays();
        }
        if !streamer.is_capped() {
            return 0;
        }
        let trays = streamer.tray_bytes(run.is_some_and(|run| run.is_chunk()));
        let scratch = match run {
            Some(run) => self.kernels.scratch_bytes_for(&self.gpu, &self.graph, run),
            None => self.kernels.scratch_bytes(),
        };
        let memory = self.memory();
        memory.weights + memory.state + growth + scratch + self.buffers.inputs.size() + trays
    }
}
