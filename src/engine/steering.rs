//! Sampling on the host, for the options that need a token's logits there.

use std::collections::HashMap;

use super::request::{Grammar, Request};
use super::transcript::Transcript;
use super::{Odds, Penalties};
use crate::executor::Sampling;
use crate::text::grammar::refused;
use crate::{Error, Result, cpu};

/// How far back in the prompt and the reply [`Penalties::repetition`] looks.
const RECENT: usize = 64;
/// The logit of a token that must not be drawn. The sampler takes only finite ones.
const BANNED: f32 = f32::MIN;

pub(super) struct Steering {
    penalties: Penalties,
    /// How often the reply has used each token.
    uses: HashMap<u32, u32>,
    bias: Vec<(u32, f32)>,
    likeliest: Option<usize>,
    grammar: Option<Grammar>,
}

impl Steering {
    /// `None` if the device can sample by itself.
    pub fn new(request: &mut Request) -> Option<Self> {
        let options = &request.options;
        let is_plain = options.penalties == Penalties::default()
            && options.logit_bias.is_empty()
            && options.log_probabilities.is_none()
            && request.grammar.is_none();
        (!is_plain).then(|| Self {
            penalties: options.penalties,
            uses: HashMap::new(),
            bias: options.logit_bias.clone(),
            likeliest: options.log_probabilities,
            grammar: request.grammar.take(),
        })
    }

    /// Works out which tokens may come next, while the device computes their logits. A failure comes again then.
    pub fn prepare(&mut self, text: &Transcript) {
        if let Some(grammar) = self.grammar.as_mut().filter(|grammar| grammar.mask.is_none() && grammar.binds(text)) {
            grammar.mask = grammar.matcher.compute_mask_or_eos().ok();
        }
    }

    /// Draws the token that follows `ids`.
    pub fn sample(
        &mut self,
        logits: &[f32],
        ids: &[u32],
        sampling: &Sampling,
        text: Option<&Transcript>,
    ) -> Result<u32> {
        let not_finite = Error::NotFinite(ids.len() - 1);
        if !cpu::are_finite(logits) {
            return Err(not_finite);
        }
        let mut logits = logits.to_vec();
        self.adjust(&mut logits, ids);
        let draw = |logits: &[f32]| cpu::sample(logits, sampling, ids.len() - 1).ok_or(not_finite);
        let id = match self.grammar.as_mut().zip(text) {
            Some((grammar, text)) => grammar.follow(&mut logits, text, draw)?,
            None => draw(&logits)?,
        };
        *self.uses.entry(id).or_default() += 1;
        Ok(id)
    }

    pub fn odds(&self, logits: &[f32], id: u32) -> Option<Odds> {
        let count = self.likeliest?;
        let total = cpu::log_total(logits);
        let log_probability = |id: u32| (f64::from(logits[id as usize]) - total) as f32;
        let likeliest = cpu::likeliest(logits, count).into_iter().map(|id| (id, log_probability(id))).collect();
        Some(Odds { log_probability: log_probability(id), likeliest })
    }

    fn adjust(&self, logits: &mut [f32], ids: &[u32]) {
        let Penalties { repetition, presence, frequency } = self.penalties;
        let mut change = |id: u32, to: &dyn Fn(f32) -> f32| {
            // The margin keeps what a bias has banned above what a grammar has.
            logits[id as usize] = to(logits[id as usize]).clamp(BANNED / 2.0, -BANNED / 2.0);
        };
        let mut recent = ids[ids.len().saturating_sub(RECENT)..].to_vec();
        recent.sort_unstable();
        recent.dedup();
        for id in recent {
            change(id, &|logit| if logit > 0.0 { logit / repetition } else { logit * repetition });
        }
        for (&id, &uses) in &self.uses {
            change(id, &|logit| logit - presence - frequency * uses as f32);
        }
        for &(id, bias) in &self.bias {
            change(id, &|logit| logit + bias);
        }
    }
}

impl Grammar {
    fn binds(&self, text: &Transcript) -> bool {
        self.is_whole || text.parser.is_answering() && !text.parser.is_calling()
    }

    fn follow(
        &mut self,
        logits: &mut [f32],
        text: &Transcript,
        draw: impl FnOnce(&[f32]) -> Result<u32>,
    ) -> Result<u32> {
        let Transcript { tokenizer, parser, .. } = text;
        if !self.binds(text) {
            // The reply must not end before its answer.
            let ends = tokenizer.ends().iter().filter(|_| !parser.is_calling());
            ends.for_each(|&id| logits.get_mut(id as usize).into_iter().for_each(|logit| *logit = BANNED));
            return draw(logits);
        }
        let mut allowed = self.mask.take().map_or_else(|| self.matcher.compute_mask_or_eos().map_err(refused), Ok)?;
        let detours: Vec<u32> = parser.detours().filter(|_| !self.is_whole).collect();
        detours.iter().for_each(|&id| allowed.allow_token(id));
        let (known, padding) = logits.split_at_mut(tokenizer.len().min(logits.len()));
        padding.fill(BANNED);
        for (logits, &word) in known.chunks_mut(32).zip(allowed.as_slice()) {
            match word {
                0 => logits.fill(BANNED),
                u32::MAX => {}
                _ => (0..)
                    .zip(logits)
                    .for_each(|(bit, logit)| *logit = if word >> bit & 1 == 0 { BANNED } else { *logit }),
            }
        }
        let id = draw(logits)?;
        if !detours.contains(&id) && !tokenizer.is_end(id) {
            self.matcher.consume_token(id).map_err(refused)?;
        }
        Ok(id)
    }
}
