//! Plans compiled, given their scratch, and bound.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;

use super::Gpu;
use super::inputs::Inputs;
use super::launch;
use super::launch::prompt::{self, Shape};
use super::memory::{Buffers, PADDING, Readback, check_guard, poison};
use super::plan::{Extent, Launch, Plan, Resource, Work};
use super::shader::{Library, Pipeline};
use super::tiles::Tiles;
use crate::Result;
use crate::executor::{MAX_WINDOW, Want};
use crate::graph::Graph;

/// What a chunk's scratch may take, leaving a little of 1 GiB for its inputs and the windows' programs.
const CHUNK_SCRATCH: usize = 896 << 20;
/// The key of the one program for chunks, which gives way to a larger one when that is needed.
const CHUNKS: usize = usize::MAX;

/// A folder of shaders and a choice of tiles, with the programs made from them so far for one executor.
pub struct Kernels {
    tiles: Tiles,
    pub(super) pipelines: Pipelines,
    programs: HashMap<usize, Program>,
    /// Whether the scratch of each shape of chunk is within bounds.
    affordable: HashMap<Shape, bool>,
}

pub struct Pipelines {
    library: Library,
    by_variant: HashMap<String, Arc<Pipeline>>,
}

impl Pipelines {
    /// Compiles, on all cores, the variants that are new.
    pub fn compile<'a>(
        &mut self,
        gpu: &Gpu,
        variants: impl Iterator<Item = (&'a String, &'a Launch)>,
        checked: bool,
    ) -> Result<()> {
        let missing: HashMap<_, _> = variants.filter(|(variant, _)| !self.by_variant.contains_key(*variant)).collect();
        let compile = |(variant, launch): (&String, &Launch)| {
            Ok((variant.clone(), Arc::new(self.library.compile(gpu, launch.kernel, &launch.parameters, checked)?)))
        };
        let compiled = missing.into_par_iter().map(compile).collect::<Result<Vec<_>>>()?;
        self.by_variant.extend(compiled);
        Ok(())
    }
}

/// Runs windows of up to one size.
pub struct Program {
    pub plan: Plan,
    /// Per launch, made when it first runs.
    bound: Vec<Option<(Arc<Pipeline>, wgpu::BindGroup)>>,
    /// Of the states that `bound` refers to.
    generation: u64,
    /// Per launch, what tells its pipeline from others.
    variants: Vec<String>,
    scratch: Vec<wgpu::Buffer>,
    /// Each scratch resource's index in `scratch`.
    homes: Vec<usize>,
    pub chunk: Option<Chunk>,
}

/// What only a chunk's program has.
pub struct Chunk {
    shape: Shape,
    pub inputs: Inputs,
    pub buffer: wgpu::Buffer,
}

/// One window's use of a program.
#[derive(Clone, Copy)]
pub struct Run {
    pub extent: Extent,
    pub want: Want,
}

/// Windows share the program of the next power of two, so that few need compiling.
pub fn capacity(tokens: usize) -> usize {
    if tokens > MAX_WINDOW { CHUNKS } else { tokens.next_power_of_two() }
}

impl Run {
    pub fn is_chunk(&self) -> bool {
        self.extent.tokens > MAX_WINDOW
    }

    fn shape(&self, graph: &Graph) -> Shape {
        Shape::of(graph, self.extent, self.want == Want::Values)
    }
}

impl Kernels {
    /// With the templates in `shaders`, or else the built-in ones.
    pub fn new(shaders: Option<PathBuf>, tiles: Tiles) -> Self {
        let library = shaders.map_or_else(Library::built_in, Library::folder);
        Self {
            tiles,
            pipelines: Pipelines { library, by_variant: HashMap::new() },
            programs: HashMap::new(),
            affordable: HashMap::new(),
        }
    }

    pub fn tiles(&self) -> &Tiles {
        &self.tiles
    }

    /// Keeps the pipelines that the new tiles share with the old.
    pub fn set_tiles(&mut self, tiles: Tiles) {
        self.tiles = tiles;
        self.programs.clear();
    }

    pub(super) fn scratch_bytes(&self) -> u64 {
        let buffers = self
            .programs
            .values()
            .flat_map(|program| program.scratch.iter().chain(program.chunk.iter().map(|chunk| &chunk.buffer)));
        buffers.map(wgpu::Buffer::size).sum()
    }

    pub(super) fn program(&self, tokens: usize) -> Option<&Program> {
        self.programs.get(&capacity(tokens))
    }

    /// Whether the scratch for such a chunk is within bounds.
    pub(super) fn can_afford(&mut self, gpu: &Gpu, graph: &Graph, run: Run) -> bool {
        let shape = run.shape(graph);
        *self.affordable.entry(shape).or_insert_with(|| {
            prompt::plan(graph, gpu.target, &self.tiles, shape).is_ok_and(|plan| {
                let (_, sizes) = plan.pack_scratch();
                sizes.iter().sum::<usize>() <= CHUNK_SCRATCH
                    && sizes.iter().all(|size| size + PADDING <= gpu.target.binding_limit)
            })
        })
    }

