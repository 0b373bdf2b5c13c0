//! Reads into the arena's slots.

use std::sync::Arc;

use super::Streamer;
use crate::Result;
use crate::experts::{Cache, Read, Transfer, Urgency};
use crate::gpu::memory::Arena;

pub struct Pending {
    pub layer: usize,
    pub expert: usize,
    slot: usize,
    pub read: Arc<Read>,
    /// Whether its layer should wait for it.
    pub is_wanted: bool,
}

impl Pending {
    /// Gives its slot back, if it has not begun.
    pub fn abandon(&self, cache: &mut Cache) -> bool {
        self.read.cancel().then(|| cache.vacate(self.layer, self.slot)).is_some()
    }
}

impl Streamer {
    /// Starts reading as many of a layer's absent `experts` as there are slots for, and returns how many.
    ///
    /// # Safety
    /// No submission that can still run may use an expert for which `is_pinned(layer, expert)` does not hold.
    pub(super) unsafe fn fetch(
        &mut self,
        arena: &Arena,
        layer: usize,
        experts: &[usize],
        urgency: Urgency,
        is_pinned: impl Fn(usize, usize) -> bool,
    ) -> usize {
        let slots = self.cache.reserve(layer, experts.len(), is_pinned);
        let part_bytes = &self.cache.division.pools[self.cache.division.pool_of[layer]].part_bytes;
        for (&expert, &slot) in experts.iter().zip(&slots) {
            let parts = arena.pool(layer).iter().zip(part_bytes).enumerate();
            let transfers =
                parts.map(|(part, (store, bytes))| Transfer { part, sink: store.clone(), offset: slot * bytes });
            // SAFETY: the slot stays reserved until the read is over, and the caller vouches for its last tenant.
            let read = unsafe { self.reader.start(layer, expert, transfers.collect(), urgency) };
            self.pending.push(Pending { layer, expert, slot, read, is_wanted: true });
        }
        slots.len()
    }

    pub(super) fn is_coming(&self, layer: usize, expert: usize) -> bool {
        self.pending.iter().any(|pending| (pending.layer, pending.expert) == (layer, expert))
    }

    /// Whether a layer has a read to wait for.
    pub(super) fn is_waiting(&self, layer: usize) -> bool {
        self.pending.iter().any(|pending| pending.layer == layer && pending.is_wanted && !pending.read.is_over())
    }

    /// Tells the cache of the reads that are over. Fails if one of them did.
    pub(super) fn settle(&mut self) -> Result<()> {
        let mut settled = Ok(());
        for Pending { layer, expert, slot, read, .. } in self.pending.extract_if(.., |pending| pending.read.is_over()) {
            match read.outcome() {
                Ok(()) => self.cache.fill(layer, expert, slot),
                failed => {
                    self.cache.vacate(layer, slot);
                    settled = failed;
                }
            }
        }
        settled
    }

    /// Waits for all reads, and settles them.
    pub(super) fn drain(&mut self) -> Result<()> {
        self.reader.wait_until(|| self.pending.iter().all(|pending| pending.read.is_over()));
        self.settle()
    }
}
