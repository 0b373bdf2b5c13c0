//! Lowers a graph to launches, one file per op.

mod attention;
mod delta;
mod embed;
mod indexer;
mod moe;
mod ngram;
mod project;
pub mod prompt;
mod route;
mod sample;
mod streaming;
mod tensors;
mod values;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use serde_json::Value as Json;

pub use route::{GROUP_WORDS, Residency, Routing};

use super::inputs::{HEADER, Inputs, is_late};
use super::plan::{Bindings, Extent, Launch, Per, Phase, Plan, Resource, State, Stop, Sweep, Target, Work};
use super::tiles::{Site, Tile, Tiles};
use crate::executor::MAX_WINDOW;
use crate::graph::{Graph, Op, Value};
use crate::{Error, Result};
use prompt::Packed;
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
    /// The most tokens in a window. Above [`MAX_WINDOW`], the plan is a chunk's.
    capacity: usize,
    inputs: Inputs,
    pause: Option<usize>,
    op: usize,
    phase: Phase,
    launches: Vec<Launch>,
    scratch: Vec<usize>,
    /// Values as most ops read them.
    plain: HashMap<Value, Resource>,
    /// Values as matrix products read them.
    operands: HashMap<Value, Stored>,
    /// The same in a chunk.
    packed: HashMap<Value, Packed>,
    multiplied: HashSet<Value>,
    stops: Vec<Stop>,
    sweeps: Vec<Sweep>,
}

pub fn plan(graph: &Graph, target: Target, tiles: &Tiles, capacity: usize) -> Result<Plan> {
    let mut planner = Planner::new(graph, target, tiles, capacity);
    planner.lower(0..graph.ops.len())?;
    let output = planner.output()?;
    planner.sample(output, graph.output.width);
    if target.streams.is_some() {
        planner.add_halts();
    }
    Ok(planner.finish(output))
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, target: Target, tiles: &'a Tiles, capacity: usize) -> Self {
        Self {
            graph,
            target,
            tiles,
            capacity,
            inputs: Inputs::new(graph, capacity),
            pause: None,
            op: 0,
            phase: Phase::Body,
            launches: Vec::new(),
            scratch: Vec::new(),
            plain: HashMap::new(),
            operands: HashMap::new(),
            packed: HashMap::new(),
            multiplied: values::multiplied(graph),
            stops: Vec::new(),
            sweeps: Vec::new(),
        }
    }

    pub fn finish(self, output: usize) -> Plan {
        let tap = self.tap();
        let Self { launches, scratch, pause, stops, sweeps, .. } = self;
        Plan { launches, scratch, output, tap, pause, stops, sweeps }
    }

    fn lower(&mut self, ops: Range<usize>) -> Result<()> {
        let (graph, chunk) = (self.graph, self.is_chunk());
        for index in ops {
            self.op = index;
            self.phase = if index < graph.head { Phase::Body } else { Phase::Head };
            match &graph.ops[index] {
                Op::Feed(feed) => {
                    self.plain.extend(self.inputs.range(feed.out).map(|range| (feed.out, Resource::Input(range))));
                    self.pause = self.pause.or(is_late(feed).then_some(self.launches.len()));
                }
                Op::Embed(op) => self.embed(op),
                Op::Norm(op) if chunk => self.chunk_norm(op)?,
                Op::Norm(op) => self.norm(op)?,
                Op::Project(op) if chunk => self.chunk_project(op)?,
                Op::Project(op) => self.project(op)?,
                Op::Attention(op) if chunk => self.chunk_attention(op)?,
                Op::Attention(op) => self.attention(op)?,
                Op::Delta(op) if chunk => self.chunk_delta(op)?,
                Op::Delta(op) => self.delta(op)?,
                Op::Moe(op) if chunk => self.chunk_moe(op)?,
                Op::Moe(op) => self.moe(op)?,
                Op::NgramMix(op) => self.ngram_mix(op)?,
            }
            if let (Op::Moe(op), Some(_)) = (&graph.ops[index], self.target.streams) {
                self.stream(op)?;
            }
        }
        Ok(())
    }

    fn is_chunk(&self) -> bool {
        self.capacity > MAX_WINDOW
    }

    /// The scratch that holds the graph's output.
    fn output(&self) -> Result<usize> {
        match self.read(self.graph.output)? {
            Resource::Scratch(output) => Ok(output),
            _ => Err(unreadable(self.graph.output)),
        }
    }

    /// The scratch that holds the graph's tap.
    fn tap(&self) -> Option<usize> {
        if let Resource::Scratch(tap) = self.plain.get(&self.graph.tap?)? { Some(*tap) } else { None }
    }

    /// Room for `width` four-byte numbers per token.
    fn scratch(&mut self, width: usize) -> Resource {
        self.scratch_bytes(4 * width * self.capacity)
    }

    fn scratch_bytes(&mut self, bytes: usize) -> Resource {
        self.scratch.push(bytes);
        Resource::Scratch(self.scratch.len() - 1)
    }

    fn state(&self, name: &'static str, bytes: usize, per: Per) -> Resource {
        Resource::State(State { op: self.op, name, bytes, per })
    }

    fn tile(&self, site: &Site) -> Tile {
        self.tiles.get(self.target.class, site, self.capacity)
    }

    /// Every kernel may use `subgroup`, and the buffers `window`, `pages` and `results`. In a chunk, `chunk` is defined.
    fn launch(
        &mut self,
        name: &'static str,
        kernel: &'static str,
        mut parameters: Json,
        mut bindings: Bindings,
        work: impl Fn(Extent) -> Work + Send + Sync + 'static,
    ) -> &mut Launch {
        parameters["subgroup"] = self.target.subgroup.into();
        let mut header = HEADER;
        if self.is_chunk() {
            parameters["chunk"] = true.into();
            header = self.inputs.chunk_header.clone();
        }
        bindings.extend(
            bindings!["window" => Resource::Input(header), "pages" => Resource::Pages, "results" => Resource::Results],
        );
        let launch = Launch {
            name,
            kernel,
            parameters,
            bindings,
            op: self.op,
            phase: self.phase,
            work: Box::new(work),
            site: None,
        };
        self.launches.push_mut(launch)
    }
}

/// `across` workgroups for each token, which read next to nothing.
fn per_token(across: usize) -> impl Fn(Extent) -> Work {
    move |extent| Work { grid: [across, extent.tokens, 1], bytes: 0 }
}

fn one_workgroup(_: Extent) -> Work {
    Work { grid: [1, 1, 1], bytes: 0 }
}

/// Adds `more` to a kernel's parameters.
fn merge(parameters: &mut Json, more: Json) {
    if let (Json::Object(parameters), Json::Object(more)) = (parameters, more) {
        parameters.extend(more);
    }
}

fn unreadable(value: Value) -> Error {
    Error::Input(format!("the GPU cannot read value {} of the graph in this way", value.id))
}
