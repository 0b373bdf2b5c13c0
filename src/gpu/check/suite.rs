//! The trials of `moebius check`. The tests run them too, and more.

use std::sync::Arc;

use super::layers::{self, AttentionLayer, ExpertLayer, PLAIN, Sees};
use super::trial::{Tolerance, Trial};
use crate::gguf::Gguf;
use crate::graph::{Graph, Pairing};
use crate::models::{self, fixtures};
use crate::quant::Format;
use crate::{Error, Result};

pub const DENSE_TOLERANCE: f64 = 2e-6;
pub const EXPERTS_TOLERANCE: f64 = 1e-5;
/// A key that rounds to the other f16 on one side moves a result by about this much.
pub const ATTENTION_TOLERANCE: f64 = 1e-3;
/// Both operands of every product are rounded to f16.
pub const PROMPT_TOLERANCE: f64 = 3e-3;

pub fn trial(
    name: impl Into<String>,
    graph: Arc<Graph>,
    tokens: usize,
    schedules: &'static [&'static [usize]],
    tolerance: impl Into<Tolerance>,
) -> Trial {
    Trial { name: name.into(), graph, tokens, schedules, tolerance: tolerance.into() }
}

/// All of them in their groups, the most telling first, since a slow compiler may not reach the end.
pub fn groups() -> Result<[(&'static str, Vec<Trial>); 7]> {
    let models = ["granitemoe", "gpt-oss", "qwen3moe", "qwen35moe", "qwen4exp"].map(model_in_windows);
    Ok([
        ("models in windows", models.into_iter().collect::<Result<_>>()?),
        ("models in chunks", models_in_chunks()?),
        ("attention", heads().into_iter().chain(reaches()).collect()),
        ("recurrence and streams", recurrent().chain(streams()).collect()),
        ("products", dense().into()),
        ("experts", experts().into()),
        ("products of prompts", prompt_products().into()),
    ])
}

/// A tiny model, mapped from a file as users' models are.
pub fn model(name: &str) -> Result<Arc<Graph>> {
    let folder = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
    let file = Gguf::open(&fixtures::Fixture::new(name).try_write(folder.path())?)?;
    Ok(Arc::new(models::build(&file)?.graph))
}

pub fn model_in_windows(name: &str) -> Result<Trial> {
    Ok(trial(name, model(name)?, 29, &[&[1], &[8, 5]], 3e-3))
}

pub fn models_in_chunks() -> Result<Vec<Trial>> {
    // A near-tie among experts or blocks may fall the other way for a few tokens.
    let tolerance = Tolerance { error: 1e-2, strays: 4 };
    let in_chunks = |name| Ok(trial(name, model(name)?, 32, &[&[32], &[9, 13, 10]], tolerance));
    ["granitemoe-shared", "gpt-oss-merged", "qwen3next", "qwen4exp"].into_iter().map(in_chunks).collect()
}

pub fn heads() -> [Trial; 3] {
    let extras = AttentionLayer { pairing: Pairing::Halves, extras: true, ..PLAIN };
    let heads = |layer: AttentionLayer, schedules| {
        trial(format!("heads of {}", layer.size), layer.graph(), 20, schedules, ATTENTION_TOLERANCE)
    };
    [
        heads(PLAIN, &[&[1], &[8, 3]]),
        heads(AttentionLayer { heads: 12, key_heads: 1, size: 256, ..extras }, &[&[1], &[7]]),
        heads(AttentionLayer { heads: 3, key_heads: 3, size: 40, rotated: 8, ..extras }, &[&[5]]),
    ]
}

pub fn reaches() -> [Trial; 4] {
    let sliding =
        |size| (format!("the last {size}"), AttentionLayer { sees: Sees::Sliding(size), extras: true, ..PLAIN });
    let selected = |blocks| {
        let layer = AttentionLayer { sees: Sees::Blocks(blocks), rotated: 16, pairing: Pairing::Halves, ..PLAIN };
        (format!("{blocks} selected blocks"), layer)
    };
    [(sliding(5), 40), (sliding(300), 330), (selected(3), 60), (selected(70), 320)]
        .map(|((name, layer), tokens)| trial(name, layer.graph(), tokens, &[&[8], &[1, 7]], ATTENTION_TOLERANCE))
}

pub fn recurrent() -> impl Iterator<Item = Trial> {
    // Each schedule starts again at position 0, on the state that the last one left.
    let schedules: &[&[usize]] = &[&[1], &[8, 3, 2]];
    let nets = layers::delta_nets().into_iter().zip(1..);
    nets.map(move |(graph, number)| trial(format!("delta net {number}"), graph, 30, schedules, 2e-5)).chain([trial(
        "n-gram mix",
        layers::ngram_mix(),
        30,
        schedules,
        1e-5,
    )])
}

pub fn streams() -> [Trial; 2] {
    [3, 4].map(|count| trial(format!("{count} streams"), layers::streams(count), 11, &[&[1], &[8, 3]], 1e-5))
}

pub fn dense() -> [Trial; Format::ALL.len()] {
    Format::ALL.map(|format| trial(format.name(), layers::product(format, 2560, 37), 5, &[&[1], &[5]], DENSE_TOLERANCE))
}

fn experts() -> [Trial; Format::ALL.len()] {
    Format::ALL
        .map(|format| trial(format.name(), ExpertLayer::plain(format).graph(), 8, &[&[1], &[8]], EXPERTS_TOLERANCE))
}

pub fn prompt_products() -> [Trial; Format::ALL.len()] {
    Format::ALL
        .map(|format| trial(format.name(), layers::product(format, 256, 37), 32, &[&[32], &[9, 23]], PROMPT_TOLERANCE))
}
