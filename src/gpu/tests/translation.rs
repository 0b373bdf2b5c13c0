//! Needs no adapter: every variant goes through naga to MSL, HLSL and SPIR-V, and must fit Apple's limits.

use std::collections::BTreeMap;

use naga::back::{hlsl, msl, spv};
use naga::valid::ValidationFlags;
use rayon::prelude::*;

use super::*;
use crate::executor::MAX_WINDOW;
use crate::gpu::inputs;
use crate::gpu::launch::{self, prompt::Shape};
use crate::gpu::plan::{MatrixUnit, Streams, Target};
use crate::gpu::shader::{Library, Shader, validate};
use crate::gpu::sizes::APPLE;
use crate::gpu::tiles::Class;
use crate::models::fixtures;

fn translate(name: &str, Shader { module, bindings }: &Shader) -> String {
    let is_cooperative =
        module.types.iter().any(|(_, found)| matches!(found.inner, naga::TypeInner::CooperativeMatrix { .. }));
    let info = validate(module, ValidationFlags::all()).unwrap();
    let workgroup = module.global_variables.iter().filter(|(_, global)| global.space == naga::AddressSpace::WorkGroup);
    let memory: u32 =
        workgroup.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16)).sum();
    let threads: u32 = module.entry_points[0].workgroup_size.iter().product();
    assert!(
        memory <= 32 << 10 && threads <= 1024 && bindings.len() <= 29,
        "{name}: {memory} bytes, {threads} threads, {bindings:?}"
    );

    spv::write_vec(module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None).unwrap();
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    // DirectX has no cooperative matrices, and gets the other variant.
    if !is_cooperative {
        hlsl::Writer::new(String::new(), &options, &Default::default()).write(module, &info, None).unwrap();
    }
    // As the executor compiles it.
    let options = msl::Options {
        lang_version: (3, 0),
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let (source, translation) = msl::write_string(module, &info, &options, &Default::default()).unwrap();
    assert!(translation.entry_point_names[0].is_ok(), "{name}");
    for unwanted in ["INFINITY", "NAN", "loop_bound", "naga_div", "DefaultConstructible"] {
        assert!(!source.contains(unwanted), "{name} has {unwanted}");
    }
    assert_no_private_indexing(name, module);
    source
}

/// An array or vector of a thread's own that is indexed at run time may be put in memory.
fn assert_no_private_indexing(name: &str, module: &naga::Module) {
    use naga::Expression::{Access, AccessIndex, GlobalVariable, Literal};
    let functions = module.functions.iter().map(|(_, function)| function);
    for function in functions.chain([&module.entry_points[0].function]) {
        for (_, expression) in function.expressions.iter() {
            let &Access { mut base, index } = expression else { continue };
            while let Access { base: outer, .. } | AccessIndex { base: outer, .. } = function.expressions[base] {
                base = outer;
            }
            let fine = matches!(function.expressions[index], Literal(_))
                || matches!(function.expressions[base], GlobalVariable(_));
            assert!(fine, "{name}: {:?} indexes a private array", function.name);
        }
    }
}

fn translate_all(plans: impl Iterator<Item = (Arc<Graph>, Target, Tiles, usize)>) {
    let launches = plans.flat_map(|(graph, target, tiles, capacity)| {
        let plan = match capacity {
            ..=MAX_WINDOW => launch::plan(&graph, target, &tiles, capacity),
            _ => launch::prompt::plan(&graph, target, &tiles, Shape { capacity, all_outputs: false }),
        };
        plan.unwrap().launches
    });
    let variants: BTreeMap<_, _> = launches.map(|launch| (launch.variant(), launch)).collect();
    let library = Library::built_in();
    variants.par_iter().for_each(|(name, launch)| {
        translate(name, &library.assemble(launch.kernel, &launch.parameters).unwrap_or_else(|error| panic!("{error}")));
    });
}

#[test]
fn every_model_translates() {
    let targets = [APPLE, Target { class: Class::Wide, subgroup: 4, matrices: MatrixUnit::EMULATED, ..APPLE }];
    let graphs = fixtures::NAMES.iter().map(|name| super::models::graph(name));
    translate_all(graphs.flat_map(|graph| {
        targets
            .into_iter()
            .flat_map(|target| [1, 8, 64].map(|capacity| (graph.clone(), target, Tiles::default(), capacity)))
            .collect::<Vec<_>>()
    }));
}

#[test]
fn streaming_translates() {
    let target = Target { streams: Some(Streams { bonus: Some(0.85), prefetch: true }), ..APPLE };
    let graph = super::models::graph("qwen4exp");
    let plans = [(target, 1), (target, 8), (target, 64), (Target { class: Class::Wide, ..target }, 1)];
    translate_all(plans.map(|(target, capacity)| (graph.clone(), target, Tiles::default(), capacity)).into_iter());
}

#[test]
fn every_format_translates() {
    let graphs = Format::ALL.map(|format| super::experts::Layer::plain(format).graph());
    translate_all(
        graphs
            .into_iter()
            .flat_map(|graph| [1, 4, 512].map(|capacity| (graph.clone(), APPLE, Tiles::default(), capacity))),
    );
}

#[test]
fn the_largest_tiles_and_heads_translate() {
    let graph =
        super::experts::Layer { shared: true, top_k: 11, ..super::experts::Layer::plain(Format::IQ2_S) }.graph();
    let sites: Vec<_> = launch::plan(&graph, APPLE, &Tiles::default(), 8)
        .unwrap()
        .launches
        .into_iter()
        .filter_map(|launch| launch.site)
        .collect();
    let tiled = [false, true].map(|fused| {
        let mut tiles = Tiles::default();
        for site in &sites {
            let candidates = site.candidates(8).into_iter();
            let size = |tile: &Tile| (tile.fused == fused, tile.rows * tile.group * tile.teams, tile.staged);
            tiles.set(site, 8, candidates.max_by_key(size).unwrap());
        }
        (graph.clone(), APPLE, tiles, 8)
    });
    let heads = super::attention::Layer { heads: 64, size: 256, extras: true, ..super::attention::PLAIN }.graph();
    translate_all(tiled.into_iter().chain([8, 64].map(|capacity| (heads.clone(), APPLE, Tiles::default(), capacity))));
}

#[test]
fn host_structs_have_the_shaders_layout() {
    let module = Library::built_in().assemble("device/stamp.wgsl", &serde_json::json!({})).unwrap().module;
    let size = |name| {
        let (_, found) = module.types.iter().find(|(_, found)| found.name.as_deref() == Some(name)).unwrap();
        found.inner.size(module.to_ctx()) as usize
    };
    assert_eq!(
        ["Token", "Window", "Results"].map(size),
        [size_of::<inputs::Token>(), size_of::<inputs::Header>(), size_of::<inputs::Results>()]
    );
}

#[test]
fn the_device_kernels_translate() {
    for kernel in ["device/probe.wgsl", "device/read.wgsl"] {
        assert!(
            translate(kernel, &Library::built_in().assemble(kernel, &serde_json::json!({})).unwrap())
                .contains("kernel void")
        );
    }
}
