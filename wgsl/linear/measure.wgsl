// Publishes 1/RMS of one stream (x) of a token (y), where that is cheaper than in every workgroup of a product.
#from "linear/rms.wgsl" import rms
#include "lib/math.wgsl"

{{ rms(x, 1, 64) }}
var<storage, read_write> x_scales: array<f32>; // [tokens][streams]

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let stream = id.y * {{x.streams}} + id.x;
    measure(thread, stream);
    workgroupBarrier();
    if thread == 0 { x_scales[stream] = measured(0); }
}
