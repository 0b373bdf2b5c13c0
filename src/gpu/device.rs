//! Choosing, opening and probing an adapter, and turning its failures into errors.

use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use serde_json::json;

use super::check;
use super::memory::Readback;
use super::plan::{MatrixUnit, Target};
use super::shader::Library;
use super::tiles::Class;
use crate::{Error, Result};

const APPLE_VENDOR: u32 = 0x106b;
/// Workgroups of up to 17 experts × 32 threads, and Apple's workgroup memory.
const NEEDED_THREADS: u32 = 1024;
const NEEDED_WORKGROUP_MEMORY: u32 = 32 << 10;
const COOPERATIVE: wgpu::Features = wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(wgpu::Features::SHADER_F16)
    .union(wgpu::Features::SUBGROUP_BARRIER);

/// Which adapter to open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    /// The best real GPU.
    Hardware,
    /// The best adapter, even a software one.
    Any,
    /// The best adapter whose name or back end contains this text, in any case.
    Named(String),
}

/// An adapter, as users see it.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// Such as `Apple M4`.
    pub name: String,
    /// `metal`, `vulkan` or `dx12`.
    pub backend: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is emulated on the CPU.
    pub software: bool,
    /// The subgroup size that kernels are built for. The real one may be larger.
    pub subgroup: u32,
    /// The features that it has, of those that matter to inference.
    pub features: Vec<String>,
    /// The most bytes in one binding. Larger tensors are split.
    pub binding_limit: u64,
    /// The fast paths that failed their check on it and are not used, each with how it failed.
    pub disabled: Vec<String>,
}

/// An open device. Clones share it.
#[derive(Clone)]
pub struct Gpu {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) adapter: wgpu::Adapter,
    pub(super) target: Target,
    /// Whether weights may be mapped, and buffers written in place. Without it, everything is uploaded.
    pub(super) zero_copy: bool,
    pub(super) info: Arc<AdapterInfo>,
    /// The first error that no caller was there to catch.
    fault: Arc<OnceLock<String>>,
}

impl Gpu {
    /// Opens the best adapter that matches and can run the kernels, without checking their results.
    pub fn open(choice: &Choice) -> Result<Self> {
        Self::first(choice, |adapter| Self::on(adapter, &Self::descriptor(adapter)))
    }

    /// Opens the best adapter that matches and passes the quick check, now or when `cache` recorded it.
    pub fn open_checked(choice: &Choice, cache: &Path) -> Result<Self> {
        Self::first(choice, |adapter| check::admit(&|| Self::on(adapter, &Self::descriptor(adapter)), cache))
    }

    fn first(choice: &Choice, open: impl Fn(&wgpu::Adapter) -> Result<Self, String>) -> Result<Self> {
        let mut refusals = Vec::new();
        for adapter in adapters() {
            let info = adapter.get_info();
            let label = format!("{} ({})", info.name, info.backend);
            let opened = match choice {
                Choice::Hardware if info.device_type == wgpu::DeviceType::Cpu => Err("is a software adapter".into()),
                Choice::Named(text) if !label.to_lowercase().contains(&text.to_lowercase()) => {
                    Err(format!("does not match \"{text}\""))
                }
                _ => open(&adapter),
            };
            match opened {
                Ok(gpu) => return Ok(gpu),
                Err(why) => refusals.push(format!("{label} {why}")),
            }
        }
        Err(Error::NoDevice(if refusals.is_empty() { "no adapter was found".into() } else { refusals.join("; ") }))
    }

    /// What a device must be opened with.
    pub fn descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
        let mut wanted = wgpu::Features::SUBGROUP | wgpu::Features::TIMESTAMP_QUERY;
        wanted.set(COOPERATIVE, matrix_unit(adapter, adapter.features(), &adapter.limits()).native);
        wgpu::DeviceDescriptor {
            label: Some("moebius"),
            required_features: adapter.features() & wanted,
            // SAFETY: wgpu does not check the addresses of cooperative loads and stores. Ours follow from checked
            // sizes, like every other index in the kernels.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            required_limits: adapter.limits(),
            // Small blocks, so that little is wasted beside large tensors.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }
    }

