use std::sync::Arc;

use super::fixtures::{self, Fixture, NAMES, VOCABULARY};
use super::*;
use crate::cpu::CpuExecutor;
use crate::executor::{Executor, Id, Sampling, Token, Want, Window};

fn open(fixture: &Fixture) -> Gguf {
    Gguf::open(&fixture.write(tempfile::tempdir().unwrap().path())).unwrap()
}

/// Of enough tokens to outgrow the sliding window and the indexer's budget.
fn logits(fixture: &Fixture, window: usize) -> Vec<f32> {
    let mut executor = CpuExecutor::new(Arc::new(build(&open(fixture)).unwrap().graph));
    let token = |position: usize| {
        let id = if position == 9 { fixtures::END_TOKEN } else { (position * position * 31 % VOCABULARY) as u32 };
        Token { id: Id::Known(id), sequence: 0, position, sampling: Sampling::GREEDY }
    };
    let tokens = Vec::from_iter((0..16).map(token));
    let windows =
        tokens.chunks(window).map(|tokens| Window { tokens: tokens.into(), want: Want::Values, input: vec![] });
    windows.flat_map(|window| executor.run(window).unwrap().values).collect()
}

#[test]
fn every_variant_gives_the_same_bits_in_any_window() {
    for name in NAMES {
        let fixture = Fixture::new(name);
        let alone = logits(&fixture, 1);
        let deviation = (alone.iter().map(|logit| logit * logit).sum::<f32>() / alone.len() as f32).sqrt();
        assert!((0.3..4.0).contains(&deviation), "{name}: {deviation}");
        assert!(alone == logits(&fixture, 7), "{name}");
    }
}

#[test]
fn merged_tensors_change_nothing() {
    for merged in NAMES.into_iter().filter(|name| name.ends_with("-merged")) {
        let plain = merged.trim_end_matches("-merged");
        assert!(logits(&Fixture::new(merged), 8) == logits(&Fixture::new(plain), 8), "{merged}");
    }
}
