//! The CPU's side of [`Snapshots`]: each is a copy of its sequence.

use super::CpuExecutor;
use super::pass::Sequence;
use crate::executor::{Snapshot, Snapshots};
use crate::{Error, Result};

impl CpuExecutor {
    fn keep(&mut self, sequence: Sequence) -> Snapshot {
        let number = self.saved.last_key_value().map_or(0, |(last, _)| last + 1);
        self.saved.insert(number, sequence);
        Snapshot(number)
    }
}

impl Snapshots for CpuExecutor {
    fn save(&mut self, sequence: usize, _length: usize) -> Result<Snapshot> {
        self.catch_up();
        Ok(self.keep(self.sequences[sequence].clone()))
    }

    fn restore(&mut self, snapshot: &Snapshot, sequence: usize, ids: &[u32]) -> Result<()> {
        self.catch_up();
        self.sequences[sequence].clone_from(&self.saved[&snapshot.0]);
        self.sequences[sequence].ids.truncate(ids.len());
        Ok(())
    }

    fn forget(&mut self, snapshot: Snapshot) {
        self.saved.remove(&snapshot.0);
    }

    fn saved_bytes(&self) -> u64 {
        self.saved.values().map(Sequence::bytes).sum::<usize>() as u64
    }

    /// A sequence's memory went when it was released.
    fn trim(&mut self) {}

    fn layout(&self) -> String {
        "cpu".into()
    }

    fn export(&mut self, snapshot: &Snapshot) -> Result<Vec<u8>> {
        postcard::to_allocvec(&self.saved[&snapshot.0]).map_err(unreadable)
    }

    fn import(&mut self, length: usize, bytes: &[u8]) -> Result<Snapshot> {
        let sequence: Sequence = postcard::from_bytes(bytes).map_err(unreadable)?;
        if !sequence.suits(&self.graph.ops, length) {
            return Err(unreadable(format!("it is not that of {length} tokens in this model")));
        }
        Ok(self.keep(sequence))
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::Input(format!("a saved state is malformed: {cause}"))
}
