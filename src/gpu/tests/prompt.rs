//! Chunks against the CPU, with each adapter's cooperative matrices and without them.

use std::time::Duration;

use super::attention::{PLAIN, Sees};
use super::*;
use crate::executor::MAX_WINDOW;
use crate::gpu::launch::prompt::{self, Shape};
use crate::gpu::pace::Pace;
use crate::gpu::plan::{Extent, MatrixUnit};

const TOLERANCE: f64 = suite::PROMPT_TOLERANCE;

fn variants() -> Vec<Gpu> {
    let mut gpus = GPUS.clone();
    for mut gpu in GPUS.iter().filter(|gpu| gpu.target.matrices.native).cloned() {
        gpu.target.matrices = MatrixUnit::EMULATED;
        gpus.push(gpu);
    }
    gpus
}

/// Every schedule of `chunks` must give the same bits. Then chunks and windows take turns on the same state.
fn check(label: &str, graph: &Arc<Graph>, script: &Script, chunks: &[&[usize]], mixed: &[usize]) {
    let expected = script.on_cpu(graph);
    for gpu in variants() {
        let mut executor = guarded(&gpu, graph);
        script.check_executor(label, &mut executor, &expected, chunks, TOLERANCE);
        if !mixed.is_empty() {
            script.check_executor(label, &mut executor, &expected, &[mixed], TOLERANCE);
        }
    }
}

#[test]
fn whole_models_match_however_the_prompt_is_cut() {
    for trial in suite::models_in_chunks().unwrap() {
        for gpu in GPUS.iter() {
            trial.run(gpu, &Settings::default()).unwrap_or_else(|error| panic!("{}: {error}", trial.name));
        }
    }
}

#[test]
fn a_chunk_samples_its_last_token_for_the_next_window() {
    let graph = super::models::graph("granitemoe-shared");
    let script = Script::random(&graph, 20, 2);
    let window = |tokens: &[Token]| Window { tokens: tokens.to_vec(), want: Want::Samples, input: Vec::new() };
    let follow = |executor: &mut dyn Executor, last| {
        let next = Token { id: Id::Sampled(last), ..token(0, 20) };
        executor.run(Window { want: Want::Values, ..window(&[next]) }).unwrap().values
    };
    let mut cpu = CpuExecutor::new(graph.clone());
    let samples = script.tokens.chunks(5).map(|tokens| cpu.run(window(tokens)).unwrap().samples[4]);
    let (sample, expected) = (samples.last().unwrap(), follow(&mut cpu, 4));
    for gpu in GPUS.iter() {
        let mut executor = guarded(gpu, &graph);
        let samples = executor.run(window(&script.tokens)).unwrap().samples;
        assert_eq!(samples, [vec![None; 19], vec![sample]].concat());
        assert_close("next", &follow(&mut executor, 19), &expected, expected.len(), 1e-2);

        let mixed = [&script.tokens[..9], &[token(1, 0)]].concat();
        assert!(executor.run(window(&mixed)).unwrap_err().to_string().contains("one sequence"));
    }
}

#[test]
fn products_match_with_odd_shapes_and_activations_beyond_f16() {
    let mut case = Case::new(1);
    let x = case.input(96);
    let [gate, up] = [Format::MXFP4, Format::IQ4_NL].map(|format| case.matrix(format, 96, 2816));
    let part = case.part(gate, Finish::SwiGlu { up }, 2816);
    let hidden = case.project(x, vec![part]);
    // Few and long rows, which are split unevenly.
    let out = case.linear(hidden, Format::Q6_K, 131);
    let graph = case.finish(out);
    let mut script = Script::random(&graph, 96, 1);
    for (index, row) in script.rows().enumerate() {
        match index % 3 {
            0 => row[index] = 1e5,
            1 => row.iter_mut().for_each(|number| *number *= 1e-7),
            _ => {}
        }
    }
    check("dense", &graph, &script, &[&[96], &[31, 32, 33]], &[]);
}

