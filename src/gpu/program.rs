//! Plans compiled, given their scratch, and bound.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;

use super::Gpu;
use super::launch;
use super::memory::{Buffers, PADDING, Readback, check_guard, poison};
use super::plan::{Extent, Launch, Plan, Resource, Work};
use super::shader::{Library, Pipeline};
use super::tiles::Tiles;
use crate::Result;
use crate::executor::Want;
use crate::graph::Graph;

/// A folder of shaders and a choice of tiles, with the programs made from them so far for one executor.
pub struct Kernels {
    tiles: Tiles,
    pub(super) pipelines: Pipelines,
    programs: HashMap<usize, Program>,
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
}

/// One window's use of a program.
#[derive(Clone, Copy)]
pub struct Run {
    pub extent: Extent,
    pub want: Want,
}

/// Windows share the program of the next power of two, so that few need compiling.
pub fn capacity(tokens: usize) -> usize {
    tokens.next_power_of_two()
}

impl Kernels {
    /// With the templates in `shaders`, or else the built-in ones.
    pub fn new(shaders: Option<PathBuf>, tiles: Tiles) -> Self {
        let library = shaders.map_or_else(Library::built_in, Library::folder);
        Self { tiles, pipelines: Pipelines { library, by_variant: HashMap::new() }, programs: HashMap::new() }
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
        self.programs.values().flat_map(|program| &program.scratch).map(wgpu::Buffer::size).sum()
    }

    pub(super) fn program(&self, tokens: usize) -> Option<&Program> {
        self.programs.get(&capacity(tokens))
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
        if !self.programs.contains_key(&capacity) {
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
                    other => buffers.find(other),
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
