//! Sequences, the queue and faulty windows, on whole models.

use std::ops::Range;
use std::sync::Arc;

use super::token;
use crate::cpu::CpuExecutor;
use crate::executor::{Executor, Id, MAX_SEQUENCES, Token, Want, Window};
use crate::gguf::Gguf;
use crate::models::{self, fixtures};

/// Between them, these have every kind of state.
const STATEFUL: [&str; 2] = ["gpt-oss", "qwen4exp"];

fn executor(name: &str) -> CpuExecutor {
    CpuExecutor::new(graph(name))
}

fn graph(name: &str) -> Arc<crate::graph::Graph> {
    let gguf = Gguf::open(&fixtures::write(name, tempfile::tempdir().unwrap().path())).unwrap();
    Arc::new(models::build(&gguf).unwrap().graph)
}

/// Tokens of one of several texts.
fn tokens(text: u32, sequence: usize, positions: Range<usize>) -> Vec<Token> {
    positions.map(|position| token(sequence, position, 10 + text + 13 * position as u32)).collect()
}

fn window(tokens: Vec<Token>, want: Want) -> Window {
    Window { tokens, want, input: vec![] }
}

fn logits(executor: &mut CpuExecutor, tokens: Vec<Token>) -> Vec<f32> {
    tokens.chunks(8).flat_map(|tokens| executor.run(window(tokens.into(), Want::Values)).unwrap().values).collect()
}

#[test]
fn position_0_forgets_the_earlier_text() {
    for name in STATEFUL {
        let mut executor = executor(name);
        let fresh = logits(&mut executor, tokens(0, 0, 0..14));
        assert!(logits(&mut executor, tokens(1, 0, 0..14)) != fresh);
        assert!(logits(&mut executor, tokens(0, 0, 0..14)) == fresh, "{name}");
    }
}

#[test]
fn neither_neighbours_nor_threads_nor_a_skipped_head_change_a_bit() {
    for name in STATEFUL {
        let mut executor = executor(name);
        let alone = [0, 1].map(|text| {
            let all = logits(&mut executor, tokens(text, 0, 0..12));
            all[8 * fixtures::VOCABULARY..].to_vec()
        });
        let both = |positions: Range<usize>| [tokens(0, 5, positions.clone()), tokens(1, 2, positions)].concat();
        for threads in [1, 5] {
            let together = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                for positions in [0..4, 4..8] {
                    assert_eq!(executor.run(window(both(positions), Want::Nothing)).unwrap(), Default::default());
                }
                logits(&mut executor, both(8..12))
            });
            assert!(together == alone.concat(), "{name}");
        }
    }
}

#[test]
fn the_fast_executor_is_close_to_the_oracle_and_has_the_same_bits_in_chunks() {
    for name in ["granitemoe-shared", "gpt-oss-merged", "qwen3next-merged", "qwen4exp"] {
        let mut fast = CpuExecutor::fast(graph(name));
        let all = Vec::from_iter((0..23).map(|position| token(0, position, 11 * position as u32)));
        let alone = Vec::from_iter(all.iter().flat_map(|&token| logits(&mut fast, vec![token])));
        assert!(fast.run(window(all.clone(), Want::Values)).unwrap().values == alone, "{name}");
        let last = &alone[22 * fixtures::VOCABULARY..];
        let expected = [vec![None; 22], vec![crate::cpu::sample(last, &all[22].sampling, 22)]].concat();
        assert_eq!(fast.run(window(all.clone(), Want::Samples)).unwrap().samples, expected);

        // Most of the error comes from the odd key or value that rounds to another f16.
        let exact = logits(&mut executor(name), all);
        let error: f32 = alone.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / exact.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(error < 1e-4, "{name}: {error}");
    }
}

#[test]
fn only_plain_attention_rewinds() {
    let mut plain = executor("qwen3moe");
    let straight = logits(&mut plain, tokens(0, 0, 0..8));
    logits(&mut plain, [tokens(0, 0, 0..3), tokens(1, 0, 3..11)].concat());
    assert!(logits(&mut plain, tokens(0, 0, 3..8)) == straight[3 * fixtures::VOCABULARY..]);
    for name in ["gpt-oss", "qwen35moe", "qwen4exp"] {
        let mut executor = executor(name);
        logits(&mut executor, tokens(0, 0, 0..3));
        assert!(executor.run(window(tokens(0, 0, 2..3), Want::Values)).is_err(), "{name}");
    }
}

#[test]
fn a_queued_window_continues_from_the_sample_before_it_despite_a_release() {
    let mut executor = executor("qwen4exp");
    executor.submit(window(tokens(0, 0, 0..3), Want::Samples)).unwrap();
    executor.submit(window(vec![Token { id: Id::Sampled(2), ..token(0, 3, 0) }], Want::Values)).unwrap();
    executor.release(0);
    let sampled = executor.wait().unwrap().samples[2].unwrap();
    let next = executor.wait().unwrap().values;
    assert!(executor.wait().is_err() && executor.run(window(tokens(0, 0, 4..5), Want::Values)).is_err());

    let known = logits(&mut executor, [tokens(0, 0, 0..3), vec![token(0, 3, sampled)]].concat());
    let rows = Vec::from_iter(known.chunks(fixtures::VOCABULARY));
    assert!(rows[2].iter().all(|&logit| logit <= rows[2][sampled as usize]) && rows[3] == next);
}

#[test]
fn faulty_windows_are_refused_and_change_nothing() {
    let mut executor = executor("granitemoe");
    let expected = logits(&mut executor, tokens(0, 0, 0..3));
    logits(&mut executor, tokens(0, 0, 0..2));
    let faults = [
        (vec![], "1 to 128 tokens"),
        (tokens(0, 0, 0..129), "1 to 128 tokens"),
        ([tokens(0, 0, 0..8), tokens(0, 1, 0..1)].concat(), "1 to 8 tokens"),
        (tokens(0, MAX_SEQUENCES, 0..1), "sequence 8"),
        (tokens(0, 0, 3..4), "position 3"),
        (vec![token(0, 0, 1), token(0, 2, 1)], "position 2"),
        (vec![token(0, 0, 1), token(0, 1, fixtures::VOCABULARY as u32)], "vocabulary of 271"),
        (vec![Token { id: Id::Sampled(0), ..token(0, 2, 0) }], "sampled nothing"),
    ];
    for (tokens, cause) in faults {
        let error = executor.run(window(tokens, Want::Values)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(executor.run(Window { input: vec![0.0], ..window(tokens(0, 0, 0..1), Want::Values) }).is_err());
    assert!(logits(&mut executor, tokens(0, 0, 2..3)) == expected[2 * fixtures::VOCABULARY..]);
}

#[test]
fn a_profile_names_each_op() {
    let timings = executor("granitemoe").profile(window(tokens(0, 0, 0..1), Want::Samples)).unwrap();
    let layer = ["norm", "qkv", "attention", "attention out", "norm", "router", "experts"];
    let names = Vec::from_iter(timings.iter().map(|timing| timing.name));
    assert_eq!(names, [&["feed", "embed"][..], &layer, &layer, &["norm", "head"]].concat());
}
