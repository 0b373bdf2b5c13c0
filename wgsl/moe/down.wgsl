// The down product for one group (y) and tile of rows (x). The shared expert's groups come first.
#from "linear/dot.wgsl" import dot, steps, totals
#from "moe/bodies.wgsl" import grouped
#from "quant/weights.wgsl" import declare
#include "moe/group.wgsl"

#set threads = teams * tile.lanes
const THREADS = {{threads}}u;
const ROWS = {{teams * tile.rows}}u; // of a workgroup
const WIDTH = {{width}}u;

var<storage, read> groups: array<Group>; // [tokens][TOP_K]
var<storage, read> hidden: array<vec4<f32>>; // [tokens][TOP_K][columns / 4], interleaved
var<storage, read> shared_hidden: array<vec4<f32>>; // [tokens][shared columns / 4], interleaved
var<storage, read_write> products: array<f32>; // [tokens][TOP_K][WIDTH], then the shared [tokens][WIDTH]

{{ declare(tensors, codebooks, tile.staged, threads) }}
{{ steps() }}
{{ totals(tile, group_size, 1, teams, 1) }}
{{ grouped("multiply", tile, [down], "hidden", columns, 1, group_size, 1) }}
#if shared
{{ dot("multiply_shared", tile, [shared.down], "shared_hidden", shared.columns, 1, group_size) }}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
#if tile.staged and codebooks
    stage_codebooks(thread);
    workgroupBarrier();
#endif
    let first = id.x * ROWS;
    let own = first + thread / TEAM * {{tile.rows}};
    var group: Group;
    if id.y >= {{shared_groups}} {
        group = groups[id.y - {{shared_groups}}];
        if group.count == 0 { return; }
        multiply(thread, group.slot * WIDTH + own, group.slot * WIDTH + WIDTH - 1, group);
    }
#if shared
    else {
        let token = id.y * {{group_size}};
        group.count = {{group_size}};
        group.members = ({{tokens}} * TOP_K + token) * 0x01010101 + vec2(0x03020100u, 0x07060504u);
        multiply_shared(thread, own, WIDTH - 1, array({% for i in range(group_size) %}token + {{i}}, {% endfor %}));
    }
#endif
    workgroupBarrier();

    for (var item = thread; item < ROWS * group.count; item += THREADS) {
        let row = first + item % ROWS;
        if row < WIDTH { products[member(group, item / ROWS) * WIDTH + row] = total(item % ROWS, item / ROWS, 0, 1, 0); }
    }
}
