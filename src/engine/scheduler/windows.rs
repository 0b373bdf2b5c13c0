//! Fills windows from the running jobs, and hands each job its part of the output.
//!
//! A window holds a part of one prompt, or the next tokens of all the jobs that generate. The two kinds take turns.

use std::ops::Range;
use std::time::Instant;

use super::Scheduler;
use super::drafts::{DraftPlan, Source};
use crate::engine::job::{Job, Outcome};
use crate::executor::{Id, MAX_WINDOW, Output, Snapshot, Token, Want, Window};
use crate::{Error, Result};

/// Windows queued at a time: one runs while the next is encoded.
const IN_FLIGHT: usize = 2;

/// A window that the executor holds.
pub(super) struct Flight {
    shares: Vec<Share>,
    want: Want,
    /// Whether its time tells what drafts cost: it generates, and for the only job.
    is_telling: bool,
}

/// One job's tokens in a window.
struct Share {
    sequence: usize,
    /// Where they lie in the window.
    tokens: Range<usize>,
    /// The position of the first.
    position: usize,
    /// The last of them.
    drafts: Vec<u32>,
    source: Option<Source>,
    /// The state before them, if a wrong draft cannot be undone otherwise.
    fallback: Option<Snapshot>,
}

impl Scheduler<'_> {
    pub(super) fn is_flying(&self, sequence: usize) -> bool {
        self.flights.iter().flat_map(|flight| &flight.shares).any(|share| share.sequence == sequence)
    }

    pub(super) fn submit_windows(&mut self) {
        while self.flights.len() < IN_FLIGHT {
            let submitted = match self.was_reading {
                true => self.submit_generation() || self.submit_prompt(),
                false => self.submit_prompt() || self.submit_generation(),
            };
            if !submitted {
                return;
            }
        }
    }

    fn submit_prompt(&mut self) -> bool {
        let Some(index) = self.running.iter().position(|(_, job)| !job.is_over() && job.is_reading()) else {
            return false;
        };
        self.running[index..].rotate_left(1);
        let index = self.running.len() - 1;
        let (sequence, job) = &mut self.running[index];
        let ((length, want), position) = (job.prompt_window(&mut *self.executor), job.fed);
        let tokens = job.feed(*sequence, known(&job.ids[position..][..length])).collect();
        let share = Share {
            sequence: *sequence,
            tokens: 0..length,
            position,
            drafts: Vec::new(),
            source: None,
            fallback: None,
        };
        let is_checkpoint = job.checkpoints.pop_if(|length| *length == job.fed).is_some();
        self.was_reading = true;
        self.submit(tokens, Flight { shares: vec![share], want, is_telling: false });
        if is_checkpoint {
            self.keep(index);
        }
        true
    }

    fn submit_generation(&mut self) -> bool {
        let is_telling = matches!(&self.running[..], [(_, job)] if job.fed >= job.counts.prompt);
        let mut tokens = Vec::new();
        let mut flight = Flight { shares: Vec::new(), want: Want::Nothing, is_telling };
        for index in 0..self.running.len() {
            let (sequence, job) = &self.running[index];
            let Some((ids, plan)) = self.next_tokens(*sequence, job) else { continue };
            if tokens.len() + ids.len() > MAX_WINDOW || !tokens.is_empty() && job.want() != flight.want {
                continue;
            }
            let mut drafts = plan.map_or(Vec::new(), |(source, length)| self.make_drafts(index, source, length));
            let (sequence, job) = &mut self.running[index];
            let needs_fallback = !drafts.is_empty() && !self.prefixes.can_rewind;
            let fallback =
                needs_fallback.then(|| self.executor.save(*sequence, job.fed).inspect_err(|_| drafts.clear()));
            let (first, position) = (tokens.len(), job.fed);
            tokens.extend(job.feed(*sequence, [ids, known(&drafts)].concat()));
            let (source, fallback) = (plan.map(|(source, _)| source), fallback.and_then(Result::ok));
            flight.shares.push(Share {
                sequence: *sequence,
                tokens: first..tokens.len(),
                position,
                drafts,
                source,
                fallback,
            });
            flight.want = job.want();
        }
        if tokens.is_empty() {
            return false;
        }
        self.running.sort_by_key(|(sequence, _)| flight.shares.iter().any(|share| share.sequence == *sequence));
        self.was_reading = false;
        self.submit(tokens, flight);
        true
    }

    /// What a job that generates can feed now, and the drafts to add.
    fn next_tokens(&self, sequence: usize, job: &Job) -> Option<(Vec<Id>, Option<DraftPlan>)> {
        if job.is_over() || job.is_reading() {
            return None;
        }
        let sampling = self.flights.iter().filter(|flight| flight.want != Want::Nothing);
        match sampling.flat_map(|flight| &flight.shares).find(|share| share.sequence == sequence) {
            None => Some((known(&job.ids[job.fed..]), self.plan_drafts(job, job.ids.len() - job.fed))),
            // Drafts follow a known token, so a job that expects to draft waits for its sample.
            Some(share) => (job.can_run_ahead() && share.drafts.is_empty() && self.plan_drafts(job, 1).is_none())
                .then(|| (vec![Id::Sampled(share.tokens.end - 1)], None)),
        }
    }

    fn submit(&mut self, tokens: Vec<Token>, flight: Flight) {
        let window = Window { tokens, want: flight.want, input: Vec::new() };
        let submitted = match self.executor.submit(window.clone()) {
            Err(Error::OutOfMemory(_)) if self.prefixes.remove(&mut *self.executor, |_| true) => {
                self.executor.submit(window)
            }
            submitted => submitted,
        };
        match submitted {
            Ok(()) => self.flights.push_back(flight),
            Err(error) => self.fail(flight, error),
        }
    }

    /// Waits for the oldest window, if there is one.
    pub(super) fn land(&mut self) {
        let Some(flight) = self.flights.pop_front() else { return };
        let output = match self.executor.wait() {
            Ok(output) => output,
            Err(error) => {
                // States were kept on the strength of this window.
                self.prefixes.remove(&mut *self.executor, |_| true);
                return self.fail(flight, error);
            }
        };
        let size = flight.shares.last().map_or(0, |share| share.tokens.end);
        let before = std::mem::replace(&mut self.landed, Instant::now());
        if flight.is_telling {
            self.costs.note(size, self.landed - before);
        }
        for share in flight.shares {
            self.deliver(share, flight.want, &output, size);
        }
    }

    fn deliver(&mut self, share: Share, want: Want, output: &Output, size: usize) {
        let Share { sequence, tokens, position, drafts, source, fallback } = share;
        let is_alone = self.running.len() == 1;
        let Some((_, job)) = self.running.iter_mut().find(|(its, _)| *its == sequence) else { return };
        let width = output.values.len() / size;
        let outcome = |index: usize| match want {
            Want::Samples => Outcome::Sample(output.samples[index]),
            _ => Outcome::Logits(&output.values[index * width..][..width]),
        };
        let outcomes = (tokens.end - drafts.len() - 1..tokens.end).map(outcome);
        let mut wrong = drafts.len();
        if want == Want::Nothing {
            job.note_read(position + tokens.len());
        } else if !job.is_over() {
            wrong -= job.take(outcomes, &drafts);
        } else if job.fed > job.ids.len() && drafts.is_empty() {
            // The reply was stopped, but this sample has been fed, and the state must be known by its ids.
            match outcome(tokens.end - 1) {
                Outcome::Sample(Some(id)) => job.ids.push(id),
                _ => job.is_sound = false,
            }
        }
        job.fed -= wrong;
        if let Some(predictor) = self.predictor.as_mut().filter(|_| is_alone && !output.taps.is_empty()) {
            let taps = output.taps.chunks(output.taps.len() / size).skip(tokens.start).take(tokens.len() - wrong);
            (position..).zip(taps).for_each(|(position, tap)| predictor.note(position, tap));
            if source == Some(Source::Block) && !job.is_over() {
                let right = drafts.len() - wrong;
                (0..drafts.len().min(right + 1)).for_each(|draft| predictor.record.note(draft < right));
            }
        }
        let Some(fallback) = fallback else { return };
        if wrong > 0 {
            // The tokens that were right run again, in the next window.
            job.fed = position;
            if let Err(error) = self.executor.restore(&fallback, sequence, &job.ids[..position]) {
                job.fail(error);
            }
        }
        self.executor.forget(fallback);
    }

    fn fail(&mut self, flight: Flight, error: Error) {
        let error = self.note_failure(error);
        for share in flight.shares {
            share.fallback.into_iter().for_each(|fallback| self.executor.forget(fallback));
            let jobs = self.running.iter_mut().filter(|(sequence, _)| *sequence == share.sequence);
            jobs.for_each(|(_, job)| job.fail(duplicate(&error)));
        }
    }
}

fn known(ids: &[u32]) -> Vec<Id> {
    ids.iter().copied().map(Id::Known).collect()
}

/// One of the errors that an executor gives, for each of the replies that it ends.
fn duplicate(error: &Error) -> Error {
    match *error {
        Error::OutOfMemory(ref cause) => Error::OutOfMemory(cause.clone()),
        Error::Device(ref cause) => Error::Device(cause.clone()),
        Error::ContextOverflow { tokens, context } => Error::ContextOverflow { tokens, context },
        _ => Error::Input(error.to_string()),
    }
}
