//! Chooses how many tokens to draft, from how often guesses are right and what windows cost.

use std::time::Duration;

use crate::executor::MAX_WINDOW;

/// The weight of the latest observation in a running mean.
const RECENCY: f64 = 0.15;
/// Drafting must promise this much more speed than plain decoding.
const MARGIN: f64 = 1.05;
/// The plain windows after which their cost is known, and the others after which it must be measured again.
const SETTLED: usize = 4;
const STALE: usize = 64;

/// How often one kind of guess has been right lately.
#[derive(Clone, Copy)]
pub struct Record(pub f64);

impl Record {
    pub fn note(&mut self, was_right: bool) {
        self.0 += RECENCY * (f64::from(was_right) - self.0);
    }
}

/// The seconds from one window's end to the next one's, for a reply that runs alone.
#[derive(Default)]
pub struct Costs {
    /// By the tokens in the window, less one. That of one token is plain decoding.
    seconds: [Option<f64>; MAX_WINDOW],
    /// Plain windows so far, and other windows since the latest.
    plain: usize,
    since_plain: usize,
}

impl Costs {
    pub fn note(&mut self, tokens: usize, time: Duration) {
        (self.plain, self.since_plain) =
            if tokens == 1 { (self.plain + 1, 0) } else { (self.plain, self.since_plain + 1) };
        let time = time.as_secs_f64();
        let Some(old) = self.estimate(tokens) else { return self.seconds[0] = (tokens == 1).then_some(time) };
        // A window that had to compile kernels says little.
        let new = if time < old / 2.0 { time } else { old + RECENCY * (time.min(2.0 * old) - old) };
        self.seconds[tokens - 1] = Some(new);
        if tokens == 1 {
            // Sizes that are no longer tried follow the device's pace, and slowly get another chance.
            let hopes: Vec<_> = (2..=MAX_WINDOW).map(|tokens| hope(tokens) * new).collect();
            for (seconds, hope) in self.seconds[1..].iter_mut().zip(hopes) {
                *seconds = seconds.map(|seconds| seconds * new / old).map(|seconds| seconds + 0.002 * (hope - seconds));
            }
        }
    }

    /// The count of drafts, up to `most`, that gives the most tokens a second after `known` tokens.
    pub fn best_length(&self, known: usize, most: usize, record: Record) -> usize {
        let Some(plain) = self.estimate(1).filter(|_| self.plain >= SETTLED && self.since_plain < STALE) else {
            return 0;
        };
        let cost = |drafts| self.estimate(known + drafts).unwrap_or(plain).max(plain);
        let speed = |drafts: usize| {
            let tokens: f64 = (0..=drafts).map(|right| record.0.powi(right as i32)).sum();
            tokens / cost(drafts) / if drafts == 0 { 1.0 } else { MARGIN }
        };
        (0..=most).max_by(|&a, &b| speed(a).total_cmp(&speed(b))).unwrap_or(0)
    }

    fn estimate(&self, tokens: usize) -> Option<f64> {
        self.seconds[tokens - 1].or(self.seconds[0].map(|plain| plain * hope(tokens)))
    }
}

/// What a window is taken to cost until it is measured, in plain ones. Drafts cannot be encoded ahead.
fn hope(tokens: usize) -> f64 {
    1.15 + 0.15 * (tokens - 1) as f64
}
