// Applies the activation to the gate and up products of a token's (y) expert (x), and packs the result.
#from "prompt/columns.wgsl" import column
#from "prompt/packed.wgsl" import packer
#include "lib/math.wgsl"
#include "moe/activation.wgsl"
#include "prompt/pair.wgsl"

var<storage, read> pairs: array<Pair>; // [pair]
var<storage, read> places: array<u32>; // [pair]
var<storage, read> products: array<vec4<f32>>; // [place][width / 4]
var<storage, read> x_scales: array<f32>; // [tokens]
var<storage, read> gate_bias: array<vec4<f32>>; // [experts][hidden / 4]
var<storage, read> up_bias: array<vec4<f32>>; // [experts][hidden / 4]

fn source(pair: u32, quad: u32) -> vec4<f32> {
#for name, view, biased in [("gate", gate, gate_biased), ("up", up, up_biased)]
    let {{name}} = fma(
        products[places[pair] * {{width // 4}} + {{ column(view, "4 * quad") }} / 4],
        vec4(x_scales[pair / {{top_k}}]),
        {{name ~ "_bias[pairs[pair].expert * " ~ hidden // 4 ~ " + quad]" if biased else "vec4(0.0)"}},
    );
#endfor
    return vec4({% for i in range(4) %}activate(gate[{{i}}], up[{{i}}]), {% endfor %});
}
{{ packer(hidden, threads, none) }}

@compute @workgroup_size({{threads}})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    pack(thread, id.y * {{top_k}} + id.x);
}
