//! Makes the tests' adapters resemble others. `MOEBIUS_TEST_DEVICE` holds any of the words below, with commas.

use super::Gpu;
use crate::gpu::tiles::Class;

fn words() -> Vec<String> {
    let words = std::env::var("MOEBIUS_TEST_DEVICE").unwrap_or_default();
    words.split_terminator(',').map(str::to_owned).collect()
}

pub fn descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
    let mut descriptor = Gpu::descriptor(adapter);
    for word in words() {
        match &*word {
            "apple" => descriptor.required_limits = within_apples(descriptor.required_limits),
            "no-f16" => descriptor.required_features.remove(wgpu::Features::SHADER_F16),
            "no-i16" => descriptor.required_features.remove(wgpu::Features::SHADER_I16),
            "no-matrices" => descriptor.required_features.remove(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            // The driver has to provide these; `tiles` sees that it did.
            "subgroup-32" | "matrices" => {}
            _ => panic!("MOEBIUS_TEST_DEVICE has the unknown word {word}"),
        }
    }
    descriptor
}

/// As wgpu reports them for Apple silicon.
fn within_apples(limits: wgpu::Limits) -> wgpu::Limits {
    limits.clone().or_worse_values_from(&wgpu::Limits {
        max_storage_buffers_per_shader_stage: 29,
        max_uniform_buffers_per_shader_stage: 29,
        max_buffers_and_acceleration_structures_per_shader_stage: 29,
        min_storage_buffer_offset_alignment: 32,
        min_uniform_buffer_offset_alignment: 256,
        max_compute_workgroup_storage_size: 32 << 10,
        max_compute_invocations_per_workgroup: 1024,
        max_compute_workgroups_per_dimension: 0xffff,
        ..limits
    })
}

pub fn tiles(mut gpu: Gpu) -> Gpu {
    for word in words() {
        match &*word {
            "apple" => {
                gpu.target.class = Class::Apple;
                // Metal loads fragments only from arrays of scalars.
                gpu.target.matrices.scalars = gpu.target.matrices.native;
            }
            "subgroup-32" => assert_eq!(gpu.target.subgroup, 32),
            "matrices" => assert!(gpu.target.matrices.native),
            "no-f16" | "no-matrices" => assert!(!gpu.target.matrices.native),
            _ => {}
        }
    }
    gpu
}
