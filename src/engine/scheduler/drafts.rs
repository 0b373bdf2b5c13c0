//! Chooses between the two sources of drafts. Only a job that runs alone drafts: others would fill its window better.

use super::Scheduler;
use crate::engine::Drafting;
use crate::engine::draft::Record;
use crate::engine::job::Job;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Lookup,
    Block,
}

/// Where drafts are to come from, and how many.
pub(super) type DraftPlan = (Source, usize);

impl Scheduler<'_> {
    /// How many drafts are worth making after the `known` tokens that the job must feed anyway, and where.
    pub(super) fn plan_drafts(&self, job: &Job, known: usize) -> Option<DraftPlan> {
        let most = Some(job.draft_room(known)).filter(|&most| most > 0 && self.running.len() == 1)?;
        let lookup = job.guess().map(|(_, record)| (Source::Lookup, record));
        let block = self.predictor.as_ref().map(|predictor| (Source::Block, predictor.record));
        let (source, record): (_, Record) = lookup.into_iter().chain(block).max_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
        let length = match job.drafting {
            Drafting::Fixed(length) => length.min(most),
            _ => self.costs.best_length(known, most, record),
        };
        (length > 0).then_some((source, length))
    }

    pub(super) fn make_drafts(&mut self, index: usize, source: Source, length: usize) -> Vec<u32> {
        let job = &self.running[index].1;
        let Some(predictor) = self.predictor.as_mut().filter(|_| source == Source::Block) else {
            return job.guess().map_or(Vec::new(), |(guess, _)| guess[..length].to_vec());
        };
        predictor.guess(&job.ids, length, job.sampling).unwrap_or_else(|error| {
            log::warn!("the draft block failed, and is no longer used: {error}");
            self.predictor = None;
            Vec::new()
        })
    }
}
