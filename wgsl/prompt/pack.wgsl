// Packs a token's (y) value for matrix products, after any norm.
#from "prompt/packed.wgsl" import packer
#include "lib/math.wgsl"

var<storage, read> x: array<vec4<f32>>; // [tokens][width / 4]

fn source(token: u32, quad: u32) -> vec4<f32> { return x[token * {{width // 4}} + quad]; }
{{ packer(width, threads, norm) }}

@compute @workgroup_size({{threads}})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) { pack(thread, id.y); }
