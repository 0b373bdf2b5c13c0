//! The GPU's side of [`Snapshots`].

use super::GpuExecutor;
use super::launch::PAGE;
use crate::Result;
use crate::executor::{Snapshot, Snapshots};

impl Snapshots for GpuExecutor {
    fn save(&mut self, sequence: usize, length: usize) -> Result<Snapshot> {
        self.make_room(self.buffers.states.growth_to_save(), None)?;
        self.buffers.states.save(&self.gpu, sequence, length)
    }

    fn restore(&mut self, snapshot: &Snapshot, sequence: usize, ids: &[u32]) -> Result<()> {
        self.make_room(self.buffers.states.growth([(sequence, 0)].into_iter(), 1), None)?;
        ids.clone_into(&mut self.histories[sequence]);
        self.buffers.states.restore(&self.gpu, snapshot, sequence, ids.len())
    }

    fn forget(&mut self, snapshot: Snapshot) {
        self.buffers.states.forget(snapshot);
    }

    fn saved_bytes(&self) -> u64 {
        self.buffers.states.saved_bytes()
    }

    fn trim(&mut self) {
        self.buffers.states.trim(&self.gpu);
    }

    fn layout(&self) -> String {
        self.buffers.states.layout()
    }

    fn export(&mut self, snapshot: &Snapshot) -> Result<Vec<u8>> {
        self.buffers.states.export(&self.gpu, snapshot)
    }

    fn import(&mut self, length: usize, bytes: &[u8]) -> Result<Snapshot> {
        let pages = self.buffers.states.growth(std::iter::empty(), length.div_ceil(PAGE));
        self.make_room(pages + self.buffers.states.growth_to_save(), None)?;
        self.buffers.states.import(&self.gpu, length, bytes)
    }
}
