//! The states that are kept for later prompts, the least recently used going first.

use super::chat::ChatId;
use super::device::Backend;
use crate::executor::Snapshot;

/// Bounds the time of a search.
const MAX_ENTRIES: usize = 256;

pub(super) struct Prefixes {
    /// The most recently used last.
    entries: Vec<Entry>,
    /// Whether a state also serves every start of its ids.
    pub can_rewind: bool,
    budget: u64,
    pub bytes: u64,
}

pub(super) struct Entry {
    pub ids: Vec<u32>,
    pub snapshot: Snapshot,
    pub chat: Option<ChatId>,
}

pub(super) fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// How much of `wanted` the state after `held` can stand for.
pub(super) fn usable_length(held: &[u32], wanted: &[u32], can_rewind: bool) -> usize {
    Some(shared_length(held, wanted)).filter(|&shared| can_rewind || shared == held.len()).unwrap_or(0)
}

impl Prefixes {
    pub fn new(can_rewind: bool, budget: u64) -> Self {
        Self { entries: Vec::new(), can_rewind, budget, bytes: 0 }
    }

    /// The state that covers the most of `ids`, and how much. This counts as a use.
    pub fn best(&mut self, ids: &[u32]) -> Option<(&Snapshot, usize)> {
        let lengths = self.entries.iter().map(|entry| usable_length(&entry.ids, ids, self.can_rewind));
        let (index, length) =
            lengths.enumerate().max_by_key(|&(_, length)| length).filter(|&(_, length)| length > 0)?;
        self.entries[index..].rotate_left(1);
        Some((&self.entries.last()?.snapshot, length))
    }

    pub fn newest(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().rev()
    }

    /// Where `ids` part from the most similar entry, usable or not.
    pub fn fork(&self, ids: &[u32]) -> usize {
        self.entries.iter().map(|entry| shared_length(&entry.ids, ids)).max().unwrap_or(0)
    }

    pub fn insert(&mut self, executor: &mut dyn Backend, new: Entry) {
        let can_rewind = self.can_rewind;
        let is_covered =
            |old: &Entry| old.chat == new.chat && usable_length(&new.ids, &old.ids, can_rewind) == old.ids.len();
        self.entries.extract_if(.., |old| is_covered(old)).for_each(|old| executor.forget(old.snapshot));
        self.entries.push(new);
        // The newest stays whatever its size: its chat needed as much a moment ago.
        self.bytes = executor.saved_bytes();
        while self.entries.len() > MAX_ENTRIES || self.entries.len() > 1 && self.bytes > self.budget {
            executor.forget(self.entries.remove(0).snapshot);
            self.bytes = executor.saved_bytes();
        }
    }

    /// Whether any was removed.
    pub fn remove(&mut self, executor: &mut dyn Backend, is_unwanted: impl Fn(&Entry) -> bool) -> bool {
        let before = self.entries.len();
        self.entries.extract_if(.., |entry| is_unwanted(entry)).for_each(|entry| executor.forget(entry.snapshot));
        self.bytes = executor.saved_bytes();
        self.entries.len() < before
    }
}
