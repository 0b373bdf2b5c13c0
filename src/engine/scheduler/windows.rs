//! Fills windows from the running jobs, and hands each job its part of the output.
//!
//! A window holds a part of one prompt, or the next tokens of all the jobs that generate. The two kinds take turns.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::Scheduler;
use super::drafts::Source;
use crate::engine::job::{Job, Outcome};
use crate::executor::{Id, MAX_WINDOW, Output, Snapshot, TAPPED_TOKENS, Token, Want, Window};
use crate::{Error, Result};

/// Windows queued at a time: one runs while the next is encoded.
const IN_FLIGHT: usize = 2;
/// No part of a prompt is queued behind a chunk that takes longer, since it would only put off a cancellation.
const LONG_CHUNK: Duration = Duration::from_secs(1);

/// A window that the executor holds.
pub(super) struct Flight {
    shares: Vec<Share>,
    want: Want,
    /// The time that it took to draft and submit. Where experts stream, that is most of the window's.
    spent: Duration,
    /// Whether its time tells what drafts cost: it generates, and for every job.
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

impl Flight {
    fn size(&self) -> usize {
        self.shares.last().map_or(0, |share| share.tokens.end)
    }

    fn share(&self, sequence: usize) -> Option<&Share> {
        self.shares.iter().find(|share| share.sequence == sequence)
    }
}

impl Scheduler<'_> {
    pub(super) fn is_flying(&self, sequence: usize) -> bool {
        self.flights.iter().any(|flight| flight.share(sequence).is_some())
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
        let is_long = |tokens| self.prompt_pace.is_none_or(|pace| pace * tokens as u32 > LONG_CHUNK);
        if self.flights.iter().any(|flight| flight.size() > MAX_WINDOW && is_long(flight.size())) {
            return false;
        }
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
        let submitted = self.submit(tokens, vec![share], want, Instant::now(), false);
        if is_checkpoint {
            self.keep(index);
        }
        submitted
    }

    fn submit_generation(&mut self) -> bool {
        let (start, (batch, want)) = (Instant::now(), self.next_batch());
        let is_whole = batch.len() == self.running.len();
        let size = batch.iter().map(|(_, ids)| ids.len()).sum();
        let plans = if is_whole && size > 0 { self.plan_drafts(size) } else { vec![None; batch.len()] };
        // Drafts follow a known token, so jobs that expect to draft wait for their samples, and all stay together.
        let is_ahead = batch.iter().any(|(_, ids)| matches!(ids[..], [Id::Sampled(_)]));
        if batch.is_empty() || is_ahead && plans.iter().any(Option::is_some) {
            return false;
        }
        let mut is_telling = is_whole && self.running.iter().all(|(_, job)| job.fed >= job.counts.prompt);
        let (mut tokens, mut shares) = (Vec::new(), Vec::new());
        for ((index, ids), plan) in batch.into_iter().zip(plans) {
            is_telling &= plan.is_none_or(|plan| !self.must_catch_up(index, plan));
            let mut drafts = plan.map_or(Vec::new(), |plan| self.make_drafts(index, plan));
            let (sequence, job) = &mut self.running[index];
            let needs_fallback = !drafts.is_empty() && !self.prefixes.can_rewind;
            let fallback =
                needs_fallback.then(|| self.executor.save(*sequence, job.fed).inspect_err(|_| drafts.clear()));
            let (sequence, first, position) = (*sequence, tokens.len(), job.fed);
            tokens.extend(job.feed(sequence, [ids, known(&drafts)].concat()));
            let (source, fallback) = (plan.map(|(source, _)| source), fallback.and_then(Result::ok));
            shares.push(Share { sequence, tokens: first..tokens.len(), position, drafts, source, fallback });
        }
        self.running.sort_by_key(|(sequence, _)| shares.iter().any(|share| share.sequence == *sequence));
        self.was_reading = false;
        self.submit(tokens, shares, want, start, is_telling)
    }

    /// The jobs that can share the next window, each with the tokens that it must feed, and what they want.
    fn next_batch(&self) -> (Vec<(usize, Vec<Id>)>, Want) {
        let (mut batch, mut want, mut room) = (Vec::new(), None, MAX_WINDOW);
        for (index, (sequence, job)) in self.running.iter().enumerate() {
            let Some(ids) = self.next_tokens(*sequence, job).filter(|ids| ids.len() <= room) else { continue };
            if *want.get_or_insert(job.want()) == job.want() {
                room -= ids.len();
                batch.push((index, ids));
            }
        }
        (batch, want.unwrap_or(Want::Nothing))
    }

