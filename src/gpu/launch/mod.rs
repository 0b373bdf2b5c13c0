//! Lowers a graph to launches, one file per op.

mod attention;
mod delta;
mod embed;
mod indexer;
mod moe;
mod ngram;
mod project;
mod route;
mod sample;
mod tensors;
mod values;

use std::collections::{HashMap, HashSet};

use serde_json::Value as Json;

#[cfg(test)]
pub use route::{Residency, Routing};

use super::inputs::{HEADER, Inputs, is_late};
use super::plan::{Bindings, Extent, Launch, Per, Phase, Plan, Resource, State, Target, Work};
use super::tiles::{Site, Tile, Tiles};
use crate::graph::{Graph, Op, Value};
use crate::{Error, Result};
use values::Stored;

/// Positions in a page of the KV cache.
pub const PAGE: usize = 256;

/// Lists bindings under their names in the shader. A resource may be an `Option`.
macro_rules! bindings {
    ($($name:expr => $resource:expr),* $(,)?) => {{
        let mut list = $crate::gpu::plan::Bindings::new();
        $(list.extend(Option::<$crate::gpu::plan::Resource>::from($resource).map(|found| ($name.to_string(), found)));)*
        list
    }};
}
use bindings;

pub struct Planner<'a> {
    graph: &'a Graph,
    target: Target,
    tiles: &'a Tiles,
    /// The most tokens in a window.
    capacity: usize,
    op: usize,
    phase: Phase,
    launches: Vec<Launch>,
    scratch: Vec<usize>,
    /// Values as most ops read them.
    plain: HashMap<Value, Resource>,
    /// Values as matrix products read them.
    operands: HashMap<Value, Stored>,
    multiplied: HashSet<Value>,
}

pub fn plan(graph: &Graph, target: Target, tiles: &Tiles, capacity: usize) -> Result<Plan> {
    let inputs = Inputs::new(graph);
    let mut planner = Planner::new(graph, target, tiles, capacity);
    let mut pause = None;
    for (index, op) in graph.ops.iter().enumerate() {
        planner.op = index;
        planner.phase = if index < graph.head { Phase::Body } else { Phase::Head };
        match op {
            Op::Feed(feed) => {
                planner.plain.extend(inputs.range(feed.out).map(|range| (feed.out, Resource::Input(range))));
                pause = pause.or(is_late(feed).then_some(planner.launches.len()));
            }
            Op::Embed(op) => planner.embed(op),
            Op::Norm(op) => planner.norm(op)?,
            Op::Project(op) => planner.project(op)?,
            Op::Attention(op) => planner.attention(op)?,
            Op::Delta(op) => planner.delta(op)?,
            Op::Moe(op) => planner.moe(op)?,
            Op::NgramMix(op) => planner.ngram_mix(op)?,
        }
    }
    let Resource::Scratch(output) = planner.read(graph.output)? else { return Err(unreadable(graph.output)) };
    planner.sample(output, graph.output.width);
    Ok(Plan { pause, ..planner.finish(output) })
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, target: Target, tiles: &'a Tiles, capacity: usize) -> Self {
        Self {
            graph,
            target,
            tiles,
            capacity,
            op: 0,
            phase: Phase::Body,
            launches: Vec::new(),
            scratch: Vec::new(),
            plain: HashMap::new(),
            operands: HashMap::new(),
            multiplied: values::multiplied(graph),
        }
    }

    pub fn finish(self, output: usize) -> Plan {
        Plan { launches: self.launches, scratch: self.scratch, output, pause: None }
    }

    /// Room for `width` four-byte numbers per token.
    fn scratch(&mut self, width: usize) -> Resource {
        self.scratch.push(4 * width * self.capacity);
        Resource::Scratch(self.scratch.len() - 1)
    }

    fn state(&self, name: &'static str, bytes: usize, per: Per) -> Resource {
        Resource::State(State { op: self.op, name, bytes, per })
    }

    fn tile(&self, site: &Site) -> Tile {
        self.tiles.get(self.target.class, site, self.capacity)
    }

    /// Every kernel may use `subgroup`, and the buffers `window`, `pages` and `results`.
    fn launch(
        &mut self,
        name: &'static str,
        kernel: &'static str,
        mut parameters: Json,
        mut bindings: Bindings,
        work: impl Fn(Extent) -> Work + Send + Sync + 'static,
    ) -> &mut Launch {
        parameters["subgroup"] = self.target.subgroup.into();
        bindings.extend(
            bindings!["window" => Resource::Input(HEADER), "pages" => Resource::Pages, "results" => Resource::Results],
        );
        let launch = Launch { name, kernel, parameters, bindings, phase: self.phase, work: Box::new(work), site: None };
        self.launches.push_mut(launch)
    }
}

/// `across` workgroups for each token, which read next to nothing.
fn per_token(across: usize) -> impl Fn(Extent) -> Work {
    move |extent| Work { grid: [across, extent.tokens, 1], bytes: 0 }
}

fn unreadable(value: Value) -> Error {
    Error::Input(format!("the GPU cannot read value {} of the graph in this way", value.id))
}
