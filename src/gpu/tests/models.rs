use super::*;
use crate::models::fixtures;

pub fn graph(name: &str) -> Arc<Graph> {
    suite::model(name).unwrap()
}

#[test]
fn whole_models_match_in_any_window() {
    assert_pass(fixtures::NAMES.map(|name| suite::model_in_windows(name).unwrap()));
}

/// Without guards, so that scratch buffers are shared as they are for users.
pub fn plain(gpu: &Gpu, graph: &Arc<Graph>) -> GpuExecutor {
    GpuExecutor::new(gpu, graph.clone(), &Settings::default(), &mut |_| {}).unwrap()
}

#[test]
fn sequences_that_share_windows_get_the_bits_they_get_alone() {
    for name in ["gpt-oss", "qwen4exp"] {
        let graph = graph(name);
        let width = graph.output.width;
        for gpu in GPUS.iter() {
            let scripts = [1, 2].map(|seed| Script::random(&graph, 24, seed));
            let mut executor = plain(gpu, &graph);
            let alone = scripts.each_ref().map(|script| script.run(&mut executor, &[8]));
            executor.release(0);
            for start in (0..24).step_by(4) {
                let part = |index: usize| {
                    scripts[index].tokens[start..][..4]
                        .iter()
                        .map(move |&token| Token { sequence: 2 * index + 1, ..token })
                };
                let window = Window { tokens: part(0).chain(part(1)).collect(), want: Want::Values, input: Vec::new() };
                let expected = alone.each_ref().map(|values| &values[start * width..][..4 * width]).concat();
                assert_same_bits(name, &executor.run(window).unwrap().values, &expected);
            }
        }
    }
}

#[test]
fn running_ahead_on_sampled_ids_changes_nothing() {
    let graph = graph("qwen4exp");
    for gpu in GPUS.iter() {
        let mut executor = plain(gpu, &graph);
        let mut ids = vec![5];
        for position in 0..12 {
            ids.push(executor.run(sampled_window(Id::Known(ids[position]), position)).unwrap().samples[0].unwrap());
        }
        executor.submit(sampled_window(Id::Known(5), 0)).unwrap();
        for (position, &expected) in ids.iter().enumerate().skip(1) {
            executor.submit(sampled_window(Id::Sampled(0), position)).unwrap();
            assert_eq!(executor.wait().unwrap().samples, [Some(expected)]);
        }
    }
}