    /// What a job that generates can feed now.
    fn next_tokens(&self, sequence: usize, job: &Job) -> Option<Vec<Id>> {
        if job.is_over() || job.is_reading() {
            return None;
        }
        let mut sampling = self.flights.iter().filter(|flight| flight.want != Want::Nothing);
        let Some((flight, share)) = sampling.find_map(|flight| Some((flight, flight.share(sequence)?))) else {
            return Some(known(&job.ids[job.fed..]));
        };
        let has_drafts = flight.shares.iter().any(|share| !share.drafts.is_empty());
        (job.can_run_ahead() && !has_drafts).then(|| vec![Id::Sampled(share.tokens.end - 1)])
    }

    /// Whether it was taken. `start` is when work on it began.
    fn submit(&mut self, tokens: Vec<Token>, shares: Vec<Share>, want: Want, start: Instant, is_telling: bool) -> bool {
        let window = Window { tokens, want, input: Vec::new() };
        let submitted = match self.executor.submit(window.clone()) {
            Err(Error::OutOfMemory(_)) if self.prefixes.remove(&mut *self.executor, |_| true) => {
                self.executor.submit(window)
            }
            submitted => submitted,
        };
        let Err(error) = submitted else {
            self.flights.push_back(Flight { shares, want, spent: start.elapsed(), is_telling });
            return true;
        };
        let shares = if let Error::OutOfMemory(_) = error { self.spare_all_but_the_longest(shares) } else { shares };
        self.fail(shares, error);
        false
    }

    /// Takes back the tokens of a window that did not fit, so that only the job that frees the most has to end.
    fn spare_all_but_the_longest(&mut self, mut shares: Vec<Share>) -> Vec<Share> {
        shares.sort_by_key(|share| share.position);
        for Share { sequence, position, fallback, .. } in shares.drain(..shares.len() - 1) {
            fallback.into_iter().for_each(|fallback| self.executor.forget(fallback));
            self.running.iter_mut().filter(|(its, _)| *its == sequence).for_each(|(_, job)| job.fed = position);
        }
        shares
    }

    /// Waits for the oldest window, if there is one.
    pub(super) fn land(&mut self) {
        let Some(flight) = self.flights.pop_front() else { return };
        let start = Instant::now();
        self.running.iter_mut().for_each(|(_, job)| job.prepare());
        let output = match self.executor.wait() {
            Ok(output) => output,
            Err(error) => {
                // States were kept on the strength of this window.
                self.prefixes.remove(&mut *self.executor, |_| true);
                return self.fail(flight.shares, error);
            }
        };
        let (size, replies) = (flight.size(), flight.shares.len());
        for share in flight.shares {
            self.deliver(share, flight.want, &output, size);
        }
        let time = flight.spent + start.elapsed();
        if size > MAX_WINDOW {
            self.prompt_pace = Some(time / size as u32);
        } else if flight.is_telling {
            self.costs[replies - 1].note(size, time);
        }
    }

    fn deliver(&mut self, share: Share, want: Want, output: &Output, size: usize) {
        let Share { sequence, tokens, position, drafts, source, fallback } = share;
        let Some((_, job)) = self.running.iter_mut().find(|(its, _)| *its == sequence) else { return };
        job.note_experts(self.executor.expert_counts());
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
        if let Some(predictor) = self.predictor.as_mut().filter(|_| !output.taps.is_empty()) {
            let skipped = size.saturating_sub(TAPPED_TOKENS);
            let taps = output.taps.chunks(output.taps.len() / (size - skipped));
            let taps = (position + skipped..).zip(taps.skip(tokens.start).take(tokens.len() - wrong));
            taps.for_each(|(position, tap)| predictor.note(sequence, position, tap));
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

    fn fail(&mut self, shares: Vec<Share>, error: Error) {
        let error = self.note_failure(error);
        for share in shares {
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
        Error::Io { ref path, ref source } => {
            Error::Io { path: path.clone(), source: io::Error::new(source.kind(), source.to_string()) }
        }
        Error::Model { ref path, ref cause } => Error::model(path, cause),
        Error::NotFinite(position) => Error::NotFinite(position),
        _ => Error::Input(error.to_string()),
    }
}
