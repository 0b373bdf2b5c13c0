// The down product for one group (y) and tile of rows (x).
#from "linear/dot.wgsl" import steps, totals
#from "moe/bodies.wgsl" import grouped
#from "quant/weights.wgsl" import declare
#include "lib/math.wgsl"
#include "moe/group.wgsl"

#set threads = tile.teams * tile.lanes
const THREADS = {{threads}}u;
const ROWS = {{tile.teams * tile.rows}}u; // of a workgroup
const WIDTH = {{width}}u;

var<storage, read> groups: array<Group>; // [tokens][TOP_K]
var<storage, read> hidden: array<vec4<f32>>; // [tokens][TOP_K][columns / 4], interleaved
var<storage, read_write> products: array<f32>; // [tokens][TOP_K][WIDTH]

{{ declare(tensors, codebooks, tile.staged, threads) }}
{{ steps() }}
{{ totals("sums", tile, group_size, 1, tile.teams, 1) }}
{{ grouped("multiply", tile, [down], "hidden", columns, 1, group_size, 1) }}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = groups[id.y];
    if group.count == 0 { return; }
    stage_codebooks(thread);
    let first = id.x * ROWS;
    multiply(thread, group.slot * WIDTH + first + thread / {{tile.lanes}} * {{tile.rows}}, group.slot * WIDTH + WIDTH - 1, group);
    workgroupBarrier();

    for (var item = thread; item < ROWS * group.count; item += THREADS) {
        let row = first + item % ROWS;
        if row < WIDTH { products[member(group, item / ROWS) * WIDTH + row] = sums_total(item % ROWS, item / ROWS, 0, 1, 0); }
    }
}
