//! Sizes and numbers at which other engines have failed, and a device that is lost.

use super::layers::{AttentionLayer, ExpertLayer, PLAIN, Sees};
use super::*;
use crate::Error;
use crate::gpu::launch::prompt::{self, Shape};
use crate::gpu::memory::PADDING;
use crate::gpu::plan::Extent;
use crate::gpu::sizes::{APPLE, assert_can_be_planned};

#[test]
fn experts_take_activations_beyond_f16_and_the_range_of_exp() {
    let mut graph = Arc::unwrap_or_clone(ExpertLayer::plain(Format::Q8_0).graph());
    for op in &mut graph.ops {
        if let Op::Norm(norm) = op {
            norm.gain = norm.gain.iter().map(|gain| 1e5 * gain).collect();
        }
    }
    let graph = Arc::new(graph);
    assert_pass([
        suite::trial("windows", graph.clone(), 2, &[&[1]], suite::EXPERTS_TOLERANCE),
        suite::trial("chunks", graph, 96, &[&[31, 32, 33]], suite::PROMPT_TOLERANCE),
    ]);
}

#[test]
fn no_kernel_gets_more_groups_than_a_dispatch_takes() {
    let wide = AttentionLayer { heads: 1024, key_heads: 1024, size: 256, ..PLAIN };
    let mut graphs = vec![
        wide.graph(),
        AttentionLayer { sees: Sees::Blocks(512), rotated: 16, ..wide }.graph(),
        layers::delta_net(128, 1024, 1024, 1, false),
        layers::passing(1 << 21),
    ];
    for (experts, width, hidden) in [(16, 32, 1 << 15), (16, 1 << 15, 32), (1024, 32, 32)] {
        let layer = ExpertLayer { experts, width, hidden, top_k: experts.min(16), ..ExpertLayer::plain(Format::Q4_0) };
        graphs.push(layer.graph());
    }
    graphs.iter().for_each(|graph| assert_can_be_planned(graph));
    let too_wide = ExpertLayer { width: 32, hidden: (1 << 15) + 32, ..ExpertLayer::plain(Format::Q4_0) }.graph();
    assert!(too_wide.check().unwrap_err().contains("an expert's width"));
}

#[test]
fn a_deep_prompt_has_no_offset_beyond_31_bits() {
    let graph = AttentionLayer { heads: 64, key_heads: 8, size: 128, ..PLAIN }.graph();
    let shape = Shape::of(&graph, Extent { tokens: 512, depth: 131_072 }, false);
    let plan = prompt::plan(&graph, APPLE, &Tiles::default(), shape).unwrap();
    assert!(plan.scratch.iter().all(|size| size + PADDING <= 1 << 31));

    // A cache that outgrows a binding is refused, and the model goes on.
    let mut small = GPUS[0].clone();
    small.target.binding_limit = 2 << 20;
    let graph = PLAIN.graph();
    let (script, mut executor) = (Script::random(&graph, 1, 1), guarded(&small, &graph));
    let deep = Window { tokens: vec![token(0, 131_071)], want: Want::Values, input: script.input.clone() };
    assert!(matches!(executor.run(deep), Err(Error::OutOfMemory(_))));
    script.check_executor("after", &mut executor, &script.on_cpu(&graph), &[&[1]], suite::ATTENTION_TOLERANCE);
}

#[test]
fn a_lost_device_gives_errors_at_every_step() {
    let graph = layers::product(Format::Q8_0, 256, 37);
    let adapter = &GPUS[0].adapter;
    for steps_before in 0..4 {
        let gpu = Gpu::on(adapter, &Gpu::descriptor(adapter)).unwrap();
        let lose_at = |step| (step == steps_before).then(|| gpu.device.destroy());
        let work = || {
            lose_at(0);
            let mut executor = GpuExecutor::new(&gpu, graph.clone(), &Settings::default(), &mut |_| {})?;
            lose_at(1);
            executor.submit(crate::gpu::random_window(&graph, 1, 1))?;
            lose_at(2);
            executor.wait()?;
            lose_at(3);
            executor.run(crate::gpu::random_window(&graph, 1, 1))
        };
        assert!(matches!(work(), Err(Error::Device(_))), "after {steps_before} steps");
    }
}

#[test]
fn models_of_odd_sizes_stay_within_their_buffers() {
    let models = (0..).filter_map(|seed| {
        let mut input = [0; 16];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let (file, model) = crate::fuzzing::resized(&input)?;
        let is_small = file.tensors().iter().all(|tensor| tensor.bytes().len() < 4 << 20);
        is_small.then(|| suite::trial(format!("seed {seed}"), Arc::new(model.graph), 23, &[&[3, 20]], 1e-2))
    });
    // A read past a buffer's end brings NaN, and a write there is an error.
    assert_pass(models.take(2));
}