#[test]
fn products_match_in_every_format() {
    assert_pass(suite::prompt_products());
}

#[test]
fn experts_match_with_even_and_crowded_routing() {
    use super::experts::{EXPERTS, Layer};
    let formats = [Format::IQ2_S, Format::Q4_K, Format::Q2_0];
    let graph = Layer { formats, hidden: 192, shared: true, ..Layer::plain(Format::F16) }.graph();
    let mut script = Script::random(&graph, 150, 1);
    let scores = script.input[..EXPERTS].to_vec();
    script.rows().skip(50).for_each(|row| row[..EXPERTS].copy_from_slice(&scores));
    check("experts", &graph, &script, &[&[150], &[50, 9, 91]], &[]);
}

#[test]
fn attention_matches_across_pages_rings_and_selections() {
    use super::attention::Layer;
    let odd = Layer { heads: 3, key_heads: 1, size: 40, rotated: 8, pairing: Pairing::Halves, extras: true, ..PLAIN };
    for (sees, tokens) in [(Sees::All, 300), (Sees::Sliding(21), 120), (Sees::Blocks(9), 120)] {
        let graph = Layer { sees, ..odd }.graph();
        check("attention", &graph, &Script::random(&graph, tokens, 1), &[&[tokens], &[9, 41, 70]], &[3, 50, 8, 9]);
    }
}

#[test]
fn scores_that_keep_rising_are_rescaled() {
    let layer = super::attention::Layer { heads: 2, key_heads: 1, size: 48, rotated: 8, ..PLAIN };
    let graph = layer.graph();
    let mut script = Script::random(&graph, 130, 1);
    // Components that are not rotated: of the first head's query, and of the key.
    for (position, row) in script.rows().enumerate() {
        (row[47], row[95], row[143]) = (48_f32.sqrt() * std::f32::consts::LN_2, 0.0, position as f32 / 2.0);
    }
    check("rising", &graph, &script, &[&[130], &[17, 113]], &[]);
}

#[test]
fn recurrent_state_passes_between_chunks_and_windows() {
    let graphs = layers::delta_nets().into_iter().chain([layers::ngram_mix()]);
    for graph in graphs {
        check("recurrent", &graph, &Script::random(&graph, 50, 1), &[&[50], &[9, 17, 24]], &[3, 20, 2, 9, 8]);
    }
}

#[test]
fn a_prompt_is_cut_into_chunks_only() {
    let graph = super::models::graph("qwen4exp");
    let mut executor = super::models::plain(&GPUS[0], &graph);
    for length in [17, 513, 1025, 2055, 4110, 131_072] {
        let mut position = 0;
        while position < length {
            let size = executor.window_size(position, length - position, Want::Samples);
            assert!(size > MAX_WINDOW && size <= prompt::MAX_CHUNK, "{size} at {position} of {length}");
            position += size;
        }
        assert_eq!(position, length);
    }
}

#[test]
fn a_slow_device_gets_shorter_chunks_and_submissions() {
    let (graph, target) = (super::models::graph("qwen3moe"), GPUS[0].target);
    let extent = Extent { tokens: 512, depth: 512 };
    let plan = prompt::plan(&graph, target, &Tiles::default(), Shape::of(&graph, extent, false)).unwrap();
    let mut pace = Pace::new(target);
    let usual = pace.cuts(&graph, &plan, extent).len();
    assert!(pace.allows(&graph, extent));

    pace.record(&graph, extent, Duration::from_secs(10));
    assert!(!pace.allows(&graph, extent) && pace.cuts(&graph, &plan, extent).len() > usual + 4);
    pace.record(&graph, extent, Duration::from_millis(50));
    pace.record(&graph, extent, Duration::from_secs(10));
    assert!(pace.allows(&graph, extent) && !pace.allows(&graph, Extent { depth: 1 << 20, ..extent }));
}
