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
/// Missing experts make windows of one size differ by up to this factor. Beyond it, one had to compile kernels.
const SPREAD: f64 = 4.0;

/// How often one kind of guess has been right lately.
#[derive(Clone, Copy)]
pub struct Record(pub f64);

impl Record {
    pub fn note(&mut self, was_right: bool) {
        self.0 += RECENCY * (f64::from(was_right) - self.0);
    }
}

/// The seconds that a window adds to the time of so many replies, which all have a share in it.
pub struct Costs {
    replies: usize,
    /// By the tokens beyond one for each reply. With none, it is plain decoding.
    seconds: [Option<f64>; MAX_WINDOW],
    /// Plain windows so far, and other windows since the latest.
    plain: usize,
    since_plain: usize,
}

impl Costs {
    pub fn new(replies: usize) -> Self {
        Self { replies, seconds: Default::default(), plain: 0, since_plain: 0 }
    }

    pub fn note(&mut self, tokens: usize, time: Duration) {
        let (extra, time) = (tokens - self.replies, time.as_secs_f64());
        (self.plain, self.since_plain) =
            if extra == 0 { (self.plain + 1, 0) } else { (self.plain, self.since_plain + 1) };
        let Some(old) = self.estimate(extra) else { return self.seconds[0] = (extra == 0).then_some(time) };
        let is_fresh = self.plain < SETTLED && time < old / SPREAD;
        let new = if is_fresh { time } else { old + RECENCY * (time.min(SPREAD * old) - old) };
        self.seconds[extra] = Some(new);
        if extra == 0 {
            // Sizes that are no longer tried follow the device's pace, and slowly get another chance.
            for extra in 1..MAX_WINDOW {
                let (scaled, hope) = (self.seconds[extra].map(|seconds| seconds * new / old), self.hope(extra) * new);
                self.seconds[extra] = scaled.map(|seconds| seconds + 0.002 * (hope - seconds));
            }
        }
    }

    /// How many drafts to take of each offer, for the most tokens a second from a window that has `known` already.
    /// An offer is the most that a reply can draft, and its record.
    pub fn best_lengths(&self, known: usize, offers: &[(usize, Record)]) -> Vec<usize> {
        let mut lengths = vec![0; offers.len()];
        let Some(plain) = self.estimate(0).filter(|_| self.plain >= SETTLED && self.since_plain < STALE) else {
            return lengths;
        };
        // A draft counts only if all before it are right.
        let chances =
            |(offer, &(most, Record(rate))): (usize, _)| (1..=most).map(move |n| (offer, f64::powi(rate, n as i32)));
        let mut drafts: Vec<_> = offers.iter().enumerate().flat_map(chances).collect();
        drafts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let speed = |count: usize| {
            let tokens = self.replies as f64 + drafts[..count].iter().map(|(_, chance)| chance).sum::<f64>();
            let cost = self.estimate(known + count - self.replies).unwrap_or(plain).max(plain);
            tokens / cost / if count == 0 { 1.0 } else { MARGIN }
        };
        let best = (0..=drafts.len().min(MAX_WINDOW - known)).max_by(|&a, &b| speed(a).total_cmp(&speed(b)));
        drafts[..best.unwrap_or(0)].iter().for_each(|&(offer, _)| lengths[offer] += 1);
        lengths
    }

    fn estimate(&self, extra: usize) -> Option<f64> {
        self.seconds[extra].or(self.seconds[0].map(|plain| plain * self.hope(extra)))
    }

    /// What a window is taken to cost until it is measured, in plain ones. Drafts cannot be encoded ahead.
    fn hope(&self, extra: usize) -> f64 {
        1.0 + 0.15 * (1 + extra) as f64 / (0.85 + 0.15 * self.replies as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean count of drafts once it has settled, when each token takes `share` of a plain window's mean time and
    /// a third of the tokens miss an expert, which costs `miss` of that.
    fn settles_at(rate: f64, share: f64, miss: f64) -> f64 {
        let (mut costs, mut random) = (Costs::new(1), fastrand::Rng::with_seed(1));
        let mut window = || {
            let drafts = costs.best_lengths(1, &[(7, Record(rate))])[0];
            let misses = (0..=drafts).filter(|_| random.u8(..3) == 0).count();
            costs.note(1 + drafts, Duration::from_secs_f64(1.0 + share * drafts as f64 + miss * misses as f64));
            drafts as f64
        };
        (0..2000).map(|_| window()).skip(1000).sum::<f64>() / 1000.0
    }

    #[test]
    fn drafts_shorten_as_missing_experts_make_tokens_dear() {
        let [resident, streamed] = [0.0, 6.0].map(|miss| settles_at(0.7, 0.1, miss));
        assert!(resident > 2.5 && streamed < 1.2, "{resident} and {streamed}");
        let hopeless = settles_at(0.3, 0.1, 6.0);
        assert!(hopeless < 0.25, "{hopeless}");
    }

    #[test]
    fn the_likeliest_drafts_of_all_replies_fill_a_window() {
        let mut costs = Costs::new(3);
        (0..SETTLED).for_each(|_| costs.note(3, Duration::from_secs(1)));
        let offers = [(7, Record(0.99)), (7, Record(0.05)), (1, Record(0.999))];
        assert_eq!(costs.best_lengths(3, &offers), [4, 0, 1]);
        assert_eq!(costs.best_lengths(8, &offers), [0, 0, 0]);
    }
}
