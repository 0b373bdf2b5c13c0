use super::*;

/// After `change` has been applied to each row of logits.
fn check(vocabulary: usize, rounds: u64, change: impl Fn(&mut [f32])) {
    for gpu in GPUS.iter() {
        let settings = Settings { guarded: true, ..Default::default() };
        check::exact::samples(gpu, &settings, vocabulary, rounds, &change).unwrap();
    }
}

#[test]
fn samples_match() {
    check(515, 30, |_| {});
    check(5003, 10, |logits| logits.iter_mut().for_each(|logit| *logit = 3.0 * logit.powi(3)));
    check(270_001, 1, |_| {});
}

#[test]
fn samples_match_where_the_likeliest_lie_together() {
    // The fourth block's best is then below thousands of tokens.
    check(5003, 10, |logits| (0..).zip(logits).for_each(|(id, logit)| *logit = 0.1 * *logit - 1e-3 * id as f32));
}

#[test]
fn ties_at_a_cutoff_all_stay() {
    check(5003, 5, |logits| logits.iter_mut().for_each(|logit| *logit = logit.round()));
}

#[test]
fn logits_that_are_not_finite_give_no_sample() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        check(5003, 1, |logits| logits[4100] = bad);
    }
}
