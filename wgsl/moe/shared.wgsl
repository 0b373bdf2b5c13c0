// The shared expert's down product. It needs no routing, so it runs beside gate/up, in workgroups of its own.
#from "linear/dot.wgsl" import dot, strands, totals

var<storage, read> shared_hidden: array<vec4<f32>>; // [tokens][columns / 4], interleaved
var<storage, read_write> shared_out: array<f32>; // [tokens][width]

// Threads past the last whole team write their sums to one more, which nobody reads.
{{ totals("shared_sums", shared.tile, group_size, 1, shared.tile.teams + 1, 1) }}
{{ dot("multiply_shared", "shared_sums", shared.tile, [shared.down], "shared_hidden", shared.columns, 1, group_size) }}
{{ strands("shared_strands", shared.tile, [shared.down]) }}

// `index` counts [tokens / group size][tile of rows].
fn shared_down(thread: u32, index: u32) {
    const ROWS = {{shared.tile.teams * shared.tile.rows}}u;
    const WIDTH = {{shared.width}}u;
    const TILES = (WIDTH + ROWS - 1) / ROWS;
    let token = index / TILES * {{group_size}};
    if token >= {{tokens}} { return; }
    stage_codebooks(thread);
    let first = index % TILES * ROWS;
    let own = first + thread / {{shared.tile.lanes}} * {{shared.tile.rows}};
    multiply_shared(thread, shared_strands(own, WIDTH - 1), array({% for i in range(group_size) %}token + {{i}}, {% endfor %}));
    workgroupBarrier();
    for (var item = thread; item < ROWS * {{group_size}}; item += THREADS) {
        let row = first + item % ROWS;
        if row < WIDTH { shared_out[(token + item / ROWS) * WIDTH + row] = shared_sums_total(item % ROWS, item / ROWS, 0, 1, 0); }
    }
}
