// Attention for `together` heads that share a key head (x), one split (y) and one token (z), with an online softmax.
// It first caches the window's keys and values that it will read; other workgroups may write the same bits.
#from "attention/cells.wgsl" import cells
#from "attention/heads.wgsl" import pieces, rotated
#from "attention/shares.wgsl" import sum_shares
#from "lib/reduce.wgsl" import across_workgroup, team_sum
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}
#include "attention/reach.wgsl"
#include "attention/result.wgsl"
#include "attention/splits.wgsl"
#set chunk_size = chunks.deep if deep else chunks.shallow
// Four threads score an entry.
#set threads = 4 * chunk_size
const CHUNK = {{chunk_size}}u;
const THREADS = {{threads}}u;
#set shares = [threads // (size // 8), chunk_size] | min
{{ sum_shares(threads, shares) }}

const KEY_HEADS = {{key_heads}}u;
const PAGE = {{page}}u;
#set key_loads = (size // 8 + 3) // 4
#set value_loads = (chunk_size + shares - 1) // shares
// Heads are handled in sets of up to four.
#set width = 1 if together == 1 else 2 if together == 2 else 4
#set sets = (together + width - 1) // width
#set type = "f32" if width == 1 else "vec" ~ width ~ "<f32>"
alias Heads = {{type}};
#macro of(name, head)
{{name}}{{head // width}}{{"" if width == 1 else "[" ~ head % width ~ "]"}}
#endmacro

var<storage, read> q: array<vec4<f32>>; // [tokens][HEADS][SIZE / 4]
var<storage, read> k: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> v: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> pages: array<u32>; // [position / PAGE][MAX_SEQUENCES]
var<storage, read_write> keys: array<vec4<u32>>; // [page][KEY_HEADS][PIECES][PAGE]
var<storage, read_write> values: array<vec4<u32>>; // [page][KEY_HEADS][PAGE][PIECES]
var<storage, read_write> partial_sums: array<f32>; // [tokens][HEADS][SPLITS][SIZE]
var<storage, read_write> partial_weights: array<vec2<f32>>; // [tokens][HEADS][SPLITS]: top score, weight

var<workgroup> queries: array<Piece, {{together}} * HEAD_THREADS>;
var<workgroup> chunk_weights: array<Heads, {{sets}} * CHUNK>; // [set][entry]

{{ across_workgroup(threads, type) }}
{{ rotated("query", "q", size, q_norm, "angles", rope) }}
{{ rotated("key", "k", size, k_norm, "angles", rope) }}

{{ cells("cell", page, "sequence" if reach.kind == "sliding" else none) }}

// Caches a piece of a key, or of a value, of a token up to `token`.
fn cache_window(thread: u32, token: u32, key_head: u32, split: u32, of_key: bool) {
    let other = window.tokens[token].first + thread / HEAD_THREADS;
    if other > token { return; }
    let position = window.tokens[other].position;
#if reach.kind == "all"
    if position / CHUNK % SPLITS != split { return; }
#endif
    let piece = thread % HEAD_THREADS;
    let head = other * KEY_HEADS + key_head;
    let at = cell(window.tokens[token].sequence, key_head, position);
    if of_key {
        let rotated = key(head, other, piece);
        if piece < PIECES { keys[at.x + piece * PAGE] = pack(rotated); }
    } else if piece < PIECES {
        values[at.y + piece] = pack(Piece(v[2 * (head * PIECES + piece)], v[2 * (head * PIECES + piece) + 1]));
    }
}

// Declares where this thread's key and values lie in the chunk from `start` on, and the positions they belong to.
// Entries past the end stand on the last one.
#macro locate(start)
    let key_position = entry_position(token, position, min({{start}} + thread / 4, count - 1));
    let key_at = cell(sequence, key_head, key_position).x;
  #for i in range(value_loads)
    let value_position{{i}} = entry_position(token, position, min({{start}} + value_entry(thread, {{i}}), count - 1));
    let value_at{{i}} = cell(sequence, key_head, value_position{{i}}).y + thread % PIECES;
  #endfor
#endmacro

// Loads those whose position passes `test`.
#macro fetch(test)
    if {{"key_position " ~ test if test else "true"}} {
  #for i in range(key_loads)
        key{{i}} = keys[key_at + min({{4 * i}} + thread % 4, PIECES - 1) * PAGE];
  #endfor
    }
  #for i in range(value_loads)
    if {{"value_position" ~ i ~ " " ~ test if test else "true"}} { value{{i}} = values[value_at{{i}}]; }
  #endfor
#endmacro

fn value_entry(thread: u32, i: u32) -> u32 { return min(i * SHARES + thread / PIECES, CHUNK - 1); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.z;
    let position = window.tokens[token].position;
    let sequence = window.tokens[token].sequence;
    if id.y >= split_count(position) || is_deep(position) != {{"true" if deep else "false"}} { return; }
    let first_head = id.x * {{together}};
    let key_head = first_head / (HEADS / KEY_HEADS);

    let count = entry_count(position);
#for i in range(key_loads)
    var key{{i}}: vec4<u32>;
#endfor
#for i in range(value_loads)
    var value{{i}}: vec4<u32>;
#endfor
#if not deep
    // There is only one chunk. What earlier windows cached is on its way while this one's heads are prepared.
    let fresh = position - (token - window.tokens[token].first);
{{ locate("id.y * CHUNK") }}
{{ fetch("< fresh") }}
#endif

    // Queries, keys and values start on different subgroups.
    if thread < {{together}} * HEAD_THREADS {
        let piece = query(token * HEADS + first_head + thread / HEAD_THREADS, token, thread % HEAD_THREADS);
        let kept = f32(thread % HEAD_THREADS < PIECES);
        queries[thread] = Piece(piece.low * kept, piece.high * kept);
    }
    cache_window((thread + THREADS / 2) % THREADS, token, key_head, id.y, true);
    cache_window(THREADS - 1 - (thread + THREADS / 4) % THREADS, token, key_head, id.y, false);
    storageBarrier();
    workgroupBarrier();

#for group in range(sets)
    var top{{group}} = Heads(LOWEST);
    var weight{{group}} = Heads();
#endfor
#for head in range(together)
    var sum{{head}} = Piece();
#endfor
#if deep
    for (var start = id.y * CHUNK; start < count; start += SPLITS * CHUNK) {
{{ locate("start") }}
{{ fetch(none) }}
        // Keeps compilers from moving each load down to its use.
        workgroupBarrier();
#else
    {
        let start = id.y * CHUNK;
{{ fetch(">= fresh") }}
#endif
        let entry = thread / 4;
        let seen = start + entry < count;
#for group in range(sets)
        var dots{{group}} = Heads();
#endfor
#for head in range(together)
        var dot{{head}} = 0.0;
#endfor
#for i in range(key_loads)
  #for head in range(together)
        dot{{head}} = dot_piece(unpack(key{{i}}), queries[{{head}} * HEAD_THREADS + {{4 * i}} + thread % 4], dot{{head}});
  #endfor
#endfor
#for head in range(together)
        {{ of("dots", head) | trim }} = dot{{head}};
#endfor

#for group in range(sets)
        {{ team_sum("dots" ~ group, 4) }}
        let raised{{group}} = max(top{{group}}, all_max(thread, dots{{group}} * {{scale}}));
        let below{{group}} = fma(dots{{group}}, Heads({{scale}}), -raised{{group}});
        var own{{group}} = Heads();
  #for head in range(group * width, [together, (group + 1) * width] | min)
        {{ of("own", head) | trim }} = select(0.0, bounded_exp({{ of("below", head) | trim }}), seen);
  #endfor
        let fade{{group}} = exp(max(top{{group}} - raised{{group}}, Heads(-87.0)));
        top{{group}} = raised{{group}};
        weight{{group}} = fma(weight{{group}}, fade{{group}}, own{{group}});
        if thread % 4 == 0 { chunk_weights[{{group}} * CHUNK + entry] = own{{group}}; }
#endfor
#for head in range(together)
        sum{{head}} = Piece(sum{{head}}.low * {{ of("fade", head) | trim }}, sum{{head}}.high * {{ of("fade", head) | trim }});
#endfor
        workgroupBarrier();

#for i in range(value_loads)
        if {{"true" if (i + 1) * shares <= chunk_size else i * shares ~ " + thread / PIECES < CHUNK"}} {
            let value = unpack(value{{i}});
  #for group in range(sets)
            let weights{{group}} = chunk_weights[{{group}} * CHUNK + value_entry(thread, {{i}})];
  #endfor
  #for head in range(together)
            let share{{head}} = vec4({{ of("weights", head) | trim }});
            sum{{head}} = Piece(fma(share{{head}}, value.low, sum{{head}}.low), fma(share{{head}}, value.high, sum{{head}}.high));
  #endfor
        }
#endfor
    }

#for group in range(sets)
    // Each entry was counted by its four threads.
    weight{{group}} = all_sum(thread, weight{{group}}) * 0.25;
#endfor
    // A loop, with the next head moved into the first one's registers, keeps the code short.
    for (var i = 0u; i < {{together}}{{" && first_head + i < HEADS" if together > 1 else ""}}; i++) {
        let head = first_head + i;
        let sum = sum_shares(thread, sum0);
        let weights = vec2({{ of("top", 0) | trim }}, {{ of("weight", 0) | trim }});
        let partial = (token * HEADS + head) * SPLITS + id.y;
        if has_component(thread) {
            if split_count(position) == 1 {
                store_result(token, head, thread / SHARERS, sum, weights.x, weights.y);
            } else {
                partial_sums[partial * SIZE + thread / SHARERS] = sum;
                if thread == 0 { partial_weights[partial] = weights; }
            }
        }
#for head in range(together - 1)
        sum{{head}} = sum{{head + 1}};
        {{ of("top", head) | trim }} = {{ of("top", head + 1) | trim }};
        {{ of("weight", head) | trim }} = {{ of("weight", head + 1) | trim }};
#endfor
    }
}
