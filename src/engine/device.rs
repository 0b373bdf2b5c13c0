//! Where a model runs.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::layout::{self, Layout};
use super::{LoadOptions, MemoryPlan, ModelFile, Mtp};
use crate::cpu::CpuExecutor;
use crate::executor::{Executor, Snapshots};
use crate::gpu::{self, AdapterInfo, CheckReport, Choice, Gpu, GpuExecutor, Memory, Tuned};
use crate::graph::Graph;
use crate::{Error, Progress, Result};

/// Which device to open. It parses from `auto`, `cpu`, `gpu` or an adapter's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A hardware GPU, or else the CPU.
    #[default]
    Auto,
    /// All cores of the CPU.
    Cpu,
    /// The best adapter, even a software one. Never the CPU.
    Gpu,
    /// The adapter whose name contains this.
    Named(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(match name.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "gpu" => Self::Gpu,
            _ => Self::Named(name.into()),
        })
    }
}

impl DeviceChoice {
    fn adapter(&self) -> Option<Choice> {
        match self {
            Self::Cpu => None,
            Self::Auto => Some(Choice::Hardware),
            Self::Gpu => Some(Choice::Any),
            Self::Named(name) => Some(Choice::Named(name.clone())),
        }
    }
}

/// An open GPU, or the CPU. Several models may share one.
#[derive(Clone)]
pub struct Device {
    pub(super) gpu: Option<Gpu>,
    fallback: Option<String>,
}

impl Device {
    /// Opens the device.
    ///
    /// The first use of an adapter, driver and version of moebius runs a few kernels against the CPU, and notes the
    /// result in the options' cache. An adapter that fails is passed over. If only a fast path fails, it is left
    /// out with a logged warning, and named in [`AdapterInfo::disabled`].
    ///
    /// # Errors
    /// If a GPU was asked for and there is none that matches and passes.
    pub fn open(choice: &DeviceChoice, options: &LoadOptions) -> Result<Self> {
        let Some(wanted) = choice.adapter() else { return Ok(Self { gpu: None, fallback: None }) };
        match Gpu::open_checked(&wanted, &options.cache) {
            Err(Error::NoDevice(cause)) if *choice == DeviceChoice::Auto => {
                Ok(Self { gpu: None, fallback: Some(cause) })
            }
            opened => Ok(Self { gpu: Some(opened?), fallback: None }),
        }
    }

    /// Runs the kernels against the CPU on an adapter, even one that [`open`](Self::open) refuses, and times the hot
    /// ones. It needs no model. No trial is started after `time`. Later calls of `open` go by what it finds.
    ///
    /// # Errors
    /// If there is no such adapter, or the temporary folder cannot be written. A trial that fails is in the report.
    pub fn check(
        choice: &DeviceChoice,
        options: &LoadOptions,
        time: Duration,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<CheckReport> {
        let wanted = choice.adapter().ok_or_else(|| Error::Input("the CPU has no kernels to check".into()))?;
        gpu::check(&|| Gpu::open(&wanted), &options.cache, time, progress)
    }

    /// The features and limits that an app's own device needs, to be [`lent`](Self::lent). It may add features.
    pub fn descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
        Gpu::descriptor(adapter)
    }

    /// Runs on an app's own device and queue, between the app's submissions. It is checked as in [`open`](Self::open).
    ///
    /// # Errors
    /// If the device lacks something that [`descriptor`](Self::descriptor) asks for and the kernels need, or
    /// fails the check.
    pub fn lent(
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        options: &LoadOptions,
    ) -> Result<Self> {
        Ok(Self { gpu: Some(Gpu::lent(adapter, device, queue, &options.cache)?), fallback: None })
    }

    /// Why [`DeviceChoice::Auto`] took the CPU, if it did.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The adapter, unless this is the CPU.
    pub fn adapter(&self) -> Option<&AdapterInfo> {
        self.gpu.as_ref().map(Gpu::info)
    }

    /// Measures how many bytes a second the GPU reads from its memory. `None` for the CPU.
    ///
    /// # Errors
    /// If the GPU fails.
    pub fn bandwidth(&self) -> Result<Option<f64>> {
        self.gpu.as_ref().map(Gpu::bandwidth).transpose()
    }

    /// Times the candidate tiles of each of the model's kernels, and keeps the winners in the cache for later loads.
    ///
    /// # Errors
    /// If this is the CPU, the model is not supported, the GPU fails or the cache cannot be written.
    pub fn tune(
        &self,
        file: &ModelFile,
        options: &LoadOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Vec<Tuned>> {
        let gpu = self.gpu.as_ref().ok_or_else(|| Error::Input("the CPU has no kernels to tune".into()))?;
        let Layout { graph, plan, .. } = Layout::new(file, self, &LoadOptions { mtp: Mtp::Off, ..options.clone() })?;
        gpu::tune(gpu, Arc::new(graph), &layout::settings(plan.as_ref(), file, options), &options.cache, progress)
    }

    /// How [`Model::load`] would use the GPU's memory now. `None` for the CPU, which reads the mapped file.
    ///
    /// # Errors
    /// As for [`Model::load`].
    ///
    /// [`Model::load`]: crate::Model::load
    pub fn plan(&self, file: &ModelFile, options: &LoadOptions) -> Result<Option<MemoryPlan>> {
        Ok(Layout::new(file, self, options)?.plan)
    }

    /// `settings` are for a GPU, and take their folders from `options`.
    pub(super) fn load(
        &self,
        graph: Graph,
        settings: gpu::Settings,
        options: &LoadOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Box<dyn Backend>> {
        let graph = Arc::new(graph);
        let Some(gpu) = &self.gpu else { return Ok(Box::new(CpuExecutor::fast(graph))) };
        let settings =
            gpu::Settings { cache: Some(options.cache.clone()), shaders: options.shaders.clone(), ..settings };
        Ok(Box::new(GpuExecutor::new(gpu, graph, &settings, progress)?))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.adapter() {
            Some(adapter) => write!(f, "{} ({})", adapter.name, adapter.backend),
            None => write!(f, "CPU ({} threads)", rayon::current_num_threads()),
        }
    }
}

pub(super) trait Backend: Executor + Snapshots {
    fn gpu_memory(&self) -> Option<Memory> {
        None
    }

    /// Frees the memory of intermediate results, until a window needs it again.
    fn drop_scratch(&mut self) {}
}

impl Backend for CpuExecutor {}

impl Backend for GpuExecutor {
    fn gpu_memory(&self) -> Option<Memory> {
        Some(self.memory())
    }

    fn drop_scratch(&mut self) {
        let tiles = self.kernels().tiles().clone();
        self.kernels().set_tiles(tiles);
    }
}
