// Gate, up and activation for one group (y) and tile of rows (x). Fused, every workgroup routes for itself.
#from "lib/layout.wgsl" import place
#from "linear/dot.wgsl" import steps, totals
#from "linear/input.wgsl" import input
#from "moe/bodies.wgsl" import grouped
#from "quant/weights.wgsl" import declare
#include "lib/math.wgsl"
#include "moe/group.wgsl"

#set threads = teams * tile.lanes * x.streams
const THREADS = {{threads}}u;
const ROWS = {{teams * tile.rows}}u; // of a workgroup
const WIDTH = {{hidden.width}}u;

#if tile.fused
  #include "moe/choose.wgsl"
#endif
var<storage, {{"read_write" if tile.fused else "read"}}> groups: array<Group>; // [tokens][TOP_K]
var<storage, read> gate_bias: array<f32>; // [experts][WIDTH]
var<storage, read> up_bias: array<f32>; // [experts][WIDTH]
var<storage, read_write> hidden: array<f32>; // [tokens][TOP_K][WIDTH], interleaved

{{ declare(tensors, codebooks, tile.staged, threads) }}
{{ steps() }}
{{ totals(tile, group_size, 2, teams, x.streams) }}
{{ input(x) }}
{{ grouped("multiply", tile, [gate, up], "x", x.width, x.streams, group_size, top_k) }}

fn activate(gate: f32, up: f32) -> f32 {
#if clamped
    let g = limit(gate, LOWEST, 7.0);
    return g * sigmoid(1.702 * g) * (limit(up, -7.0, 7.0) + 1.0);
#else
    return silu(gate) * up;
#endif
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_size) size: u32,
) {
    let pending = begin_input(thread);
#if tile.fused
    // One workgroup of each token ranks all the way, and writes the groups for the down product.
    let records = id.x == 0 && id.y % TOP_K == TOP_K - 1;
    stage_codebooks(thread);
    if thread < size { choose(id.y / TOP_K, thread, id.y % TOP_K + 1); }
    workgroupBarrier();
    let group = Group(chosen[id.y], slot_of(chosen[id.y]), 0.0, 1, vec2(id.y));
#else
    let group = groups[id.y];
    if group.count == 0 { return; }
  #if tile.staged and codebooks
    stage_codebooks(thread);
    workgroupBarrier();
  #endif
#endif

    let first = id.x * ROWS;
    multiply(thread, group.slot * WIDTH + first + thread / TEAM * {{tile.rows}}, group.slot * WIDTH + WIDTH - 1, group);
    end_input(thread, pending);
    workgroupBarrier();

    for (var item = thread; item < ROWS * group.count; item += THREADS) {
        let row = first + item % ROWS;
        if row >= WIDTH { continue; }
        let pair = member(group, item / ROWS);
#for name, biased in [("gate", gate_biased), ("up", up_biased)]
        let {{name}} = product(item % ROWS, item / ROWS, pair / TOP_K, {{loop.index0}}, 2, {{name ~ "_bias[group.expert * WIDTH + row]" if biased else "0.0"}});
#endfor
        hidden[{{ place(hidden, "pair", "row") }}] = activate(gate, up);
    }
#if tile.fused
    let back = THREADS - 1 - thread;
    if records && back < TOP_K { groups[id.y - back] = lone_group(id.y - back); }
#endif
}
