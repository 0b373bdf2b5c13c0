//! The GPU's side of [`Snapshots`].

use super::GpuExecutor;
use crate::Result;
use crate::executor::{Snapshot, Snapshots};

impl Snapshots for GpuExecutor {
    fn save(&mut self, sequence: usize, length: usize) -> Result<Snapshot> {
        self.buffers.states.save(&self.gpu, sequence, length)
    }

    fn restore(&mut self, snapshot: &Snapshot, sequence: usize, ids: &[u32]) -> Result<()> {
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
        self.buffers.states.import(&self.gpu, length, bytes)
    }
}
