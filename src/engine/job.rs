//! One reply on its way: what it feeds next, and what it makes of a window's output.

use std::collections::VecDeque;
use std::time::Instant;

use super::chat::ChatId;
use super::draft::{Lookup, Record};
use super::reply::Outlet;
use super::request::Request;
use super::steering::Steering;
use super::transcript::Transcript;
use super::{Counts, Drafting, EndReason, Event, ModelFile, Summary, Token};
use crate::executor::{self, Executor, Id, MAX_WINDOW, Sampling, Want};
use crate::text::Message;
use crate::{Error, ExpertCounts, Result};

/// Positions between the checkpoints of a long prompt.
const CHECKPOINT_GAP: usize = 4096;
/// No checkpoint is made within this many positions of a resumed state, if that is at most 1/NEAR of its length.
const NEAR: usize = 64;

pub(super) struct Job<'a> {
    pub chat: Option<ChatId>,
    /// The prompt, then what has been generated.
    pub ids: Vec<u32>,
    /// The tokens that have been submitted. This passes `ids` by one while the device runs ahead.
    pub fed: usize,
    /// The lengths at which the prompt's state is to be kept, the last first.
    pub checkpoints: Vec<usize>,
    /// Those that are worth a place on disk, the first first.
    pub lasting: Vec<usize>,
    pub reuses: bool,
    /// Whether its state is fit to keep.
    pub is_sound: bool,
    pub counts: Counts,
    pub sampling: Sampling,
    steering: Option<Steering>,
    transcript: Option<Transcript<'a>>,
    /// The most tokens to generate, and the reason that it gives.
    limit: (usize, EndReason),
    budget: Option<usize>,
    /// Tokens that take the place of the next samples.
    forced: VecDeque<u32>,
    pub drafting: Drafting,
    lookup: Lookup,
    /// Of short matches and of long ones.
    records: [Record; 2],
    /// What the look-up expects after `ids`, and whether its match is long.
    guess: Option<(Vec<u32>, bool)>,
    /// `None` once the reply has ended.
    outlet: Option<Outlet>,
    start: Instant,
    /// The executor's counts when the job began.
    experts_before: Option<ExpertCounts>,
}

/// What a window computed after one token.
#[derive(Clone, Copy)]
pub(super) enum Outcome<'a> {
    Sample(Option<u32>),
    Logits(&'a [f32]),
}

impl<'a> Job<'a> {
    pub fn new(file: &'a ModelFile, context: usize, mut request: Request) -> Self {
        let transcript = Transcript::new(file, &request);
        let steering = Steering::new(&mut request);
        let Request { chat, prompt, options, sampling, budget, outlet, made, .. } = request;
        // The last token is never fed, so it needs no place in the context.
        let room = context - prompt.len() + 1;
        let most = options.max_tokens.filter(|&most| most <= room);
        let mut job = Self {
            chat,
            fed: 0,
            checkpoints: Vec::new(),
            lasting: Vec::new(),
            reuses: options.reuse,
            is_sound: true,
            counts: Counts { prompt: prompt.len(), queue_time: made.elapsed(), ..Counts::default() },
            ids: prompt,
            sampling,
            steering,
            transcript: None,
            limit: most.map_or((room, EndReason::ContextFull), |most| (most, EndReason::MaxTokens)),
            budget,
            forced: VecDeque::new(),
            drafting: options.drafting,
            lookup: Lookup::default(),
            records: [Record(0.2), Record(0.6)],
            guess: None,
            outlet: Some(outlet),
            start: Instant::now(),
            experts_before: None,
        };
        match transcript {
            Ok(transcript) => job.transcript = transcript,
            Err(error) => job.fail(error),
        }
        job.mind_the_budget();
        job.end_if_due();
        job
    }

    /// The part of the prompt that a kept state may stand for. The last token must run, for its logits.
    pub fn reusable(&self) -> &[u32] {
        &self.ids[..self.counts.prompt - 1]
    }

