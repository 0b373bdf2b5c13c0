//! Shares one executor among replies. This file gives them sequences and takes those back; `windows` runs them.

mod disk;
mod drafts;
mod memory;
mod windows;

use std::collections::VecDeque;
use std::time::Duration;

use super::chat::ChatId;
use super::device::Backend;
use super::draft::{Costs, Predictor};
use super::job::Job;
use super::prefixes::{Entry, Prefixes, shared_length};
use super::request::Request;
use super::store::Folder;
use super::{Activity, ModelFile};
use crate::executor::MAX_SEQUENCES;
use crate::{Error, ExpertCounts, ExpertMap, Result};
pub(super) use memory::Limits;
use windows::Flight;

/// What a scheduler is made of, before it has a thread.
pub(super) struct Parts {
    pub executor: Box<dyn Backend>,
    pub prefixes: Prefixes,
    pub context: usize,
    pub folder: Option<Folder>,
    pub predictor: Option<Predictor>,
    pub limits: Option<Limits>,
}

pub(super) struct Scheduler<'a> {
    file: &'a ModelFile,
    context: usize,
    executor: Box<dyn Backend>,
    prefixes: Prefixes,
    folder: Option<Folder>,
    predictor: Option<Predictor>,
    limits: Option<Limits>,
    queue: VecDeque<Request>,
    /// With their sequences, the one that has waited longest for a window first.
    running: Vec<(usize, Job<'a>)>,
    is_taken: [bool; MAX_SEQUENCES],
    flights: VecDeque<Flight>,
    /// By the replies that run, less one.
    costs: [Costs; MAX_SEQUENCES],
    /// The time a token of the latest chunk.
    prompt_pace: Option<Duration>,
    /// Whether the latest window was a part of a prompt.
    was_reading: bool,
    /// Chats that were dropped while a reply of theirs was still under way.
    closing: Vec<ChatId>,
    should_trim: bool,
    failure: Option<String>,
}

impl<'a> Scheduler<'a> {
    pub fn new(file: &'a ModelFile, Parts { executor, prefixes, context, folder, predictor, limits }: Parts) -> Self {
        Self {
            file,
            context,
            executor,
            prefixes,
            folder,
            predictor,
            limits,
            queue: VecDeque::new(),
            running: Vec::new(),
            is_taken: Default::default(),
            flights: VecDeque::new(),
            costs: std::array::from_fn(|others| Costs::new(others + 1)),
            prompt_pace: None,
            was_reading: false,
            closing: Vec::new(),
            should_trim: false,
            failure: None,
        }
    }

    pub fn activity(&self) -> Activity {
        let (running, queued) = (self.running.len(), self.queue.len());
        Activity { running, queued, cached_bytes: self.prefixes.bytes, failure: self.failure.clone() }
    }

