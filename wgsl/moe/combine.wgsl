// Mixes a token's (y) experts in rank order for a tile of rows (x), and adds the mix to the residual.
// Fused, it does the down products itself, with an equal share of its threads on each expert.
#from "lib/stream.wgsl" import residual
#from "linear/dot.wgsl" import dot, steps, totals
#from "quant/weights.wgsl" import declare
#include "lib/math.wgsl"
#include "moe/group.wgsl"

const THREADS = {{threads}}u;
const ROWS = {{rows}}u; // of a workgroup
const WIDTH = {{width}}u;
const ITEMS = ROWS * {{add.streams}};

var<storage, read> groups: array<Group>; // [tokens][TOP_K]
var<storage, read> down_bias: array<f32>; // [experts][WIDTH]
var<storage, read> shared_gate: array<f32>; // [tokens]
{{ residual("mixed", add) }}

#if tile.fused
var<storage, read> hidden: array<vec4<f32>>; // [tokens][TOP_K][columns / 4], interleaved
var<storage, read> shared_hidden: array<vec4<f32>>; // [tokens][shared columns / 4], interleaved

{{ declare(tensors, codebooks, tile.staged, threads) }}
{{ steps() }}
{{ totals(tile, 1, 1, threads // tile.lanes, 1) }}
{{ dot("multiply", tile, [down], "hidden", columns, 1, 1) }}
  #if shared
{{ dot("multiply_shared", tile, [shared.down], "shared_hidden", shared.columns, 1, 1) }}
  #endif

// Rank TOP_K is the shared expert.
fn down(token: u32, rank: u32, row: u32) -> f32 { return total(rank * ROWS + row % ROWS, 0, 0, 1, 0); }
#else
var<storage, read> products: array<f32>; // [tokens][TOP_K][WIDTH], then the shared [tokens][WIDTH]

fn down(token: u32, rank: u32, row: u32) -> f32 {
    return products[select(token * TOP_K + rank, {{tokens}} * TOP_K + token, rank == TOP_K) * WIDTH + row];
}
#endif

fn mix_experts(token: u32, row: u32) -> f32 {
    var sum = 0.0;
#for rank in range(top_k)
    let group{{rank}} = &groups[token * TOP_K + {{rank}}];
    let y{{rank}} = down(token, {{rank}}, row){{" + down_bias[group" ~ rank ~ ".expert * WIDTH + row]" if down_biased else ""}};
    sum = fma(group{{rank}}.weight, y{{rank}}, sum);
#endfor
#if shared
    sum = fma({{"sigmoid(shared_gate[token])" if shared.gated else "1.0"}}, down(token, TOP_K, row), sum);
#endif
    return sum;
}

// An item is [stream][row of the workgroup].
fn fetch(token: u32, first: u32, item: u32) -> vec3<f32> {
    if item >= ITEMS || first + item % ROWS >= WIDTH { return vec3(0.0); }
    return mixed_fetch(token, item / ROWS, first + item % ROWS);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    let first = id.x * ROWS;
    var fetched = fetch(token, first, thread);
#if tile.fused
    let rank = thread / {{teams}} / TEAM;
    let own = first + thread / TEAM % {{teams}} * {{tile.rows}};
    let base = groups[token * TOP_K + min(rank, TOP_K - 1)].slot * WIDTH;
  #if tile.staged and codebooks
    stage_codebooks(thread);
    workgroupBarrier();
  #endif
    if rank < TOP_K { multiply(thread, base + own, base + WIDTH - 1, array(token * TOP_K + rank)); }
  #if shared
    else { multiply_shared(thread, own, WIDTH - 1, array(token)); }
  #endif
    workgroupBarrier();
#endif
    for (var item = thread; item < ITEMS; item += THREADS) {
        if item != thread { fetched = fetch(token, first, item); }
        let row = first + item % ROWS;
        if row < WIDTH { mixed_add(token, item / ROWS, row, fetched, mix_experts(token, row)); }
    }
}