    /// For a model that cannot rewind, chooses where a later prompt is likely to part from this one: where this one
    /// parted from an earlier one, after the first message, and before the last message and the reply.
    pub fn plan_checkpoints(&mut self, fork: usize) {
        let ids = self.reusable();
        let opens_turn = |id| self.transcript.as_ref().is_some_and(|text| text.tokenizer.opens_turn(id));
        let turns: Vec<usize> = (1..=ids.len()).filter(|&length| opens_turn(ids[length - 1])).collect();
        let mut lasting = vec![fork, turns.last().copied().unwrap_or(ids.len())];
        lasting.extend(turns.get(1));
        lasting.sort_unstable();
        let mut lengths = lasting.clone();
        lengths.extend(turns.iter().skip(1).nth_back(1));
        lengths.extend((0..ids.len()).step_by(CHECKPOINT_GAP));
        // Each costs a pass over the weights, and deep in a chat the state just resumed is nearly as good as a near one.
        lengths.retain(|&length| length > self.fed + NEAR.min(self.fed / NEAR));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
        (self.checkpoints, self.lasting) = (lengths, lasting);
    }

    /// The ids that have been fed, but for drafts and a sample that the host has yet to see.
    pub fn settled(&self) -> &[u32] {
        &self.ids[..self.fed.min(self.ids.len())]
    }

    pub fn is_over(&self) -> bool {
        self.outlet.is_none()
    }

    /// Whether it needs a window of its own. The last few tokens of a prompt can share one with other jobs.
    pub fn is_reading(&self) -> bool {
        self.fed + MAX_WINDOW < self.counts.prompt || !self.checkpoints.is_empty()
    }

    pub fn want(&self) -> Want {
        if self.steering.is_some() { Want::Values } else { Want::Samples }
    }

    /// The next window of the prompt: its length, and what it must give.
    pub fn prompt_window(&self, executor: &mut dyn Executor) -> (usize, Want) {
        let mut end = self.checkpoints.last().copied().unwrap_or(self.counts.prompt);
        // A chunk would give the logits of all its tokens.
        if end == self.counts.prompt && self.want() == Want::Values && end - self.fed > MAX_WINDOW {
            end -= 1;
        }
        let length = executor.window_size(self.fed, end - self.fed, Want::Samples);
        (length, if self.fed + length == self.counts.prompt { self.want() } else { Want::Nothing })
    }

    /// Whether the sample that is in flight can be fed before the host has seen it.
    pub fn can_run_ahead(&self) -> bool {
        self.steering.is_none() && self.forced.is_empty() && self.counts.generated + 1 < self.limit.0
    }

    /// The most drafts that may follow its next token.
    pub fn draft_room(&self) -> usize {
        let may_draft = self.drafting != Drafting::Off && self.forced.is_empty() && self.counts.generated > 0;
        if may_draft { (MAX_WINDOW - 1).min(self.limit.0 - self.counts.generated - 1) } else { 0 }
    }

    /// What the look-up expects next, and how it has fared with such matches.
    pub fn guess(&self) -> Option<(&[u32], Record)> {
        self.guess.as_ref().map(|(guess, is_long)| (&guess[..], self.records[usize::from(*is_long)]))
    }

    /// Numbers `ids` from the next position on, and counts them as fed.
    pub fn feed(&mut self, sequence: usize, ids: Vec<Id>) -> impl Iterator<Item = executor::Token> + use<> {
        let (first, sampling) = (self.fed, self.sampling);
        self.fed += ids.len();
        (first..).zip(ids).map(move |(position, id)| executor::Token { id, sequence, position, sampling })
    }

    pub fn note_read(&mut self, read: usize) {
        (self.counts.read, self.counts.prompt_time) = (read, self.start.elapsed());
        self.send(Event::Progress(self.counts));
    }

    /// Does what it can for its next token before that token's window has run.
    pub fn prepare(&mut self) {
        self.steering.iter_mut().zip(&self.transcript).for_each(|(steering, text)| steering.prepare(text));
    }

    /// Takes the executor's counts as they were after one of this job's windows.
    pub fn note_experts(&mut self, now: Option<ExpertCounts>) {
        let Some(now) = now else { return };
        let since = now - *self.experts_before.get_or_insert(now);
        match self.counts.prompt_experts.filter(|_| self.counts.generated > 0) {
            Some(prompt) => self.counts.decode_experts = Some(since - prompt),
            None => self.counts.prompt_experts = Some(since),
        }
    }

