use super::layers::product;
use super::*;
use crate::gpu::memory::PADDING;

const TOLERANCE: f64 = suite::DENSE_TOLERANCE;

#[test]
fn every_format_matches_at_real_widths() {
    assert_pass(suite::dense());
    for format in Format::ALL {
        for columns in [640, 2880, 10240].into_iter().filter(|columns| columns % format.block_weights() == 0) {
            let graph = product(format, columns, 37);
            Script::random(&graph, 5, 1).check(&format!("{format} × {columns}"), &graph, &[&[1]], TOLERANCE);
        }
    }
}

#[test]
fn every_tile_with_the_same_lanes_gives_the_same_bits() {
    let mut case = Case::new(1);
    let x = case.input(5120);
    let normed = case.norm(x, 1);
    let y = case.linear(normed, Format::IQ4_NL, 45);
    let graph = case.finish(y);
    let script = Script::random(&graph, 2, 1);
    let expected = script.on_cpu(&graph);
    for gpu in GPUS.iter() {
        let mut executor = guarded(gpu, &graph);
        for lanes in [20, 56, 160] {
            let mut results = Vec::new();
            for small in [true, false] {
                retile(&mut executor, |_, tile, _| {
                    let size =
                        (tile.rows.min(4) * tile.teams + usize::from(tile.staged) + usize::from(tile.fused)) as isize;
                    (tile.lanes != lanes, tile.paired == small, if small { size } else { -size })
                });
                results.push(script.check_executor(
                    &format!("{lanes} lanes"),
                    &mut executor,
                    &expected,
                    &[&[1], &[2]],
                    TOLERANCE,
                ));
            }
            assert_same_bits("tiles", &results[0], &results[1]);
        }
    }
}

#[test]
fn streams_and_finishes_match() {
    assert_pass(suite::streams());
}

#[test]
fn activations_beyond_the_range_of_f16_are_right() {
    for format in [Format::Q4_1, Format::Q4_K, Format::F16] {
        let graph = product(format, 2560, 37);
        let mut script = Script::random(&graph, 2, 1);
        script.input[..32].fill(3000.0);
        script.input[2560] = 1e5;
        script.check(format.name(), &graph, &[&[1]], TOLERANCE);
    }
}

/// As on GPUs whose subgroup size varies, where kernels are built for the least.
#[test]
fn subgroups_may_be_wider_than_kernels_assume() {
    let graph = super::models::graph("qwen35moe");
    let script = Script::random(&graph, 3, 1);
    for gpu in GPUS.iter() {
        let mut cautious = gpu.clone();
        cautious.target.subgroup = 4;
        cautious.target.class = crate::gpu::tiles::Class::Wide;
        script.check_executor("subgroups of 4", &mut guarded(&cautious, &graph), &script.on_cpu(&graph), &[&[1]], 3e-3);
    }
}

#[test]
fn more_rows_than_a_grid_is_wide() {
    let graph = product(Format::Q2_0, 1024, 4 * 65536 + 3);
    let script = Script::random(&graph, 1, 1);
    let expected = script.on_cpu(&graph);
    for gpu in GPUS.iter() {
        let mut executor = guarded(gpu, &graph);
        retile(&mut executor, |_, tile, _| tile.rows * tile.teams);
        script.check_executor("tall", &mut executor, &expected, &[&[1]], TOLERANCE);
    }
}

#[test]
fn a_tensor_larger_than_a_binding_is_split() {
    let mut case = Case::new(3);
    let table = case.matrix(Format::Q8_0, 2080, 701);
    let x = case.builder.value(2080);
    case.builder.push(Op::Embed(Embed { table: table.clone(), scale: 2.0, out: x }));
    let tied = case.part(table, Finish::Scale(1.0), 701);
    let y = case.project(x, vec![tied]);
    let graph = case.finish(y);
    let script = Script::random(&graph, 16, 1);
    for gpu in GPUS.iter() {
        let mut small = gpu.clone();
        small.target.binding_limit = (512 << 10) + PADDING;
        script.check_executor("banks", &mut guarded(&small, &graph), &script.on_cpu(&graph), &[&[2]], TOLERANCE);
    }
}
