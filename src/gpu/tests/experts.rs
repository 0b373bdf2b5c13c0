use super::*;
use crate::gpu::memory::PADDING;
use crate::gpu::tiles::Stage;

const TOLERANCE: f64 = 1e-5;
pub const EXPERTS: usize = 11;

pub struct Layer {
    pub formats: [Format; 3],
    pub width: usize,
    pub hidden: usize,
    pub top_k: usize,
    pub shared: bool,
    /// Biases, the clamped activation and a merged gate/up tensor.
    pub extras: bool,
}

impl Layer {
    pub fn plain(format: Format) -> Self {
        Self { formats: [format; 3], width: 256, hidden: 256, top_k: 3, shared: false, extras: false }
    }

    /// The scores come first in each token's input.
    pub fn graph(&self) -> Arc<Graph> {
        let &Self { formats, width, hidden, top_k, .. } = self;
        let mut case = Case::new(7);
        let scores = case.input(EXPERTS);
        let raw = case.input(width);
        let stream = case.input(width);
        let x = case.norm(raw, 1);
        let gate = case.linear(x, Format::F32, 1);
        let shared = self.shared.then(|| SharedExpert {
            hidden: case.linear(x, Format::F16, 96),
            down: case.matrix(Format::IQ4_NL, 96, width),
            gate: Some(gate),
        });
        let rows = EXPERTS * hidden;
        let (gate, up) = if self.extras {
            let gate = Matrix { rows, run: hidden, stride: 2 * hidden, ..case.matrix(formats[0], width, 2 * rows) };
            (gate.clone(), Matrix { first: hidden, ..gate })
        } else {
            (case.matrix(formats[0], width, rows), case.matrix(formats[1], width, rows))
        };
        let down = case.matrix(formats[2], hidden, EXPERTS * width);
        let [gate, up, down] = [gate, up, down].map(|matrix| Experts {
            bias: self.extras.then(|| case.vector(matrix.rows, 0.0).iter().map(|bias| 20.0 * bias).collect()),
            matrix,
        });
        let out = case.builder.value(width);
        case.builder.push(Op::Moe(Moe {
            x,
            scores,
            top_k,
            gate,
            up,
            down,
            activation: if self.extras { Activation::ClampedSwiGlu } else { Activation::SwiGlu },
            shared,
            // So large that the stream does not hide the experts' errors.
            residual: Residual { stream, gain: Gain::Constant(1000.0) },
            out,
        }));
        case.finish(out)
    }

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
