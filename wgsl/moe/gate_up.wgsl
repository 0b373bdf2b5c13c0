// Gate, up and activation for one group (y) and tile of rows (x). Fused, every workgroup routes for itself.
#from "lib/layout.wgsl" import place
#from "linear/dot.wgsl" import steps, totals
#from "linear/input.wgsl" import input
#from "moe/bodies.wgsl" import grouped
#from "quant/weights.wgsl" import declare
#include "lib/math.wgsl"
#include "moe/activation.wgsl"
#include "moe/group.wgsl"

#set threads = tile.teams * tile.lanes * x.streams
const THREADS = {{threads}}u;
const ROWS = {{tile.teams * tile.rows}}u; // of a workgroup
const WIDTH = {{hidden.width}}u;

#if tile.fused
  #set kept = 1
  #set span = 128
  #include "moe/choose.wgsl"
#endif
#if admits is defined
  #include "lib/window.wgsl"
  #include "streaming/slots.wgsl"
#endif
var<storage, {{"read_write" if tile.fused else "read"}}> groups: array<Group>; // [tokens][TOP_K]
var<storage, read> gate_bias: array<f32>; // [experts][WIDTH]
var<storage, read> up_bias: array<f32>; // [experts][WIDTH]
var<storage, read_write> hidden: array<f32>; // [tokens][TOP_K][WIDTH], interleaved

{{ declare(tensors, codebooks, tile.staged, threads) }}
{{ steps() }}
{{ totals("sums", tile, group_size, 2, tile.teams, x.streams) }}
{{ input(x, threads, tokens) }}
{{ grouped("multiply", tile, [gate, up], "x", x.width, x.streams, group_size, top_k) }}
#if shared
  #include "moe/shared.wgsl"
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
#if shared
    if id.y < {{shared.grid_rows}} {
        shared_down(thread, id.y * {{across}} + id.x);
        return;
    }
#endif
    let leader = id.y - {{shared.grid_rows if shared else 0}};
#if tile.fused
    let token = leader / TOP_K;
    let keys = load_keys(thread, token, 1);
    begin_input(thread);
    copy_codebooks(thread);
    choose_by(thread, token, 1, keys);
    // The last workgroup of a row has no rows. One of those writes the groups for the down product.
    if id.x == {{across - 1}} {
        if leader % TOP_K != 0 { return; }
        let lone = lone_group(thread, token, 1);
        if thread < TOP_K {
            groups[leader + thread] = lone;
            {{"admit(leader + thread, lone, false);" if admits is defined else ""}}
        }
        return;
    }
    let expert = chosen[leader % TOP_K];
  #if admits is defined
    let slot = row.slots[expert];
    if slot == ABSENT { return; }
  #else
    let slot = expert;
  #endif
    let group = Group(expert, slot, 0.0, 1, vec2(leader));
#else
    let group = groups[leader];
    begin_input(thread);
    if group.count == 0 { return; }
    stage_codebooks(thread);
#endif

    let first = id.x * ROWS;
    let own = first + thread / {{tile.lanes * x.streams}} * {{tile.rows}};
    multiply(thread, group.slot * WIDTH + own, group.slot * WIDTH + WIDTH - 1, group);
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
}