    pub(super) fn on(adapter: &wgpu::Adapter, descriptor: &wgpu::DeviceDescriptor) -> Result<Self, String> {
        let (device, queue) =
            pollster::block_on(adapter.request_device(descriptor)).map_err(|error| format!("did not open: {error}"))?;
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(error.to_string())));
        device.set_device_lost_callback(move |_, message| _ = on_loss.set(format!("the device was lost: {message}")));
        Self::with(adapter, device, queue, fault)
    }

    /// Uses an app's device, whose handlers for errors and for its loss stay the app's.
    pub fn lent(adapter: &wgpu::Adapter, device: &wgpu::Device, queue: &wgpu::Queue, cache: &Path) -> Result<Self> {
        let open = || {
            Self::with(adapter, device.clone(), queue.clone(), Arc::default())
                .map_err(|why| format!("{why}; open it with `Device::descriptor`"))
        };
        check::admit(&open, cache).map_err(|why| Error::NoDevice(format!("the lent device {why}")))
    }

    fn with(
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
        fault: Arc<OnceLock<String>>,
    ) -> Result<Self, String> {
        let (info, limits, features) = (adapter.get_info(), device.limits(), adapter.features());
        if !device.features().contains(wgpu::Features::SUBGROUP) {
            let hint = if info.backend == wgpu::Backend::Dx12 { ", which need dxcompiler.dll on the PATH" } else { "" };
            return Err(format!("has no subgroup operations{hint}"));
        }
        if limits.max_compute_invocations_per_workgroup < NEEDED_THREADS
            || limits.max_compute_workgroup_storage_size < NEEDED_WORKGROUP_MEMORY
        {
            return Err("has too small workgroups".into());
        }
        let apple = is_apple(&info);
        let matrices = matrix_unit(adapter, device.features(), &limits);
        let target = Target {
            class: if info.device_type == wgpu::DeviceType::DiscreteGpu && !apple { Class::Wide } else { Class::Apple },
            subgroup: info.subgroup_min_size.clamp(4, 32) as usize,
            // Byte offsets within a binding are u32.
            binding_limit: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31) as usize,
            matrices,
            streams: None,
        };
        // Metal names no driver, as that comes with the system.
        let driver = match format!("{} {}", info.driver, info.driver_info).trim() {
            "" => sysinfo::System::long_os_version().unwrap_or_default(),
            driver => driver.to_owned(),
        };
        let described = AdapterInfo {
            name: info.name,
            backend: info.backend.to_string(),
            driver,
            software: info.device_type == wgpu::DeviceType::Cpu,
            subgroup: 0,
            features: feature_names(features),
            binding_limit: target.binding_limit as u64,
            disabled: Vec::new(),
        };
        let (adapter, info) = (adapter.clone(), Arc::new(described));
        let mut gpu = Self { device, queue, adapter, target, zero_copy: false, info, fault };
        gpu.zero_copy = gpu.shares_memory() || gpu.has_open_memory();
        let probed = gpu.probe().map_err(|error| format!("failed its probe: {error}"))?;
        // Metal reports 4 for every GPU. Only Apple's are known to give all kernels the same size.
        if apple || probed < gpu.target.subgroup {
            gpu.target.subgroup = probed.min(32);
        }
        if probed != matrices.team {
            gpu.target.matrices = MatrixUnit::EMULATED;
        }
        Arc::make_mut(&mut gpu.info).subgroup = gpu.target.subgroup as u32;
        Ok(gpu)
    }

    /// The adapter.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    /// Whether the GPU's memory is the system's.
    pub fn shares_memory(&self) -> bool {
        matches!(self.adapter.get_info().device_type, wgpu::DeviceType::IntegratedGpu | wgpu::DeviceType::Cpu)
    }

    /// The subgroup size, as a kernel sees it.
    fn probe(&self) -> Result<usize> {
        let pipeline = Library::built_in().compile(self, "device/probe.wgsl", &json!({}), true)?;
        let out = self.storage("probe", 1024)?;
        let group = pipeline.bind(self, |_| Some(out.as_entire_buffer_binding()))?;
        let mut encoder = self.encoder();
        pipeline.dispatch(&mut encoder.begin_compute_pass(&Default::default()), &group, [1, 1, 1]);
        let sizes: Vec<u32> = Readback::fetch(self, encoder, &out)?;
        if sizes[0] < 4 || sizes.iter().any(|&size| size != sizes[0]) {
            return Err(Error::Device("its subgroups are not whole runs of at least four threads".into()));
        }
        Ok(sizes[0] as usize)
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub(super) fn buffer(&self, label: &str, size: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some(label),
            size: size.next_multiple_of(16) as u64,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        };
        self.catching(|| self.device.create_buffer(&descriptor), || format!("{size} bytes for {label}"))
    }

    pub(super) fn storage(&self, label: &str, size: usize) -> Result<wgpu::Buffer> {
        use wgpu::BufferUsages as Usage;
        if size > self.target.binding_limit {
            let limit = self.target.binding_limit;
            return Err(Error::OutOfMemory(format!("{label} needs {size} bytes, and a binding holds {limit}")));
        }
        self.buffer(label, size, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)
    }

    /// Runs wgpu calls, and returns what they reported as an error about `subject`.
    pub(super) fn catching<T>(&self, calls: impl FnOnce() -> T, subject: impl FnOnce() -> String) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [outer, middle, inner] = [Internal, Validation, OutOfMemory].map(|kind| self.device.push_error_scope(kind));
        let made = calls();
        match [inner, middle, outer].map(|scope| pollster::block_on(scope.pop())).into_iter().flatten().next() {
            None => self.healthy().map(|()| made),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::OutOfMemory(subject())),
            Some(error) => Err(Error::Device(format!("{}: {error}", subject()))),
        }
    }

    pub(super) fn submit(&self, commands: wgpu::CommandBuffer) -> Result<wgpu::SubmissionIndex> {
        let submission = self.queue.submit([commands]);
        self.healthy()?;
        submission.ok_or_else(|| Error::Device("it refused a submission".into()))
    }

    /// Blocks until a submission is done.
    pub(super) fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        self.healthy()?;
        let polled = self.device.poll(wgpu::PollType::Wait { submission_index: Some(submission), timeout: None });
        self.healthy()?;
        polled.map(drop).map_err(|error| Error::Device(error.to_string()))
    }

    /// Blocks until all that has been queued is done, which also frees the memory that waited for that.
    pub fn finish(&self) -> Result<()> {
        self.wait(self.submit(self.encoder().finish())?)
    }

    /// Runs the callbacks of the submissions that are done.
    pub(super) fn poll(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::Poll).map_err(|error| Error::Device(error.to_string()))?;
        self.healthy()
    }

    fn healthy(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(Error::Device(fault.clone())))
    }
}

