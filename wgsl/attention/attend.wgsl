// Attention for `together` heads that share a key head (x), one split (y) and one token (z), with an online softmax.
// It first caches the window's keys and values that it will read; other workgroups may write the same bits.
#from "attention/heads.wgsl" import pieces, rotated
#from "lib/reduce.wgsl" import across_workgroup
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}
#include "attention/reach.wgsl"
#include "attention/result.wgsl"

const KEY_HEADS = {{key_heads}}u;
const PAGE = {{page}}u;
#set quads = (together + 3) // 4
// Loads that a thread has in flight.
#set batch = [16 if together == 1 else 4, size // 8] | min

var<storage, read> q: array<vec4<f32>>; // [tokens][HEADS][SIZE / 4]
var<storage, read> k: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> v: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> pages: array<u32>; // [position / PAGE][MAX_SEQUENCES]
var<storage, read_write> keys: array<vec4<u32>>; // [page][KEY_HEADS][PIECES][PAGE]
var<storage, read_write> values: array<vec4<u32>>; // [page][KEY_HEADS][PAGE][PIECES]
var<storage, read_write> partial_sums: array<f32>; // [tokens][HEADS][SPLITS][SIZE]
var<storage, read_write> partial_weights: array<vec2<f32>>; // [tokens][HEADS][SPLITS]: top score, weight

var<workgroup> queries: array<Piece, {{together}} * PIECES>;
var<workgroup> chunk_weights: array<vec4<f32>, {{quads}} * CHUNK>; // [head / 4][entry]
var<workgroup> chunk_values: array<u32, CHUNK>;

{{ across_workgroup(256) }}
{{ rotated("query", "q", size, q_norm, "angles", rope) }}
{{ rotated("key", "k", size, k_norm, "angles", rope) }}

// Where a position's first piece lies in `keys` (x) and `values` (y). A sliding layer has one page, a ring.
fn cell(sequence: u32, key_head: u32, position: u32) -> vec2<u32> {
    let page = {{"sequence" if reach.kind == "sliding" else "pages[position / PAGE * MAX_SEQUENCES + sequence]"}};
    return (page * KEY_HEADS + key_head) * PIECES * PAGE + position % PAGE * vec2(1, PIECES);
}