    /// Makes sure that the program for chunks can take this one.
    fn prepare_chunk(&mut self, gpu: &Gpu, graph: &Graph, run: Run, guarded: bool) -> Result<()> {
        let shape = run.shape(graph);
        let present = self.programs.get(&CHUNKS).and_then(|program| program.chunk.as_ref()).map(|chunk| chunk.shape);
        let has_head = |present: Shape| run.want == Want::Nothing || present.all_outputs == shape.all_outputs;
        if present.is_some_and(|present| present.capacity >= shape.capacity && has_head(present)) {
            return Ok(());
        }
        self.programs.remove(&CHUNKS);
        let inputs = Inputs::new(graph, shape.capacity);
        let chunk = Chunk { shape, buffer: inputs.buffer(gpu)?, inputs };
        self.install(gpu, prompt::plan(graph, gpu.target, &self.tiles, shape)?, CHUNKS, guarded)?;
        self.programs.get_mut(&CHUNKS).expect("it was just made").chunk = Some(chunk);
        Ok(())
    }

    /// Returns the program for a run, with every launch that it needs compiled and bound.
    pub(super) fn prepare(
        &mut self,
        gpu: &Gpu,
        graph: &Graph,
        buffers: &Buffers,
        run: Run,
        guarded: bool,
    ) -> Result<&Program> {
        let capacity = capacity(run.extent.tokens);
        if capacity == CHUNKS {
            self.prepare_chunk(gpu, graph, run, guarded)?;
        } else if !self.programs.contains_key(&capacity) {
            self.install(gpu, launch::plan(graph, gpu.target, &self.tiles, capacity)?, capacity, guarded)?;
        }
        let program = self.programs.get_mut(&capacity).expect("it was just made");
        if std::mem::replace(&mut program.generation, buffers.states.generation) != buffers.states.generation {
            program.bound.fill(None);
        }
        let unbound =
            |index: &usize| program.bound[*index].is_none() && program.plan.launches[*index].work_in(run).is_some();
        let unbound: Vec<_> = (0..program.bound.len()).filter(unbound).collect();
        if unbound.is_empty() {
            return Ok(program);
        }

        let variants = unbound.iter().map(|&index| (&program.variants[index], &program.plan.launches[index]));
        self.pipelines.compile(gpu, variants, guarded)?;
        for index in unbound {
            let pipeline = self.pipelines.by_variant[&program.variants[index]].clone();
            let group = pipeline.bind(gpu, |name| {
                match &program.plan.launches[index].bindings.iter().find(|(bound, _)| bound == name)?.1 {
                    &Resource::Scratch(id) => Some(program.scratch[program.homes[id]].as_entire_buffer_binding()),
                    other => buffers.find(other, program.chunk.as_ref().map_or(&buffers.inputs, |chunk| &chunk.buffer)),
                }
            })?;
            program.bound[index] = Some((pipeline, group));
        }
        Ok(program)
    }

    /// Guarded, every scratch resource has a buffer of its own, so that its end can be watched.
    pub(super) fn install(&mut self, gpu: &Gpu, plan: Plan, capacity: usize, guarded: bool) -> Result<()> {
        let (homes, sizes) =
            if guarded { ((0..plan.scratch.len()).collect(), plan.scratch.clone()) } else { plan.pack_scratch() };
        let program = Program {
            bound: vec![None; plan.launches.len()],
            generation: 0,
            variants: plan.launches.iter().map(Launch::variant).collect(),
            scratch: sizes.iter().map(|size| gpu.storage("scratch", size + PADDING)).collect::<Result<_>>()?,
            homes,
            chunk: None,
            plan,
        };
        self.programs.insert(capacity, program);
        Ok(())
    }
}

impl Launch {
    pub fn variant(&self) -> String {
        format!("{} {}", self.kernel, self.parameters)
    }

    /// `None` if the run skips it.
    pub fn work_in(&self, run: Run) -> Option<Work> {
        self.phase.serves(run.want).then(|| (self.work)(run.extent)).filter(|work| !work.grid.contains(&0))
    }
}

impl Program {
    /// Records those of `launches` that a prepared run needs.
    pub fn record(&self, pass: &mut wgpu::ComputePass, launches: Range<usize>, run: Run) {
        for (launch, bound) in self.plan.launches[launches.clone()].iter().zip(&self.bound[launches]) {
            if let (Some(work), Some((pipeline, group))) = (launch.work_in(run), bound) {
                pipeline.dispatch(pass, group, work.grid);
            }
        }
    }

    pub fn output(&self) -> &wgpu::Buffer {
        &self.scratch[self.homes[self.plan.output]]
    }

    pub fn tap(&self) -> Option<&wgpu::Buffer> {
        self.plan.tap.map(|tap| &self.scratch[self.homes[tap]])
    }

    pub fn read_scratch(&self, gpu: &Gpu) -> Result<Vec<Vec<u8>>> {
        self.scratch.iter().map(|buffer| Readback::fetch(gpu, gpu.encoder(), buffer)).collect()
    }

    pub fn poison(&self, gpu: &Gpu) {
        self.scratch.iter().for_each(|buffer| poison(gpu, buffer, 0));
    }

    pub fn check_guards(&self, gpu: &Gpu) -> Result<()> {
        self.scratch.iter().zip(&self.plan.scratch).try_for_each(|(buffer, &size)| check_guard(gpu, buffer, size))
    }
}
