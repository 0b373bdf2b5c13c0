use std::sync::Arc;

use super::fixtures::{self, Fixture, NAMES, VOCABULARY};
use super::*;
use crate::cpu::CpuExecutor;
use crate::executor::{Executor, Id, Sampling, Token, Want, Window};
use crate::gguf::{self, Tensor};
use crate::graph::{Feed, Op, Rope};
use crate::quant::Format;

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

fn changed(name: &str, change: impl FnOnce(&mut Fixture)) -> Fixture {
    let mut fixture = Fixture::new(name);
    change(&mut fixture);
    fixture
}

fn zeros(name: &str, shape: &[usize]) -> Tensor {
    Tensor::from_bytes(name, shape, Format::F32, vec![0; 4 * shape.iter().product::<usize>()])
}

#[track_caller]
fn assert_refused(name: &str, cause: &str, change: impl FnOnce(&mut Fixture)) {
    let error = build(&open(&changed(name, change))).unwrap_err().to_string();
    assert!(error.contains(&format!("{name}.gguf: ")) && error.contains(cause), "{error}");
}

/// A fixture proves something about an op only if its logits depend on that op's weights.
#[test]
fn every_kind_of_tensor_is_needed_and_matters() {
    for name in ["gpt-oss", "qwen4exp"] {
        let sound = Fixture::new(name);
        let expected = logits(&sound, 8);
        let mut kinds = std::collections::HashSet::new();
        for (index, tensor) in sound.tensors.iter().enumerate() {
            if !kinds.insert(tensor.name.replace(char::is_numeric, "")) {
                continue;
            }
            let without = logits(&changed(name, |model| model.tensors[index] = zeros(&tensor.name, &tensor.shape)), 8);
            let change = expected.iter().zip(without).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(change > 0.01, "{name}, {}: {change}", tensor.name);
            let misshapen = zeros(&tensor.name, &[tensor.shape[0] + 1, 2]);
            assert_refused(name, "tensor ", |model| model.tensors[index] = misshapen);
        }
    }
}

#[test]
fn what_is_missing_or_not_implemented_is_refused_by_name() {
    let supported =
        "\"llama\" is not supported; these are: granitemoe, qwen3moe, gpt-oss, qwen3next, qwen35moe, qwen4exp";
    assert_refused("qwen3moe", supported, |model| {
        drop(model.keys.insert("general.architecture".into(), "llama".into()))
    });
    assert_refused("qwen3moe", "key prism.hadamard.version", |model| {
        model.keys.insert("prism.hadamard.version".into(), 1.into());
    });
    for tensor in ["blk.1.ffn_up_exps.scale", "blk.2.attn_norm.weight", "blk.0.attn_sinks.weight"] {
        assert_refused("qwen3moe", &format!("tensor {tensor} is not"), |model| model.tensors.push(zeros(tensor, &[6])));
    }
    assert_refused("qwen35moe-merged", "tensor blk.0.ssm_beta.weight is not", |model| {
        model.tensors.push(zeros("blk.0.ssm_beta.weight", &[256, 6]));
    });
    for tensor in ["blk.3.attn_k_norm.weight", "blk.0.ffn_gate_inp_shexp.weight", "output_hc_up.weight"] {
        let cause = format!("tensor {tensor} is missing");
        assert_refused("qwen4exp", &cause, |model| model.tensors.retain(|other| other.name != tensor));
    }
    assert_refused("granitemoe", "no RoPE", |model| model.set("rope.scaling.finetuned", false));
    let keys: [(&str, gguf::Value); _] = [
        ("rope.freq_base_swa", 5f32.into()),
        ("attention.rope_pattern", vec![true, false, true, true].into()),
        ("final_logit_softcapping", 30f32.into()),
        ("expert_weights_norm", false.into()),
        ("expert_gating_func", 2.into()),
        ("attention.sliding_window", 64.into()),
        ("attention.value_length", 64.into()),
        ("attention.indexer.top_k", 9.into()),
        ("rope.scaling.type", "longrope".into()),
        ("rope.dimension_sections", vec![2, 2, 2, 2].into()),
        ("rope.freq_base", f32::NAN.into()),
        ("ple.layers", vec![0, 2].into()),
        ("invented_tomorrow", 1.into()),
    ];
    for (key, value) in keys {
        assert_refused("qwen4exp", &format!("key qwen4exp.{key} "), |model| model.set(key, value));
    }
}

#[test]
fn no_value_of_a_key_causes_a_panic() {
    for name in ["gpt-oss", "qwen3next-merged", "qwen4exp-merged"] {
        let mut model = Fixture::new(name);
        let mut refusals = 0;
        for (key, sound) in model.keys.clone() {
            for value in [0.into(), 1.into(), (1 << 20).into(), u64::MAX.into(), vec![u64::MAX; 4].into()] {
                model.keys.insert(key.clone(), value);
                refusals += usize::from(build(&open(&model)).is_err());
            }
            model.keys.insert(key, sound);
        }
        assert!(refusals > 3 * model.keys.len(), "{name}: {refusals}");
    }
}