    /// Takes the tokens that a window gave, as far as its `drafts` were right. Returns how many of those were.
    pub fn take<'o>(&mut self, outcomes: impl Iterator<Item = Outcome<'o>>, drafts: &[u32]) -> usize {
        self.counts.windows += 1;
        self.counts.drafted += drafts.len();
        let mut right = 0;
        for outcome in outcomes {
            match self.choose(outcome) {
                Ok(token) => {
                    let is_right = drafts.get(right) == Some(&token.id);
                    right += usize::from(is_right);
                    self.counts.accepted += usize::from(is_right);
                    self.push(token);
                    if !is_right || self.is_over() {
                        break;
                    }
                }
                Err(error) => {
                    self.fail(error);
                    break;
                }
            }
        }
        right
    }

    fn choose(&mut self, outcome: Outcome) -> Result<Token> {
        let id = match (self.forced.pop_front(), outcome, &mut self.steering) {
            (Some(id), ..) | (None, Outcome::Sample(Some(id)), _) => id,
            (None, Outcome::Logits(logits), Some(steering)) => {
                steering.sample(logits, &self.ids, &self.sampling, self.transcript.as_ref())?
            }
            _ => return Err(Error::NotFinite(self.ids.len() - 1)),
        };
        let odds = match (outcome, &self.steering) {
            (Outcome::Logits(logits), Some(steering)) => steering.odds(logits, id),
            _ => None,
        };
        Ok(Token { id, is_text: false, odds })
    }

    fn push(&mut self, mut token: Token) {
        let (id, elapsed) = (token.id, self.start.elapsed());
        if self.counts.generated == 0 {
            (self.counts.read, self.counts.prompt_time) = (self.counts.prompt, elapsed);
        }
        self.counts.generated += 1;
        self.counts.decode_time = elapsed - self.counts.prompt_time;
        self.ids.push(id);

        let (events, reason) = self.transcript.as_mut().map_or_else(Default::default, |text| {
            self.counts.reasoning += usize::from(text.parser.is_reasoning());
            let was_answering = text.parser.is_answering();
            let pushed = text.push(id);
            token.is_text = was_answering && text.parser.is_answering() && !text.tokenizer.is_end(id);
            pushed
        });
        [Event::Token(token)].into_iter().chain(events).for_each(|event| self.send(event));
        if let Some(reason) = reason {
            self.end(reason);
        }
        self.end_if_due();
        self.mind_the_budget();
        if self.drafting != Drafting::Off && !self.is_over() {
            // Guesses are scored whether or not they were drafted, which costs no window.
            if let Some((guess, is_long)) = &self.guess {
                self.records[usize::from(*is_long)].note(guess[0] == id);
            }
            self.guess = self.lookup.guess(&self.ids, MAX_WINDOW - 1);
        }
    }

    fn mind_the_budget(&mut self) {
        if let Some(text) = &self.transcript
            && text.parser.is_reasoning()
            && self.budget.is_some_and(|budget| self.counts.reasoning >= budget)
            && self.forced.is_empty()
        {
            self.forced = text.parser.conclusion().into();
        }
    }

    /// Ends the reply if it is at its limit, or its caller has stopped it.
    pub fn end_if_due(&mut self) {
        if self.counts.generated >= self.limit.0 {
            self.end(self.limit.1);
        } else if self.outlet.as_ref().is_some_and(Outlet::is_stopped) {
            self.end(EndReason::Stopped);
        }
    }

    fn end(&mut self, reason: EndReason) {
        let plain = || (Vec::new(), reason, None, Message::assistant(""));
        let (events, reason, stop, message) = self.transcript.take().map_or_else(plain, |text| text.finish(reason));
        events.into_iter().for_each(|event| self.send(event));
        self.send(Event::End(Summary { reason, stop, counts: self.counts, message }));
        self.outlet = None;
    }

    pub fn fail(&mut self, error: Error) {
        self.is_sound = false;
        self.outlet.take().into_iter().zip([error]).for_each(|(outlet, error)| outlet.send(Err(error)));
    }

    fn send(&self, event: Event) {
        if let Some(outlet) = &self.outlet {
            outlet.send(Ok(event));
        }
    }
}
