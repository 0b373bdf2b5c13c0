//! Buffers that the host writes in place, where it shares its memory with the GPU or can reach all of the GPU's.

use std::ptr::NonNull;

use wgpu::hal::{self, Device as _};

use crate::gpu::Gpu;
use crate::{Error, Result};

/// The back end whose buffers can be both bound and written by the host.
#[cfg(target_vendor = "apple")]
type Native = hal::api::Metal;
#[cfg(not(target_vendor = "apple"))]
type Native = hal::api::Vulkan;

/// A storage buffer and its address on the host. wgpu refuses to submit a buffer that it has mapped, so it is not told.
pub struct SharedBuffer {
    pub buffer: wgpu::Buffer,
    pointer: NonNull<u8>,
}

// SAFETY: the address is only handed out, and is valid on any thread.
unsafe impl Send for SharedBuffer {}
// SAFETY: as above.
unsafe impl Sync for SharedBuffer {}

impl Gpu {
    /// Whether the host can map all of a discrete GPU's memory (resizable BAR).
    pub(in crate::gpu) fn has_open_memory(&self) -> bool {
        #[cfg(not(target_vendor = "apple"))]
        // SAFETY: the device is only asked.
        if let Some(device) = unsafe { self.device.as_hal::<Native>() } {
            use ash::vk::MemoryPropertyFlags as Flags;
            let instance = device.shared_instance().raw_instance();
            // SAFETY: the adapter belongs to this instance.
            let memory = unsafe { instance.get_physical_device_memory_properties(device.raw_physical_device()) };
            // The allocator takes the first type that has the flags.
            let heap = |flags| {
                let mut types = memory.memory_types_as_slice().iter();
                types.find(|kind| kind.property_flags.contains(flags)).map(|kind| kind.heap_index)
            };
            let open = heap(Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
            return open.is_some() && open == heap(Flags::DEVICE_LOCAL);
        }
        false
    }
}

impl SharedBuffer {
    /// A buffer that may hold anything, or `None` where data must be staged.
    pub fn new(gpu: &Gpu, label: &str, size: usize) -> Result<Option<Self>> {
        // SAFETY: the device is not destroyed through this.
        let device = unsafe { gpu.device.as_hal::<Native>() };
        let Some(device) = device.filter(|_| gpu.zero_copy && (1..=gpu.target.binding_limit).contains(&size)) else {
            return Ok(None);
        };
        let (size, subject) = (size.next_multiple_of(16) as u64, || format!("{size} bytes for {label}"));
        // On Metal, MAP_READ gives shared storage with the usual caching; MAP_WRITE would make it write-combined.
        // On Vulkan, only MAP_WRITE gives a discrete GPU's own memory.
        use wgpu::BufferUses as Use;
        let mappable =
            if gpu.shares_memory() || cfg!(target_vendor = "apple") { Use::MAP_READ } else { Use::MAP_WRITE };
        let usage = mappable | Use::STORAGE_READ_ONLY | Use::STORAGE_READ_WRITE | Use::COPY_SRC | Use::COPY_DST;
        let memory_flags = hal::MemoryFlags::PREFER_COHERENT;
        // SAFETY: the size is above zero and within the device's limit.
        let made =
            unsafe { device.create_buffer(&hal::BufferDescriptor { label: Some(label), size, usage, memory_flags }) };
        let (raw, _) = made.map_err(|_| Error::OutOfMemory(subject()))?;
        // SAFETY: the buffer is mappable and holds this range. Both back ends keep it mapped until it is destroyed.
        let pointer = match unsafe { device.map_buffer(&raw, 0..size) } {
            Ok(mapping) if mapping.is_coherent => mapping.ptr,
            _ => {
                // SAFETY: it comes from this device, and has not been used.
                unsafe { device.destroy_buffer(raw) };
                return Ok(None);
            }
        };
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        let descriptor = wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        // SAFETY: it comes from this device with this size and these uses. Its bytes are plain data to the GPU, and
        // calling them initialised keeps wgpu from clearing what the host has written.
        let adopt = || unsafe { gpu.device.create_buffer_from_hal::<Native>(raw, &descriptor) };
        Ok(Some(Self { buffer: gpu.catching(adopt, subject)?, pointer }))
    }

    /// The first byte, until the buffer is destroyed or this is dropped. A submission sees what was written before it.
    /// No byte may be written while a submission that uses that byte can still run.
    pub fn pointer(&self) -> NonNull<u8> {
        self.pointer
    }
}