    /// Whether only a new task can give it work.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && (self.queue.is_empty() || !self.is_taken.contains(&false))
    }

    pub fn enqueue(&mut self, request: Request) {
        self.queue.push_back(request);
    }

    /// Submits what windows it can, and handles the output of one.
    pub fn step(&mut self) {
        self.running.iter_mut().for_each(|(_, job)| job.end_if_due());
        self.watch_memory();
        self.admit();
        self.submit_windows();
        self.land();
        self.retire();
    }

    /// Frees a dropped chat's states.
    pub fn close(&mut self, chat: ChatId) {
        self.closing.push(chat);
        self.retire();
    }

    /// Frees every state that no reply is using.
    pub fn forget(&mut self) {
        if self.running.is_empty() {
            self.executor.drop_scratch();
            self.set_asleep(true);
        }
        self.should_trim = true;
        self.prefixes.remove(&mut *self.executor, |_| true);
        self.retire();
    }

    /// The executor, with no window in flight.
    pub fn executor(&mut self) -> &mut dyn Backend {
        while !self.flights.is_empty() {
            self.land();
        }
        self.retire();
        &mut *self.executor
    }

    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        self.executor.expert_counts()
    }

    pub fn expert_map(&mut self) -> Result<ExpertMap> {
        self.executor.expert_map()
    }

    pub fn take_sequence(&mut self) -> Option<usize> {
        let free = self.is_taken.iter().position(|is_taken| !is_taken)?;
        self.is_taken[free] = true;
        self.set_asleep(false);
        Some(free)
    }

    pub fn release(&mut self, sequence: usize) {
        self.executor.release(sequence);
        self.predictor.iter_mut().for_each(|predictor| predictor.release(sequence));
        self.is_taken[sequence] = false;
    }

    fn admit(&mut self) {
        while let Some(index) = self.queue.iter().position(|request| request.outlet.is_stopped()) {
            // It ends as it is made.
            self.queue.remove(index).map(|request| Job::new(self.file, self.context, request));
        }
        // A job that is over has at most a window left, and may hold just the state that the next one needs.
        while let Some(request) = self.queue.pop_front_if(|_| !self.running.iter().any(|(_, job)| job.is_over())) {
            let sequence = self.has_room_for(request.prompt.len()).then(|| self.take_sequence()).flatten();
            let Some(sequence) = sequence else { return self.queue.push_front(request) };
            let mut job = Job::new(self.file, self.context, request);
            job.note_experts(self.expert_counts());
            if job.reuses {
                self.share_with(job.reusable());
            }
            match self.resume(sequence, &mut job) {
                Ok(()) => job.note_read(job.fed),
                Err(error) => job.fail(self.note_failure(error)),
            }
            self.running.push((sequence, job));
        }
    }

    /// Gives a released sequence the kept state that covers the most of `ids`. Returns how much that is.
    pub fn restore(&mut self, sequence: usize, ids: &[u32]) -> Result<usize> {
        let Some((snapshot, length)) = self.prefixes.best(ids) else { return Ok(0) };
        self.executor.restore(snapshot, sequence, &ids[..length]).map(|()| length)
    }

    fn resume(&mut self, sequence: usize, job: &mut Job) -> Result<()> {
        if !job.reuses || job.is_over() {
            return Ok(());
        }
        self.fetch_for(job);
        job.fed = self.restore(sequence, job.reusable())?;
        job.counts.reused = job.fed;
        if !self.prefixes.can_rewind {
            job.plan_checkpoints(self.prefixes.fork(job.reusable()));
        }
        Ok(())
    }

    /// Keeps what a running job has read of `ids`, if a state can be cut back to that.
    fn share_with(&mut self, ids: &[u32]) {
        let shared = self.running.iter().map(|(_, job)| shared_length(job.settled(), ids));
        if let Some((index, length)) = shared.enumerate().max_by_key(|&(_, length)| length)
            && self.prefixes.can_rewind
            && length > self.prefixes.fork(ids)
        {
            self.keep(index);
        }
    }

    /// Keeps the state of a running job. Doing without costs only time, so a failure is not the reply's.
    fn keep(&mut self, index: usize) {
        let (sequence, job) = &self.running[index];
        if !job.reuses || !job.is_sound || job.settled().is_empty() {
            return;
        }
        match self.executor.save(*sequence, job.settled().len()) {
            Ok(snapshot) => {
                let entry = Entry { ids: job.settled().to_vec(), snapshot, chat: job.chat };
                self.prefixes.insert(&mut *self.executor, entry);
            }
            Err(error) => log::warn!("a chat's state was not kept: {error}"),
        }
    }

    fn retire(&mut self) {
        while let Some(index) =
            self.running.iter().position(|(sequence, job)| job.is_over() && !self.is_flying(*sequence))
        {
            self.keep(index);
            let (sequence, job) = self.running.remove(index);
            self.release(sequence);
            self.store_for(&job);
        }
        for chat in std::mem::take(&mut self.closing) {
            let mut busy = self.running.iter().map(|(_, job)| job.chat).chain(self.queue.iter().map(|next| next.chat));
            if busy.any(|busy| busy == Some(chat)) {
                self.closing.push(chat);
            } else {
                self.prefixes.remove(&mut *self.executor, |entry| entry.chat == Some(chat));
                self.should_trim = true;
            }
        }
        if !self.is_taken.contains(&true) && self.queue.is_empty() && std::mem::take(&mut self.should_trim) {
            self.executor.trim();
            self.predictor.iter_mut().for_each(|predictor| predictor.executor.trim());
        }
    }

    fn note_failure(&mut self, error: Error) -> Error {
        if let Error::Device(_) = error {
            self.failure.get_or_insert(error.to_string());
        }
        error
    }
}
