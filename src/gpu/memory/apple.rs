//! What only Apple's systems have. Each caller has a plain path for when this gives nothing.

use std::ffi::c_void;
use std::ptr::NonNull;

use block2::RcBlock;
use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::api::Metal;

use crate::gguf::Tensor;
use crate::gpu::Gpu;

/// A read-only buffer that is these whole pages of `tensor`'s mapped file.
pub fn wrap(gpu: &Gpu, tensor: &Tensor, pages: &[u8]) -> Option<wgpu::Buffer> {
    // SAFETY: the device is not destroyed through this.
    let device = unsafe { gpu.device.as_hal::<Metal>() }?;
    // Metal keeps the block, and so the mapping, until no command buffer uses the pages.
    let kept = tensor.clone();
    let deallocator = RcBlock::new(move |_: NonNull<c_void>, _: usize| _ = &kept);
    // SAFETY: the range is whole pages of one mapping, which the block keeps alive and may drop on any thread.
    let raw = unsafe {
        device.raw_device().newBufferWithBytesNoCopy_length_options_deallocator(
            NonNull::from(pages).cast(),
            pages.len(),
            MTLResourceOptions::StorageModeShared,
            Some(&deallocator),
        )
    }?;
    let descriptor = wgpu::BufferDescriptor {
        label: Some(&tensor.name),
        size: pages.len() as u64,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    };
    // SAFETY: it comes from this device with this size, and holds the file. Kernels bind weights only to read them.
    let adopt = || unsafe {
        gpu.device.create_buffer_from_hal::<Metal>(wgpu::hal::metal::Device::buffer_from_raw(raw), &descriptor)
    };
    gpu.catching(adopt, String::new).ok()
}

/// The bytes that the GPU can use without being slowed, and those of them that this process has taken.
pub fn working_set(gpu: &Gpu) -> Option<(u64, u64)> {
    // SAFETY: the device is only asked.
    let device = unsafe { gpu.device.as_hal::<Metal>() }?;
    Some((device.raw_device().recommendedMaxWorkingSetSize(), device.raw_device().currentAllocatedSize() as u64))
}
