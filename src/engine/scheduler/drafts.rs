//! Shares a window's spare room among the replies' drafts, each from the better of its two sources.

use super::Scheduler;
use crate::engine::Drafting;
use crate::engine::draft::Record;
use crate::engine::job::Job;
use crate::executor::MAX_WINDOW;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Lookup,
    Block,
}

/// Where drafts are to come from, and how many.
pub(super) type DraftPlan = (Source, usize);

impl Scheduler<'_> {
    /// The drafts worth making for each job, after the `known` tokens that they must feed anyway.
    pub(super) fn plan_drafts(&self, known: usize) -> Vec<Option<DraftPlan>> {
        let (mut taken, mut plans, mut offers) = (known, Vec::new(), Vec::new());
        for (_, job) in &self.running {
            let (best, most) = (self.best_source(job), job.draft_room());
            let fixed = match (job.drafting, best) {
                (Drafting::Fixed(length), Some(_)) => length.min(most).min(MAX_WINDOW - taken),
                _ => 0,
            };
            taken += fixed;
            plans.push(best.map(|(source, _)| (source, fixed)));
            let offer = best.filter(|_| job.drafting == Drafting::Auto);
            offers.push(offer.map_or((0, Record(0.0)), |(_, record)| (most, record)));
        }
        let lengths = self.costs[self.running.len() - 1].best_lengths(taken, &offers);
        let plans =
            plans.into_iter().zip(lengths).map(|(plan, more)| plan.map(|(source, fixed)| (source, fixed + more)));
        plans.map(|plan| plan.filter(|&(_, length)| length > 0)).collect()
    }

    fn best_source(&self, job: &Job) -> Option<(Source, Record)> {
        let lookup = job.guess().map(|(_, record)| (Source::Lookup, record));
        let block = self.predictor.as_ref().map(|predictor| (Source::Block, predictor.record));
        lookup.into_iter().chain(block).max_by(|a, b| a.1.0.total_cmp(&b.1.0))
    }

    /// Whether making these drafts will take unusually long.
    pub(super) fn must_catch_up(&self, index: usize, (source, _): DraftPlan) -> bool {
        source == Source::Block && self.predictor.as_ref().is_some_and(|it| it.is_behind(self.running[index].0))
    }

    pub(super) fn make_drafts(&mut self, index: usize, (source, length): DraftPlan) -> Vec<u32> {
        let (sequence, job) = &self.running[index];
        let Some(predictor) = self.predictor.as_mut().filter(|_| source == Source::Block) else {
            return job.guess().map_or(Vec::new(), |(guess, _)| guess[..length].to_vec());
        };
        predictor.guess(*sequence, &job.ids, length, job.sampling).unwrap_or_else(|error| {
            log::warn!("the draft block failed, and is no longer used: {error}");
            self.predictor = None;
            Vec::new()
        })
    }
}
