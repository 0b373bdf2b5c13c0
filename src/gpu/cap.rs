//! Keeps an executor within its cap on memory. Before anything grows, the arena gives way, or else that is refused.

use super::GpuExecutor;
use super::program::Run;
use crate::{Error, Result};

impl GpuExecutor {
    /// Call before states grow by `growth` bytes, and before a run is prepared.
    pub(super) fn make_room(&mut self, growth: u64, run: Option<Run>) -> Result<()> {
        if self.streamer.is_none() && self.cap.is_none() {
            return Ok(());
        }
        let mut others = self.others(growth, run);
        if self.check_cap(others).is_err() {
            // A long chunk's scratch may be all that is in the way.
            self.kernels.drop_chunks();
            others = self.others(growth, run);
            self.check_cap(others)?;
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
        let (memory, growth) = (self.memory(), self.buffers.states.growth_for_any(run.extent.tokens));
        let others = memory.total() - memory.experts - self.tray_bytes(false) - self.kernels.chunk_bytes();
        self.check_cap(others + growth + cost + self.tray_bytes(true)).is_ok()
    }

    /// Whether this many bytes fit beside the least arena, if there is one.
    fn check_cap(&self, others: u64) -> Result<()> {
        match (&self.streamer, self.cap) {
            (Some(streamer), _) => streamer.room(others).map(drop),
            (None, Some(cap)) if others > cap => {
                Err(Error::OutOfMemory(format!("this needs {others} bytes, and the cap is {cap}")))
            }
            _ => Ok(()),
        }
    }

    fn tray_bytes(&self, for_chunk: bool) -> u64 {
        self.streamer.as_ref().map_or(0, |streamer| streamer.tray_bytes(for_chunk))
    }

    /// The bytes beside the arena after such growth and such a run, if they matter.
    fn others(&mut self, growth: u64, run: Option<Run>) -> u64 {
        if self.kernels.chunk_bytes() == 0 {
            self.streamer.iter_mut().for_each(|streamer| streamer.drop_trays());
        }
        if self.cap.is_none() {
            return 0;
        }
        let trays = self.tray_bytes(run.is_some_and(|run| run.is_chunk()));
        let scratch = match run {
            Some(run) => self.kernels.scratch_bytes_for(&self.gpu, &self.graph, run),
            None => self.kernels.scratch_bytes(),
        };
        let memory = self.memory();
        memory.weights + memory.state + growth + scratch + self.buffers.inputs.size() + trays
    }
}