/// Every adapter of every back end, the likely fastest first.
pub(super) fn adapters() -> Vec<wgpu::Adapter> {
    // Dropping the last instance unloads the driver, under any thread that has used it and has yet to end.
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        wgpu::Instance::new(wgpu::InstanceDescriptor {
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        })
    });
    let mut adapters = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::PRIMARY));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::IntegratedGpu => 1,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
        wgpu::DeviceType::Cpu => 3,
    });
    adapters
}

fn is_apple(info: &wgpu::AdapterInfo) -> bool {
    info.vendor == APPLE_VENDOR || info.name.starts_with("Apple")
}

/// A cooperative matrix belongs to a subgroup, so kernels can use one only where all have the same subgroup size.
fn matrix_unit(adapter: &wgpu::Adapter, features: wgpu::Features, limits: &wgpu::Limits) -> MatrixUnit {
    use wgpu::CooperativeScalarType::{F16, F32};
    let (info, shapes) = (adapter.get_info(), adapter.cooperative_matrix_properties());
    let apple = is_apple(&info);
    let has = |side| {
        let found = shapes.iter().filter(|shape| (shape.ab_type, shape.cr_type) == (F16, F32));
        features.contains(COOPERATIVE)
            && found.into_iter().any(|shape| [shape.m_size, shape.n_size, shape.k_size] == [side; 3])
    };
    let team = if apple { 32 } else { info.subgroup_min_size as usize };
    let is_fixed = apple || info.subgroup_min_size == info.subgroup_max_size;
    match team {
        32 if is_fixed && has(16) && limits.max_compute_workgroup_storage_size >= 48 << 10 => MatrixUnit::LARGE,
        8 | 16 | 32 if is_fixed && has(8) => MatrixUnit { team, ..MatrixUnit::METAL },
        _ => MatrixUnit::EMULATED,
    }
}

fn feature_names(features: wgpu::Features) -> Vec<String> {
    use wgpu::Features as F;
    let known = [
        (F::SUBGROUP, "subgroups"),
        (F::SHADER_F16, "f16"),
        (F::SHADER_I16, "16-bit integers"),
        (F::EXPERIMENTAL_COOPERATIVE_MATRIX, "cooperative matrices"),
        (F::TIMESTAMP_QUERY, "timestamps"),
    ];
    known.into_iter().filter(|&(feature, _)| features.contains(feature)).map(|(_, name)| name.to_owned()).collect()
}
