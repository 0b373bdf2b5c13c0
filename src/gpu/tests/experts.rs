use super::*;
pub use crate::gpu::check::layers::{EXPERTS, ExpertLayer as Layer};
use crate::gpu::memory::PADDING;
use crate::gpu::tiles::Stage;

const TOLERANCE: f64 = check::suite::EXPERTS_TOLERANCE;

impl Layer {
    /// Windows of 1, 2, 3, 4 and 8 with random routing, then the same with all tokens on the same experts.
    fn script(graph: &Graph) -> Script {
        let mut script = Script::random(graph, 36, 1);
        let scores = script.input[..EXPERTS].to_vec();
        script.rows().skip(18).for_each(|row| row[..EXPERTS].copy_from_slice(&scores));
        script
    }
}

/// Is least for a tile that is fused, or has groups of `group`, on experts, and for the default elsewhere.
fn distance(site: &Site, tile: &Tile, default: &Tile, fused: bool, group: usize) -> (bool, usize) {
    match site.stage {
        Stage::Dense => (tile != default, 0),
        _ => (tile.fused != fused, tile.group.abs_diff(group)),
    }
}

#[test]
fn every_format_matches_for_every_window_routing_and_two_tiles() {
    for format in Format::ALL {
        let graph = Layer::plain(format).graph();
        let script = Layer::script(&graph);
        let expected = script.on_cpu(&graph);
        for gpu in GPUS.iter() {
            let mut executor = guarded(gpu, &graph);
            for fused in [false, true] {
                retile(&mut executor, |site, tile, default| {
                    let rows = if fused { 2 } else { 1 };
                    (
                        distance(site, tile, default, fused, 4),
                        tile.staged != fused,
                        tile.rows != rows,
                        (tile.lanes == 4) != fused,
                    )
                });
                // One program serves all five windows, as a software adapter takes seconds to compile each.
                for capacity in [1, 2, 4] {
                    let plan = crate::gpu::launch::plan(&graph, gpu.target, executor.kernels().tiles(), 8).unwrap();
                    executor.kernels().install(gpu, plan, capacity, true).unwrap();
                }
                script.check_executor(format.name(), &mut executor, &expected, &[&[1, 2, 3, 4, 8]], TOLERANCE);
            }
        }
    }
}

#[test]
fn fusing_and_grouping_change_no_bit() {
    let mixed = Layer {
        formats: [Format::IQ2_S, Format::Q4_K, Format::Q2_0],
        hidden: 320,
        shared: true,
        ..Layer::plain(Format::F32)
    };
    let biased = Layer { width: 160, hidden: 96, top_k: EXPERTS, extras: true, ..Layer::plain(Format::MXFP4) };
    for graph in [mixed.graph(), biased.graph()] {
        let script = Layer::script(&graph);
        let expected = script.on_cpu(&graph);
        for gpu in GPUS.iter() {
            let mut executor = guarded(gpu, &graph);
            let alone = script.check_executor("default", &mut executor, &expected, &[&[1], &[2, 7]], TOLERANCE);
            for (gate_up, down, group) in [(true, true, 1), (true, false, 2), (false, true, 2), (false, false, 8)] {
                retile(&mut executor, |site, tile, default| {
                    let fused = if site.stage == Stage::Down { down } else { gate_up };
                    (tile.lanes != default.lanes, distance(site, tile, default, fused, group))
                });
                let label = format!("fused {gate_up} and {down}, groups of {group}");
                assert_same_bits(&label, &script.run(&mut executor, &[8, 5, 1, 6]), &alone);
            }
        }
    }
}

#[test]
fn experts_are_found_across_bindings() {
    let graph = Layer::plain(Format::F16).graph();
    let script = Layer::script(&graph);
    for gpu in GPUS.iter() {
        let mut small = gpu.clone();
        small.target.binding_limit = (513 << 10) + PADDING;
        script.check_executor("banks", &mut guarded(&small, &graph), &script.on_cpu(&graph), &[&[1], &[2]], TOLERANCE);
    }
}

#[test]
fn a_router_of_nan_fails_only_its_own_token() {
    let graph = Layer::plain(Format::Q8_0).graph();
    let mut script = Script::random(&graph, 2, 1);
    script.input[..EXPERTS].fill(f32::NAN);
    for gpu in GPUS.iter() {
        let window = Window { tokens: script.tokens.clone(), want: Want::Samples, input: script.input.clone() };
        let samples = guarded(gpu, &graph).run(window).unwrap().samples;
        assert!(matches!(samples[..], [None, Some(_)]), "{samples:?}");
    }
}
