use super::*;
use crate::cpu;

/// Logits that reach the sampler unchanged: the stream, plus nothing.
fn passing(vocabulary: usize) -> Arc<Graph> {
    let mut case = Case::new(1);
    let stream = case.input(vocabulary);
    let x = case.input(UNIT);
    let matrix = case.matrix(Format::Q8_0, UNIT, vocabulary);
    let part = case.part(matrix, Finish::Residual(Residual { stream, gain: Gain::Constant(0.0) }), vocabulary);
    let logits = case.project(x, vec![part]);
    case.finish(logits)
}

const SETTINGS: [(f32, u32, f32, f32); 8] = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (1.0, 0, 0.6, 0.0),
    (1.5, 0, 1.0, 0.2),
    (2.0, 300, 0.8, 0.05),
    (1.0, 0, 0.0, 0.0),
    (1e-42, 1, 1.0, 0.0),
];

/// Samples eight rows of logits, each with its own settings, after `change` has been applied to each row.
fn check(vocabulary: usize, rounds: u64, change: impl Fn(&mut [f32])) {
    let graph = passing(vocabulary);
    for gpu in GPUS.iter() {
        let mut executor = guarded(gpu, &graph);
        for round in 0..rounds {
            let mut script = Script::random(&graph, 8, round);
            script.rows().for_each(|row| change(&mut row[..vocabulary]));
            for (token, (temperature, top_k, top_p, min_p)) in script.tokens.iter_mut().zip(SETTINGS) {
                token.sampling = Sampling { temperature, top_k, top_p, min_p, seed: round << 30 };
            }
            let rows = script.input.chunks(vocabulary + UNIT).zip(&script.tokens);
            let expected: Vec<_> =
                rows.map(|(row, token)| cpu::sample(&row[..vocabulary], &token.sampling, token.position)).collect();
            let window = Window { tokens: script.tokens, want: Want::Samples, input: script.input };
            assert_eq!(executor.run(window).unwrap().samples, expected, "round {round}");
        }
    }
}

#[test]
fn samples_match() {
    check(515, 30, |_| {});
    check(5003, 10, |logits| logits.iter_mut().for_each(|logit| *logit = 3.0 * logit.powi(3)));
    check(270_001, 1, |_| {});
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
