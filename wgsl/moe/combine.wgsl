// Mixes a token's (y) experts in rank order for a tile of rows (x), adds the gated shared expert, and adds all that
// to the residual. Fused, it does the down products itself, with `tile.teams` teams on each expert.
#from "lib/stream.wgsl" import residual
#from "linear/dot.wgsl" import dot, steps, strands, totals
#from "quant/weights.wgsl" import declare
#include "lib/math.wgsl"
#include "moe/group.wgsl"

const THREADS = {{threads}}u;
const ROWS = {{rows}}u; // of a workgroup
const WIDTH = {{width}}u;
const ITEMS = ROWS * {{add.streams}}; // [stream][row of the workgroup]

var<storage, read> groups: array<Group>; // [tokens][TOP_K]
var<storage, read> down_bias: array<f32>; // [experts][WIDTH]
var<storage, read> shared_out: array<f32>; // [tokens][WIDTH]
var<storage, read> shared_gate: array<f32>; // [tokens]
{{ residual("mixed", add) }}

#if tile.fused
var<storage, read> hidden: array<vec4<f32>>; // [tokens][TOP_K][columns / 4], interleaved
var<workgroup> weights: array<f32, TOP_K>;

{{ declare(tensors, codebooks, tile.staged, threads) }}
{{ steps() }}
{{ totals("sums", tile, 1, 1, top_k * tile.teams, 1) }}
{{ dot("multiply", "sums", tile, [down], "hidden", columns, 1, 1) }}
{{ strands("strands", tile, [down]) }}

var<workgroup> products: array<f32, TOP_K * ROWS>;

fn down(token: u32, rank: u32, row: u32) -> f32 { return products[row % ROWS * TOP_K + rank]; }
fn weight(token: u32, rank: u32) -> f32 { return weights[rank]; }
#else
var<storage, read> products: array<f32>; // [tokens][TOP_K][WIDTH]

fn down(token: u32, rank: u32, row: u32) -> f32 { return products[(token * TOP_K + rank) * WIDTH + row]; }
fn weight(token: u32, rank: u32) -> f32 { return groups[token * TOP_K + rank].weight; }
#endif

// What an item needs besides the products.
struct Fetched { stream: vec3<f32>, shared_out: f32, shared_gate: f32 }

fn fetch(token: u32, first: u32, item: u32) -> Fetched {
    let row = first + item % ROWS;
    if item >= ITEMS || row >= WIDTH { return Fetched(); }
    return Fetched(
        mixed_fetch(token, item / ROWS, row),
        {{"shared_out[token * WIDTH + row]" if has_shared else "0.0"}},
        {{"shared_gate[token]" if has_shared_gate else "0.0"}},
    );
}

fn mix_experts(token: u32, row: u32, fetched: Fetched) -> f32 {
    var sum = 0.0;
#for rank in range(top_k)
    let y{{rank}} = down(token, {{rank}}, row){{" + down_bias[groups[token * TOP_K + " ~ rank ~ "].expert * WIDTH + row]" if down_biased else ""}};
    sum = fma(weight(token, {{rank}}), y{{rank}}, sum);
#endfor
#if has_shared
    sum = fma({{"sigmoid(fetched.shared_gate)" if has_shared_gate else "1.0"}}, fetched.shared_out, sum);
#endif
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    let first = id.x * ROWS;
#if tile.fused
    let rank = thread / {{tile.teams * tile.lanes}};
    let group = groups[token * TOP_K + rank];
#endif
    var fetched = fetch(token, first, thread);
#if tile.fused
    stage_codebooks(thread);
    let own = first + thread / {{tile.lanes}} % {{tile.teams}} * {{tile.rows}};
    multiply(thread, strands(group.slot * WIDTH + own, group.slot * WIDTH + WIDTH - 1), array(token * TOP_K + rank));
    if thread % {{tile.teams * tile.lanes}} == 0 { weights[rank] = group.weight; }
    workgroupBarrier();
    for (var i = thread; i < TOP_K * ROWS; i += THREADS) { products[i % ROWS * TOP_K + i / ROWS] = sums_total(i, 0, 0, 1, 0); }
    workgroupBarrier();
#endif
    for (var item = thread; item < ITEMS; item += THREADS) {
        if item != thread { fetched = fetch(token, first, item); }
        let row = first + item % ROWS;
        if row < WIDTH { mixed_add(token, item / ROWS, row, fetched.stream, mix_experts(token, row, fetched)); }
    }
}