fn cache_window(thread: u32, token: u32, key_head: u32, split: u32) {
    let other = window.tokens[token].first + thread / HEAD_THREADS;
    if other > token { return; }
    let position = window.tokens[other].position;
#if reach.kind == "all"
    if position / CHUNK % SPLITS != split { return; }
#endif
    let piece = thread % HEAD_THREADS;
    let head = other * KEY_HEADS + key_head;
    let at = cell(window.tokens[token].sequence, key_head, position);
    let from_ = 2 * (head * PIECES + min(piece, PIECES - 1));
    let value = Piece(v[from_], v[from_ + 1]);
    let rotated = key(head, other, piece);
    if piece < PIECES {
        keys[at.x + piece * PAGE] = pack(rotated);
        values[at.y + piece] = pack(value);
    }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.z;
    let position = window.tokens[token].position;
    let sequence = window.tokens[token].sequence;
    if id.y >= split_count(position) { return; }
    let first_head = id.x * {{together}};
    let key_head = first_head / (HEADS / KEY_HEADS);

    // From the far end, so that other subgroups prepare the queries meanwhile.
    cache_window(255 - thread, token, key_head, id.y);
    if thread < {{together}} * HEAD_THREADS {
        let piece = query(token * HEADS + first_head + thread / HEAD_THREADS, token, thread % HEAD_THREADS);
        if thread % HEAD_THREADS < PIECES { queries[thread / HEAD_THREADS * PIECES + thread % HEAD_THREADS] = piece; }
    }
    storageBarrier();
    workgroupBarrier();

#for quad in range(quads)
    var top{{quad}} = vec4(LOWEST);
    var weight{{quad}} = vec4(0.0);
#endfor
#for head in range(together)
    var sum{{head}} = Piece();
#endfor
    let count = entry_count(position);
    for (var start = id.y * CHUNK; start < count; start += SPLITS * CHUNK) {
        // A thread scores an entry. Those past the end stand on the last one, with no weight.
        let filled = min(count - start, CHUNK);
        let at = cell(sequence, key_head, entry_position(token, position, start + min(thread, filled - 1)));
        chunk_values[thread] = at.y;
#for head in range(4 * quads)
        var score{{head}} = vec4(0.0);
#endfor
        if thread < filled {
#set run = 1 if (size // 8) % batch else batch
            for (var piece = 0u; piece < PIECES; piece += {{run}}) {
#for i in range(run)
                let key{{i}} = keys[at.x + (piece + {{i}}) * PAGE];
#endfor
#for i in range(run)
  #for head in range(together)
                score{{head}} = multiply_add(unpack(key{{i}}), queries[{{head}} * PIECES + piece + {{i}}], score{{head}});
  #endfor
#endfor
            }
        }

#for quad in range(quads)
        let dots{{quad}} = vec4({% for head in range(4 * quad, 4 * quad + 4) %}sum_of(score{{head}}), {% endfor %});
        let raised{{quad}} = max(top{{quad}}, all_max(thread, select(vec4(LOWEST), dots{{quad}} * {{scale}}, thread < filled)));
        let below{{quad}} = fma(dots{{quad}}, vec4({{scale}}), -raised{{quad}});
        let own{{quad}} = select(vec4(0.0), vec4({% for i in range(4) %}bounded_exp(below{{quad}}[{{i}}]), {% endfor %}), thread < filled);
        let fade{{quad}} = exp(max(top{{quad}} - raised{{quad}}, vec4(-87.0)));
        top{{quad}} = raised{{quad}};
        weight{{quad}} = fma(weight{{quad}}, fade{{quad}}, own{{quad}});
        chunk_weights[{{quad}} * CHUNK + thread] = own{{quad}};
#endfor
#for head in range(together)
        sum{{head}} = Piece(sum{{head}}.low * fade{{head // 4}}[{{head % 4}}], sum{{head}}.high * fade{{head // 4}}[{{head % 4}}]);
#endfor
        workgroupBarrier();

        for (var entry = thread / PIECES; entry < filled && thread < SHARES * PIECES; entry += {{batch}} * SHARES) {
#for i in range(batch)
            let entry{{i}} = min(entry + {{i}} * SHARES, CHUNK - 1);
            let value{{i}} = values[chunk_values[entry{{i}}] + thread % PIECES];
#endfor
#for i in range(batch)
            if entry + {{i}} * SHARES < filled {
                let value = unpack(value{{i}});
  #for head in range(together)
                let share{{head}} = vec4(chunk_weights[{{head // 4}} * CHUNK + entry{{i}}][{{head % 4}}]);
                sum{{head}} = Piece(fma(share{{head}}, value.low, sum{{head}}.low), fma(share{{head}}, value.high, sum{{head}}.high));
  #endfor
            }
#endfor
        }
        workgroupBarrier();
    }

#for quad in range(quads)
    weight{{quad}} = all_sum(thread, weight{{quad}});
#endfor
#for head in range(together)
    {
        let sum = sum_shares(thread, sum{{head}});
        let weights = vec2(top{{head // 4}}[{{head % 4}}], weight{{head // 4}}[{{head % 4}}]);
        let partial = (token * HEADS + first_head + {{head}}) * SPLITS + id.y;
        if thread < SIZE {
            if split_count(position) == 1 {
                store_result(token, first_head + {{head}}, thread, sum, weights.x, weights.y);
            } else {
                partial_sums[partial * SIZE + thread] = sum;
                if thread == 0 { partial_weights[partial] = weights; }
            }
        }
    }
#endfor
}
