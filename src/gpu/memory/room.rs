//! How much memory the driver and the system have for a model.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

#[cfg(target_vendor = "apple")]
use super::apple::working_set;
use crate::gpu::Gpu;

/// Bytes of one kind of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    pub total: u64,
    pub free: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    /// What the driver allows this process, if it says.
    pub gpu: Option<Pool>,
    /// The system's memory, if the GPU draws on it.
    pub ram: Option<Pool>,
}

impl Gpu {
    /// As it is now.
    pub fn room(&self) -> Room {
        // A software driver's heap is a made-up number.
        let gpu = working_set(self).filter(|&(total, _)| total > 0 && !self.info().software);
        let gpu = gpu.map(|(total, used)| Pool { total, free: total.saturating_sub(used) });
        Room { gpu, ram: self.shares_memory().then(Pool::ram).flatten() }
    }
}

impl Pool {
    /// Within this process's control group, if it has one. Cached files count as free.
    pub fn ram() -> Option<Self> {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let total = Some(system.total_memory()).filter(|&total| total > 0)?;
        let free = total.saturating_sub(system.used_memory());
        let group = sysinfo::get_current_pid().ok().filter(|_| cfg!(target_os = "linux")).and_then(|id| {
            let only = ProcessRefreshKind::nothing().without_tasks();
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, only);
            system.process(id)?.cgroup_limits()
        });
        let (limit, used) = group.map_or((total, 0), |group| (group.total_memory, group.rss));
        Some(Self { total: total.min(limit), free: free.min(limit.saturating_sub(used)) })
    }
}

#[cfg(not(target_vendor = "apple"))]
fn working_set(gpu: &Gpu) -> Option<(u64, u64)> {
    #[cfg(windows)]
    if let Some(found) = direct3d_budget(gpu) {
        return Some(found);
    }
    vulkan_budget(gpu)
}

/// The budget and the use of the largest heap on the device.
#[cfg(not(target_vendor = "apple"))]
fn vulkan_budget(gpu: &Gpu) -> Option<(u64, u64)> {
    use ash::vk;
    // SAFETY: the device is only asked.
    let device = unsafe { gpu.device.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, adapter) = (device.shared_instance(), device.raw_physical_device());
    // SAFETY: the adapter belongs to this instance.
    let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(adapter) };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    if !device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME) {
        // The desktop takes a part that cannot be known.
        return Some((heap.size / 5 * 4, 0));
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the extension is enabled, and subgroups imply Vulkan 1.1, which has this call.
    unsafe { instance.raw_instance().get_physical_device_memory_properties2(adapter, &mut properties) };
    Some((budget.heap_budget[index], budget.heap_usage[index]))
}

#[cfg(windows)]
fn direct3d_budget(gpu: &Gpu) -> Option<(u64, u64)> {
    // SAFETY: the adapter is only asked.
    let adapter = unsafe { gpu.adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // The default is DXGI_MEMORY_SEGMENT_GROUP_LOCAL.
    let info = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
    Some((info.Budget, info.CurrentUsage))
}
