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

/// The key of the one program for chunks, which gives way to a larger one when that is needed.
const CHUNKS: usize = usize::MAX;

/// A folder of shaders and a choice of tiles, with the programs made from them so far for one executor.
pub struct Kernels {
    tiles: Tiles,
    pub(super) pipelines: Pipelines,
    programs: HashMap<usize, Program>,
    /// The scratch of each shape of program, if it can be bound.
    costs: HashMap<Shape, Option<u64>>,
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
    /// Of the buffers that `bound` refers to.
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
        match self.is_chunk() {
            true => Shape::of(graph, self.extent, self.want == Want::Values),
            false => Shape { capacity: capacity(self.extent.tokens), all_outputs: true },
        }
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
            costs: HashMap::new(),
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
        self.programs.values().map(Program::scratch_bytes).sum()
    }

    pub(super) fn program(&self, tokens: usize) -> Option<&Program> {
        self.programs.get(&capacity(tokens))
    }

    pub(super) fn program_mut(&mut self, tokens: usize) -> Option<&mut Program> {
        self.programs.get_mut(&capacity(tokens))
    }

    /// The part of [`scratch_bytes`](Self::scratch_bytes) that serves chunks.
    pub(super) fn chunk_bytes(&self) -> u64 {
        self.programs.get(&CHUNKS).map_or(0, Program::scratch_bytes)
    }

    pub(super) fn drop_chunks(&mut self) {
        self.programs.remove(&CHUNKS);
    }

    /// The bytes of a program for this run, unless a buffer of it would exceed a binding.
    pub(super) fn cost(&mut self, gpu: &Gpu, graph: &Graph, run: Run) -> Option<u64> {
        let shape = run.shape(graph);
        *self.costs.entry(shape).or_insert_with(|| {
            let plan = match run.is_chunk() {
                true => prompt::plan(graph, gpu.target, &self.tiles, shape),
                false => launch::plan(graph, gpu.target, &self.tiles, shape.capacity),
            };
            let (_, sizes) = plan.ok()?.pack_scratch();
            let is_within = sizes.iter().all(|size| size + PADDING <= gpu.target.binding_limit);
            let sizes = sizes.iter().map(|size| (size + PADDING).next_multiple_of(16));
            is_within.then(|| (sizes.sum::<usize>() + Inputs::new(graph, shape.capacity).size) as u64)
        })
    }

    /// What [`scratch_bytes`](Self::scratch_bytes) will be at most, once this run is prepared.
    pub(super) fn scratch_bytes_for(&mut self, gpu: &Gpu, graph: &Graph, run: Run) -> u64 {
        if self.can_take(graph, run) {
            return self.scratch_bytes();
        }
        let replaced = self.program(run.extent.tokens).map_or(0, Program::scratch_bytes);
        self.scratch_bytes() - replaced + self.cost(gpu, graph, run).unwrap_or(0)
    }

    /// Whether there is a program for this run.
    fn can_take(&self, graph: &Graph, run: Run) -> bool {
        let suits = |chunk: &Chunk| {
            let (present, shape) = (chunk.shape, run.shape(graph));
            present.capacity >= shape.capacity
                && (run.want == Want::Nothing || present.all_outputs == shape.all_outputs)
        };
        self.program(run.extent.tokens).is_some_and(|program| program.chunk.as_ref().is_none_or(suits))
    }

    /// Makes sure that the program for chunks can take this one.
    fn prepare_chunk(&mut self, gpu: &Gpu, graph: &Graph, run: Run, guarded: bool) -> Result<()> {
        if self.can_take(graph, run) {
            return Ok(());
        }
        let shape = run.shape(graph);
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
        if std::mem::replace(&mut program.generation, buffers.generation()) != buffers.generation() {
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
            let group = program.bind_to(gpu, &pipeline, buffers, index, |_| None)?;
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

    /// Another bind group for a launch that is bound, with what `replace` gives for its resources.
    pub fn bind<'a>(
        &'a self,
        gpu: &Gpu,
        buffers: &'a Buffers,
        index: usize,
        replace: impl Fn(&Resource) -> Option<wgpu::BufferBinding<'a>>,
    ) -> Result<wgpu::BindGroup> {
        self.bind_to(gpu, &self.bound[index].as_ref().expect("it is bound").0, buffers, index, replace)
    }

    fn bind_to<'a>(
        &'a self,
        gpu: &Gpu,
        pipeline: &Pipeline,
        buffers: &'a Buffers,
        index: usize,
        replace: impl Fn(&Resource) -> Option<wgpu::BufferBinding<'a>>,
    ) -> Result<wgpu::BindGroup> {
        let inputs = self.chunk.as_ref().map_or(&buffers.inputs, |chunk| &chunk.buffer);
        pipeline.bind(gpu, |name| {
            match &self.plan.launches[index].bindings.iter().find(|(bound, _)| bound == name)?.1 {
                &Resource::Scratch(id) => Some(self.scratch(id).as_entire_buffer_binding()),
                other => replace(other).or_else(|| buffers.find(other, inputs)),
            }
        })
    }

    /// Gives a launch that is bound another bind group, and returns the one that it had.
    pub fn swap_group(&mut self, index: usize, group: wgpu::BindGroup) -> wgpu::BindGroup {
        std::mem::replace(&mut self.bound[index].as_mut().expect("it is bound").1, group)
    }

    fn scratch_bytes(&self) -> u64 {
        self.scratch.iter().chain(self.chunk.iter().map(|chunk| &chunk.buffer)).map(wgpu::Buffer::size).sum()
    }

    pub fn scratch(&self, id: usize) -> &wgpu::Buffer {
        &self.scratch[self.homes[id]]
    }

    pub fn output(&self) -> &wgpu::Buffer {
        self.scratch(self.plan.output)
    }

    pub fn tap(&self) -> Option<&wgpu::Buffer> {
        self.plan.tap.map(|tap| self.scratch(tap))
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
