//! Routing and sampling.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::cpu::{route, sample};
use crate::executor::Sampling;

const PLAIN: Sampling = Sampling { temperature: 1.0, seed: 5, ..Sampling::GREEDY };

fn ids(route: &[(usize, f64)]) -> Vec<usize> {
    route.iter().map(|&(id, _)| id).collect()
}

#[test]
fn routing_orders_ties_infinities_and_nan() {
    let scores = [f64::NAN, -0.0, f64::NEG_INFINITY, 0.0, 2f64.ln(), -0.0];
    assert_eq!(route(&scores, 3, None), [(4, 0.5), (1, 0.25), (3, 0.25)]);
    assert_eq!(route(&scores, 5, None)[4], (2, 0.0));
    let with_nan = route(&scores, 6, None);
    assert!(ids(&with_nan) == [4, 1, 3, 5, 2, 0] && with_nan.iter().all(|(_, weight)| weight.is_nan()));
    assert_eq!(route(&[f64::INFINITY, 1.0, f64::INFINITY], 2, None), [(0, 0.5), (2, 0.5)]);
    assert_eq!(route(&[f64::NEG_INFINITY; 3], 2, None), [(0, 0.5), (1, 0.5)]);
    assert_eq!(ids(&route(&[f64::NAN; 4], 3, None)), [0, 1, 2]);
}

#[test]
fn the_bonus_changes_only_later_ranks_and_no_weight() {
    let scores = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, -0.5];
    let resident = [false, false, true, false, false, true, true];
    let boosted = route(&scores, 5, Some((&resident, 0.85)));
    assert_eq!(ids(&boosted), [0, 1, 2, 5, 3]);
    assert!((boosted[3].1 / boosted[0].1 - (-0.5f64).exp()).abs() < 1e-12);
    assert_eq!(route(&scores, 2, Some((&resident, 9.0))), route(&scores, 2, None));
}

#[test]
fn greedy_takes_the_first_largest_of_finite_logits() {
    assert_eq!(sample(&[-1.0, -0.0, 0.0], &Sampling::GREEDY, 0), Some(1));
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!([Sampling::GREEDY, PLAIN].map(|sampling| sample(&[1.0, bad], &sampling, 0)), [None; 2]);
    }
    assert_eq!(sample(&[f32::MIN, f32::MAX], &Sampling { temperature: 1e-40, ..PLAIN }, 0), Some(1));
}

#[test]
fn draws_follow_the_tempered_probabilities() {
    let mut counts = [0; 4];
    let logits = [1f32, 4.0, 9.0, 16.0].map(f32::ln);
    for position in 0..20_000 {
        counts[sample(&logits, &Sampling { temperature: 2.0, ..PLAIN }, position).unwrap() as usize] += 1;
    }
    assert!(
        counts.iter().zip([2000, 4000, 6000, 8000]).all(|(count, even)| i32::abs(count - even) < 250),
        "{counts:?}"
    );
}

#[test]
fn the_position_and_both_halves_of_the_seed_decide_the_draw() {
    let draw = |seed, position| sample(&[0.0; 5000], &Sampling { seed, ..PLAIN }, position);
    assert_eq!(draw(1, 1), draw(1, 1));
    assert_eq!(BTreeSet::from([draw(1, 1), draw(2, 1), draw(1 << 32 | 1, 1), draw(1, 2)]).len(), 4);
}

#[test]
fn the_filters_keep_what_a_sort_would() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..100 {
        // So few levels give many ties.
        let logits: Vec<f32> = (0..rng.usize(1..12)).map(|_| f32::from(rng.u8(..6)) * 0.3).collect();
        let [top_p, min_p] = [1.0, 0.0].map(|off| [off, 1.0 - off, rng.f32(), rng.f32()][rng.usize(..4)]);
        let sampling = Sampling { top_k: rng.u32(..12), top_p, min_p, ..PLAIN };

        let mut kept = logits.clone();
        kept.sort_by(|a, b| b.total_cmp(a));
        if let Some(&last) = kept.get((sampling.top_k as usize).wrapping_sub(1)) {
            kept.retain(|&logit| logit >= last);
        }
        let mass = |count: usize| kept[..count].iter().map(|logit| logit.exp()).sum::<f32>();
        let count = (1..=kept.len()).find(|&count| mass(count) >= top_p * mass(kept.len())).unwrap();
        let stays = |&id: &usize| logits[id] >= kept[count - 1] && (logits[id] - kept[0]).exp() >= min_p;

        let drawn = (0..600).map(|position| sample(&logits, &sampling, position).unwrap() as usize);
        let expected = BTreeSet::from_iter((0..logits.len()).filter(stays));
        assert_eq!(BTreeSet::from_iter(drawn), expected, "{logits:?} {sampling:?}");
    }
}

#[test]
fn passing_over_blocks_changes_no_draw() {
    use crate::executor::scramble;
    let mut rng = Rng::with_seed(2);
    for position in 0..300 {
        let spread = [0.01, 0.3, 3.0][position % 3];
        let logits: Vec<f32> =
            (0..rng.usize(1..3000)).map(|_| f32::from(rng.u8(..)) * rng.f32().sqrt() * spread).collect();
        let mut order = Vec::from_iter(0..logits.len() as u32);
        order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let top_k = [0, 1, 7, 40, 900][position % 5];
        assert_eq!(crate::cpu::likeliest(&logits, top_k), order[..top_k.min(order.len())]);

        let sampling = Sampling { top_k: top_k as u32, temperature: 4.0, ..PLAIN };
        let last = order.get(top_k.wrapping_sub(1)).map_or(f32::MIN, |&id| logits[id as usize]);
        let [first_key, second_key] = sampling.keys(position);
        let score = |id: u32| {
            let uniform =
                (f64::from(scramble(scramble(id ^ first_key).wrapping_add(second_key))) + 0.5) / 2f64.powi(32);
            f64::from(logits[id as usize]) / 4.0 - (-(-uniform).ln_1p()).ln()
        };
        let kept = order.into_iter().filter(|&id| logits[id as usize] >= last);
        assert_eq!(sample(&logits, &sampling, position), kept.max_by(|&a, &b| score(a).total_cmp(&score(b))));
    }
}