#[test]
fn equivalent_keys_change_nothing() {
    let same = |name, change: fn(&mut Fixture)| logits(&changed(name, change), 8) == logits(&Fixture::new(name), 8);
    assert!(same("qwen35moe", |model| {
        model.set("full_attention_interval", 3);
        model.set("attention.recurrent_layers", vec![true, false, true, false]);
        model.set("rope.dimension_sections", vec![3, 3, 2, 0]);
        model.set("expert_weights_norm", true);
        model.set("vision.block_count", 27);
        model.set("attention.rope_pattern", vec![true; 4]);
        model.set("rope.scaling.yarn_beta_fast", 16f32);
    }));
    assert!(same("gpt-oss", |model| {
        model.set("rope.freq_base_swa", 1000f32);
        model.set("attention.key_length_swa", 32);
        model.set("expert_gating_func", 3);
    }));
    assert!(same("gpt-oss", |model| model.set("attention.sliding_window_pattern", vec![true, false])));
    assert!(!same("gpt-oss", |model| model.set("attention.sliding_window_pattern", 1)));
    assert!(!same("qwen4exp", |model| model.set("attention.compress_ratios", 0)));
}

#[test]
fn yarn_stretches_the_slow_pairs() {
    let stretches = |truncate| {
        let model = changed("gpt-oss", |model| {
            model.set("rope.freq_base", 150_000f32);
            model.set("rope.scaling.factor", 32f32);
            model.set("rope.scaling.original_context_length", 4096);
            model.set("rope.scaling.yarn_truncate", truncate);
        });
        let graph = build(&open(&model)).unwrap().graph;
        let Op::Feed(Feed { source: Source::Angles { rope: Rope { frequencies, magnitude, .. }, .. }, .. }) =
            &graph.ops[0]
        else {
            panic!("the angles come first");
        };
        assert!((magnitude - 1.34657).abs() < 1e-5);
        [3, 6, 9].map(|pair| (1e3 * frequencies[pair] * 150_000f64.powf(pair as f64 / 16.0) + 1e-6).floor())
    };
    // The ramp runs from pair 4.046 to 8.699, or from 4 to 9.
    assert_eq!([stretches(false), stretches(true)], [[1000.0, 593.0, 31.0], [1000.0, 612.0, 31.0]]);
}

#[test]
fn ops_are_ordered_for_few_dispatches() {
    for name in NAMES {
        let Graph { ops, head, .. } = build(&open(&Fixture::new(name))).unwrap().graph;
        let mut projected = std::collections::HashSet::new();
        let first_computed = ops.iter().position(|op| !matches!(op, Op::Feed(_))).unwrap();
        for (index, op) in ops.iter().enumerate() {
            let in_place = match op {
                Op::Norm(norm) => ops[index - 1].writes() == [norm.x],
                Op::Project(project) => projected.insert(project.x),
                Op::Feed(Feed { source: Source::Ngram(_), .. }) => matches!(ops[index + 2], Op::NgramMix(_)),
                Op::Feed(_) => index < first_computed,
                _ => true,
            };
            assert!(in_place, "{name}, op {index}");
        }
        assert_eq!(Some(head), ops.iter().rposition(|op| matches!(op, Op::Norm(_))));
    }
}

#[test]
fn the_moe_stack_needs_only_the_experts() {
    for (name, layers) in [("qwen4exp-merged", 4), ("gpt-oss", 2)] {
        let model = changed(name, |model| model.tensors.retain(|tensor| tensor.name.contains(".ffn_")));
        let graph = moe_stack(&open(&model)).unwrap();
        assert_eq!(graph.ops.len(), 1 + 3 * layers);
        let input = Vec::from_iter((0..fixtures::WIDTH).map(|i| (i % 7) as f32 - 3.0));
        let tokens = vec![Token { id: Id::Known(0), sequence: 0, position: 0, sampling: Sampling::GREEDY }];
        let window = Window { tokens, want: Want::Values, input: input.clone() };
        let output = CpuExecutor::new(Arc::new(graph)).run(window).unwrap().values;
        assert!(output != input && output.iter().zip(input).all(|(out, x)| (out - x).abs() < 1.5), "{name}");
    }
}

#[test]
fn a_model_with_text_has_a_token_for_each_logit() {
    let gguf = open(&Fixture::new("qwen3moe").with_text());
    let model = build(&gguf).unwrap();
    assert_eq!((model.name, model.context, model.layers, model.experts, model.top_k), ("qwen3moe", 4096, 2, 7, 3));
    assert_eq!(gguf.required::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().len(), model.vocabulary);
}
