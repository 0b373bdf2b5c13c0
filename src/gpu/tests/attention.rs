use super::*;
pub use crate::gpu::check::layers::{AttentionLayer as Layer, PLAIN, Sees};

const TOLERANCE: f64 = check::suite::ATTENTION_TOLERANCE;

#[test]
fn head_shapes_match() {
    assert_pass(suite::heads());
}

#[test]
fn the_delta_net_and_the_ngram_mix_match() {
    assert_pass(suite::recurrent());
}

/// Past a chunk, the first pool of pages, and the last split, with heads apart and together.
#[test]
fn long_contexts_match() {
    let graph = Layer { heads: 2, key_heads: 1, size: 16, rotated: 8, extras: false, ..PLAIN }.graph();
    let script = Script::random(&graph, 4200, 1);
    let expected = script.on_cpu(&graph);
    for gpu in GPUS.iter() {
        let mut narrow = gpu.clone();
        narrow.target.class = crate::gpu::tiles::Class::Apple;
        script.check_executor("long", &mut guarded(&narrow, &graph), &expected, &[&[8]], TOLERANCE);
    }
}

/// Windows straddle the depth from which heads go together, at 256 positions on Apple's tiles.
#[test]
fn deep_heads_match() {
    for (heads, size) in [(6, 256), (3, 40)] {
        let graph = Layer { heads, key_heads: 1, size, rotated: 8, extras: true, ..PLAIN }.graph();
        let script = Script::random(&graph, 270, 1);
        for gpu in GPUS.iter() {
            let mut narrow = gpu.clone();
            narrow.target.class = crate::gpu::tiles::Class::Apple;
            script.check_executor(
                "deep",
                &mut guarded(&narrow, &graph),
                &script.on_cpu(&graph),
                &[&[8], &[7]],
                TOLERANCE,
            );
        }
    }
}

#[test]
fn sliding_windows_and_selected_blocks_match() {
    assert_pass(suite::reaches());
}

#[test]
fn tied_blocks_go_to_the_lowest() {
    let graph = Layer { sees: Sees::Blocks(3), rotated: 16, pairing: Pairing::Halves, ..PLAIN }.graph();
    let mut script = Script::random(&graph, 40, 1);
    script.rows().for_each(|row| row[..3 * 24].fill(0.0));
    script.check("ties", &graph, &[&[8]], TOLERANCE);
}

#[test]
fn values_beyond_f16_stay_finite() {
    let graph = PLAIN.graph();
    let mut script = Script::random(&graph, 3, 1);
    script.rows().for_each(|row| row[row.len() - 1] = 1e5);
    script.check("large", &graph, &[&[1]], TOLERANCE);
}
