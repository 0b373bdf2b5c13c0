// Attention of one head over one chunk, spread as widely as it goes: four threads score an entry.
#from "attention/shares.wgsl" import sum_shares
#from "lib/reduce.wgsl" import across_workgroup, team_sum
const CHUNK = {{chunks.shallow}}u;
const THREADS = 4 * CHUNK;
#include "attention/begin.wgsl"

#set shares = [4 * chunks.shallow // (size // 8), chunks.shallow] | min
#set value_loads = (chunks.shallow + shares - 1) // shares
{{ sum_shares(4 * chunks.shallow, shares) }}
{{ across_workgroup(4 * chunks.shallow, "f32") }}
var<workgroup> chunk_weights: array<f32, CHUNK>;

const TOKENS = {{tokens}}u;
// The window's keys and values come from here, since a barrier on the cache itself would fence the whole device.
var<workgroup> fresh: array<vec4<u32>, 2 * TOKENS * HEAD_THREADS>; // [value, key][token][piece]
var<workgroup> chunk_fresh: array<i32, CHUNK>; // an entry's token there; negative for earlier ones

fn keep_fresh(thread: u32, packed: vec4<u32>, of_key: bool) { fresh[u32(of_key) * TOKENS * HEAD_THREADS + thread] = packed; }

fn note_position(entry: u32, id: vec3<u32>, position: u32) {
    chunk_fresh[entry] = i32(position) - i32(window.tokens[window.tokens[id.z].first].position);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let position = window.tokens[id.z].position;
    if id.y >= split_count(position) || is_deep(position) { return; }
    begin(thread, id);
    let filled = min(entry_count(position) - id.y * CHUNK, CHUNK);

    // All loads go out together, with no branch between them. What they find for the window's tokens is dropped.
#for piece in range(0, size // 8, 4)
    var key{{piece}} = key_piece(chunk_cells[thread / 4], {{piece}} + thread % 4);
#endfor
#for i in range(value_loads)
    let entry{{i}} = min({{i}} * SHARES + thread / PIECES, CHUNK - 1);
    let cached{{i}} = values[chunk_cells[entry{{i}}].y + thread % PIECES];
#endfor
    workgroupBarrier();

    let seen = thread / 4 < filled;
    var dot = 0.0;
    if seen {
        let token = chunk_fresh[thread / 4];
        if token >= 0 {
#for piece in range(0, size // 8, 4)
            key{{piece}} = fresh[(TOKENS + u32(token)) * HEAD_THREADS + {{piece}} + thread % 4];
#endfor
        }
#for piece in range(0, size // 8, 4)
        dot = dot_piece(unpack(key{{piece}}), queries[{{piece}} + thread % 4], dot);
#endfor
    }
    {{ team_sum("dot", 4) }}
    let top = all_max(thread, select(LOWEST, dot * {{scale}}, seen));
    let own = select(0.0, bounded_exp(fma(dot, {{scale}}, -top)), seen && thread % 4 == 0);
    if thread % 4 == 0 { chunk_weights[thread / 4] = own; }
    let weight = all_sum(thread, own);

    var share = Piece();
#for i in range(value_loads)
    let token{{i}} = chunk_fresh[entry{{i}}];
    let value{{i}} = select(cached{{i}}, fresh[u32(max(token{{i}}, 0)) * HEAD_THREADS + thread % PIECES], token{{i}} >= 0);
    share = add_scaled(share, select(0.0, chunk_weights[entry{{i}}], {{i}} * SHARES + thread / PIECES < CHUNK), unpack(value{{i}}));
#endfor
    let sum = sum_shares(thread, share);
    if !has_component(thread) { return; }
    if split_count(position) == 1 {
        store_result(id.z, id.x, thread / SHARERS, sum, top, weight);
    } else {
        let partial = (id.z * HEADS + id.x) * SPLITS + id.y;
        partial_sums[partial * SIZE + thread / SHARERS] = sum;
        if thread == 0 { partial_weights[partial] = vec2(top, weight); }
    }
}
