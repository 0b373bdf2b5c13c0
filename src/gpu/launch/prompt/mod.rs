//! Lowers a graph for a chunk: more tokens of one sequence than a window holds.

mod attention;
mod delta;
mod moe;
mod multiply;
mod project;
mod tiles;

use serde_json::{Value as Json, json};

pub use multiply::Packed;

use super::{Planner, bindings};
use crate::Result;
use crate::gpu::plan::{Extent, Phase, Plan, Resource, Target, Work};
use crate::gpu::tiles::Tiles;
use crate::graph::{Attention, Graph, Op, Reach, Value};

/// The most tokens in a chunk.
pub const MAX_CHUNK: usize = 4096;
/// The least capacity of a chunk's plan: whole fragments, and whole runs of every kernel.
const MIN_CAPACITY: usize = 64;
/// The indexer's scores that a plan has room for, per token of its capacity.
pub(super) const SCORED_BLOCKS: usize = 1 << 15;

/// What a chunk's plan is made for. Its kernels do not depend on the capacity; only its scratch does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub capacity: usize,
    /// Whether every token gets the graph's output, and not only the last.
    pub all_outputs: bool,
}

impl Shape {
    /// The smallest that holds a chunk.
    pub fn of(graph: &Graph, extent: Extent, all_outputs: bool) -> Self {
        let blocks = graph.ops.iter().filter_map(|op| match op {
            Op::Attention(Attention { reach: Reach::Selected(indexer), .. }) => Some(extent.depth / indexer.block),
            _ => None,
        });
        let scoring = (extent.tokens * blocks.max().unwrap_or(0)).div_ceil(SCORED_BLOCKS);
        Self { capacity: extent.tokens.max(scoring).max(MIN_CAPACITY).next_power_of_two(), all_outputs }
    }
}

/// Unless all outputs are wanted, the head runs as a window of the last token alone.
pub fn plan(graph: &Graph, target: Target, tiles: &Tiles, shape: Shape) -> Result<Plan> {
    let mut planner = Planner::new(graph, target, tiles, shape.capacity);
    planner.lower(0..graph.head)?;
    if shape.all_outputs {
        planner.lower(graph.head..graph.ops.len())?;
        let output = planner.output()?;
        planner.stamp();
        return Ok(planner.finish(output));
    }

    let tap = planner.tap();
    planner.leave_last_token();
    let head = planner.launches.len();
    planner.lower(graph.head..graph.ops.len())?;
    let output = planner.output()?;
    planner.sample(output, graph.output.width);
    let mut plan = Plan { tap, ..planner.finish(output) };
    let narrowed: Vec<_> = plan.launches.drain(head..).collect();
    plan.launches.extend(narrowed.into_iter().map(|mut launch| {
        let work = launch.work;
        launch.work = Box::new(move |extent| work(Extent { tokens: 1, ..extent }));
        launch
    }));
    Ok(plan)
}

/// Where a sequence keeps its latest rows of some values, side by side.
pub(super) struct Ring {
    pub state: Resource,
    pub length: usize,
    pub width: usize,
}

impl Planner<'_> {
    /// Copies out the last token's share of what the head reads, and goes on as for a window of one.
    fn leave_last_token(&mut self) {
        self.phase = Phase::Head;
        let read = self.graph.ops[self.graph.head..].iter().flat_map(Op::reads).chain([self.graph.output]);
        let mut chunk = std::mem::take(&mut self.plain);
        for value in read.collect::<Vec<Value>>() {
            let Some(source) = chunk.remove(&value) else { continue };
            let last = self.scratch_bytes(4 * value.width);
            self.copy_last(source, value.width, last.clone(), 1, Json::Null);
            self.plain.insert(value, last);
        }
        self.capacity = 1;
    }

    /// Leaves the end of a chunk's `source` in a ring, from its column `offset` on.
    pub(super) fn keep(&mut self, source: Resource, width: usize, ring: &Ring, offset: usize) {
        let described = json!({ "length": ring.length, "width": ring.width, "offset": offset });
        self.copy_last(source, width, ring.state.clone(), ring.length, described);
    }

    fn copy_last(&mut self, source: Resource, width: usize, kept: Resource, tokens: usize, ring: Json) {
        let (parameters, bindings) =
            (json!({ "width": width, "ring": ring }), bindings!["x" => source, "kept" => kept]);
        self.launch("keep", "prompt/keep.wgsl", parameters, bindings, move |extent| Work {
            grid: [width.div_ceil(128), tokens.min(extent.tokens), 1],
            bytes: 0,
        });
    }
}
