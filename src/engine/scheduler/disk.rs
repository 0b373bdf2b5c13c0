//! Moves states between the executor and files.

use super::Scheduler;
use crate::Result;
use crate::engine::chat::ChatId;
use crate::engine::job::Job;
use crate::engine::prefixes::Entry;
use crate::engine::store::{Origin, State};

impl Scheduler<'_> {
    pub fn origin(&self) -> Origin {
        Origin::new(&self.file.gguf, &self.executor.layout())
    }

    /// A chat's latest state. If that cannot be rewound, also the one from before the reply, which a template that
    /// drops earlier reasoning comes back to.
    pub fn export(&mut self, chat: ChatId) -> Result<Vec<State>> {
        self.executor();
        let latest = self.prefixes.newest().filter(|entry| entry.chat == Some(chat));
        let entries = Vec::from_iter(latest.take(if self.prefixes.can_rewind { 1 } else { 2 }));
        let export =
            |entry: &Entry| Ok(State { ids: entry.ids.clone(), bytes: self.executor.export(&entry.snapshot)? });
        entries.into_iter().rev().map(export).collect()
    }

    pub fn import(&mut self, State { ids, bytes }: State, chat: Option<ChatId>) -> Result<()> {
        let snapshot = self.executor.import(ids.len(), &bytes)?;
        self.prefixes.insert(&mut *self.executor, Entry { ids, snapshot, chat });
        Ok(())
    }

    /// Brings in what the prompt cache has of a job's prompt.
    pub(super) fn fetch_for(&mut self, job: &Job) {
        let Some(folder) = &mut self.folder else { return };
        let covered = self.prefixes.best(job.reusable()).map_or(0, |(_, length)| length);
        if let Some(Err(error)) = folder.fetch(job.reusable(), covered).map(|state| self.import(state, job.chat)) {
            log::warn!("the prompt cache was not used: {error}");
        }
    }

    /// Gives the prompt cache the states of a job that is over.
    pub(super) fn store_for(&mut self, job: &Job) {
        let Some(folder) = self.folder.as_mut().filter(|_| job.reuses) else { return };
        let lengths = if self.prefixes.can_rewind { &[job.settled().len()][..] } else { &job.lasting };
        for ids in lengths.iter().map(|&length| &job.ids[..length]) {
            let Some(entry) = self.prefixes.newest().find(|entry| entry.ids == ids && folder.wants(ids)) else {
                continue;
            };
            match self.executor.export(&entry.snapshot) {
                Ok(bytes) => folder.store(State { ids: ids.into(), bytes }),
                Err(error) => log::warn!("the prompt cache was not written: {error}"),
            }
        }
    }
}
