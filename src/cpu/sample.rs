//! Draws a token from logits, in linear time, by the same rule as the GPU.
//!
//! A token's *distance* is how far its logit lies below the largest, divided by the temperature.

use crate::executor::{Sampling, scramble};

/// Tokens at this distance or more are never drawn.
const HORIZON: f64 = 32.0;

/// The token that follows `position`, or `None` if a logit is not finite.
pub fn sample(logits: &[f32], sampling: &Sampling, position: usize) -> Option<u32> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let (likeliest, largest) = first_largest((0..).zip(logits.iter().map(|&logit| f64::from(logit))))?;
    if sampling.temperature == 0.0 {
        return Some(likeliest);
    }
    let distances = logits.iter().map(|&logit| (largest - f64::from(logit)) / f64::from(sampling.temperature));
    let candidates = (0..).zip(distances).filter(|(_, distance)| (0.0..HORIZON).contains(distance));
    let cutoff = cutoff(candidates.clone().map(|(_, distance)| distance).collect(), sampling);

    // Adding Gumbel noise and taking the largest draws each token with its probability.
    let [first_key, second_key] = sampling.keys(position);
    let noisy = candidates.filter(|&(_, distance)| distance <= cutoff).map(|(id, distance): (u32, _)| {
        let bits = scramble(scramble(id ^ first_key).wrapping_add(second_key));
        let uniform = (f64::from(bits) + 0.5) / 2f64.powi(32);
        (id, -distance - (-(-uniform).ln_1p()).ln())
    });
    first_largest(noisy).map(|(id, _)| id)
}

fn first_largest(scores: impl Iterator<Item = (u32, f64)>) -> Option<(u32, f64)> {
    scores.reduce(|best, next| if next.1 > best.1 { next } else { best })
}

/// The largest distance that top-k, top-p and min-p all keep.
fn cutoff(mut distances: Vec<f64>, sampling: &Sampling) -> f64 {
    let mut cutoff = HORIZON;
    if (1..distances.len()).contains(&(sampling.top_k as usize)) {
        cutoff = *distances.select_nth_unstable_by(sampling.top_k as usize - 1, f64::total_cmp).1;
        distances.retain(|&distance| distance <= cutoff);
    }
    if sampling.top_p < 1.0 {
        let needed = f64::from(sampling.top_p) * mass(&distances);
        cutoff = distance_reaching(&mut distances, needed);
    }
    cutoff.min(-f64::from(sampling.min_p).ln()).max(0.0)
}

fn mass(distances: &[f64]) -> f64 {
    distances.iter().map(|distance| (-distance).exp()).sum()
}

/// The distance at which the nearest tokens' mass reaches `needed`. Halving the range avoids a sort.
fn distance_reaching(mut distances: &mut [f64], mut needed: f64) -> f64 {
    while distances.len() > 1 {
        let middle = distances.len() / 2;
        distances.select_nth_unstable_by(middle, f64::total_cmp);
        let (near, far) = distances.split_at_mut(middle);
        let near_mass = mass(near);
        (distances, needed) = if near_mass >= needed { (near, needed) } else { (far, needed - near_mass) };
    }
    distances.first().copied().unwrap_or(0.0)
}
