// Joins the splits of one head (x) of one token (y). A thread takes four numbers of every SHARES-th split.
#from "lib/reduce.wgsl" import across_workgroup
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "attention/reach.wgsl"
#include "attention/result.wgsl"
#include "attention/splits.wgsl"

#set shares = [512 // (size // 4), splits] | min
const QUADS = SIZE / 4;

var<storage, read> partial_sums: array<vec4<f32>>; // [tokens][HEADS][SPLITS][QUADS]
var<storage, read> partial_weights: array<vec2<f32>>; // [tokens][HEADS][SPLITS]: top score, weight
var<workgroup> fades: array<f32, 512>;
var<workgroup> shares: array<vec4<f32>, 512>; // [share][QUADS]

{{ across_workgroup(512, "f32") }}

@compute @workgroup_size(512)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let position = window.tokens[id.y].position;
    if !is_deep(position) { return; }
    let splits = min((entry_count(position) - 1) / {{chunk_entries}} + 1, SPLITS);
    let first = (id.y * HEADS + id.x) * SPLITS;
    let own = partial_weights[first + min(thread, splits - 1)];
#for start in range(0, splits, shares)
    let quad{{start}} = partial_sums[(first + min({{start}} + thread / QUADS, splits - 1)) * QUADS + thread % QUADS];
#endfor

    let top = all_max(thread, own.x);
    let fade = select(0.0, bounded_exp(own.x - top), thread < splits);
    fades[thread] = fade;
    let weight = all_sum(thread, fade * own.y);

    var share = vec4(0.0);
#for start in range(0, splits, shares)
    share = fma(vec4(fades[min({{start}} + thread / QUADS, 511)]), quad{{start}}, share);
#endfor
    shares[thread] = share;
    workgroupBarrier();
    if thread >= SIZE { return; }
    let sum = 0.0{% for share in range(shares) %} + shares[{{share}} * QUADS + thread / 4][thread % 4]{% endfor %};
    store_result(id.y, id.x, thread, sum, top, weight);
}
