//! Picks a token's experts.

use super::math::{keep_best, softmax};

/// The ranks that a bonus cannot change.
const PROTECTED_RANKS: usize = 3;
const LARGEST_SCORE: f64 = 1e38;

/// The `top_k` best experts in rank order, with their weights, as [`Moe`](crate::graph::Moe) defines them.
///
/// `boost` says which experts are resident, and gives the bonus that their scores get after the top three ranks.
/// The weights never include it.
pub fn route(scores: &[f64], top_k: usize, boost: Option<(&[bool], f64)>) -> Vec<(usize, f64)> {
    let mut chosen = Vec::from_iter(0..scores.len());
    keep_best(&mut chosen, if boost.is_some() { top_k.min(PROTECTED_RANKS) } else { top_k }, |expert| scores[expert]);
    if let Some((resident, bonus)) = boost {
        let mut rest = (0..scores.len()).filter(|expert| !chosen.contains(expert)).collect();
        keep_best(&mut rest, top_k - chosen.len(), |expert| {
            scores[expert] + if resident[expert] { bonus } else { 0.0 }
        });
        chosen.append(&mut rest);
    }
    let mut weights: Vec<_> =
        chosen.iter().map(|&expert| scores[expert].clamp(-LARGEST_SCORE, LARGEST_SCORE)).collect();
    softmax(&mut weights);
    chosen.into_iter().zip(weights).collect()
}
