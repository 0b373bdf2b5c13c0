//! For tests and fuzzers: what every plan must keep to, whatever the model.

use super::launch::prompt::{self, MAX_CHUNK, Shape};
use super::plan::{Extent, MatrixUnit, Plan, Streams, Target};
use super::tiles::{Class, Tiles};
use crate::executor::MAX_WINDOW;
use crate::graph::Graph;

const MAX_GROUPS: usize = 65535;
const DEPTH: usize = 1 << 20;

pub const APPLE: Target =
    Target { class: Class::Apple, subgroup: 32, binding_limit: 1 << 31, matrices: MatrixUnit::METAL, streams: None };

/// Planning may fail, but a plan that is made and fits its bindings must fit a dispatch too.
pub fn assert_can_be_planned(graph: &Graph) {
    let tiles = Tiles::default();
    let streams = Some(Streams { bonus: None, prefetch: true });
    for target in [Target { streams, ..APPLE }, Target { class: Class::Wide, matrices: MatrixUnit::LARGE, ..APPLE }] {
        for tokens in [1, MAX_WINDOW, MAX_CHUNK] {
            let extent = Extent { tokens, depth: DEPTH };
            let plan = match tokens {
                ..=MAX_WINDOW => super::launch::plan(graph, target, &tiles, tokens),
                _ => prompt::plan(graph, target, &tiles, Shape::of(graph, extent, false)),
            };
            let fitting =
                plan.ok().filter(|plan| plan.pack_scratch().1.iter().all(|&size| size < target.binding_limit));
            fitting.inspect(|plan| assert_grids_fit(plan, extent));
        }
    }
}

fn assert_grids_fit(plan: &Plan, extent: Extent) {
    for launch in &plan.launches {
        for depth in [extent.tokens, extent.depth] {
            let grid = (launch.work)(Extent { depth, ..extent }).grid;
            assert!(grid.iter().all(|&groups| groups <= MAX_GROUPS), "{} takes {grid:?} for {extent:?}", launch.name);
        }
    }
}
