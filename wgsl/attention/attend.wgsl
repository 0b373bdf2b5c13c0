// Attention of `together` heads (x) over one split (y) of a token's (z) entries, a chunk at a time, with an online
// softmax. A thread takes entries in pairs, half a chunk apart. At depth, it asks for the next chunk's keys once it
// has used this one's, and likewise its values, or the whole device would read and compute by turns.
#from "attention/heads.wgsl" import pieces
#from "lib/reduce.wgsl" import team_max, team_sum
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}
#include "attention/reach.wgsl"
#include "attention/result.wgsl"
#include "attention/splits.wgsl"

#set pairs = chunk_entries // 2
// To score a pair, eight threads each take every eighth piece.
#set key_loads = (size // 8 + 7) // 8
// To sum values, a thread takes four numbers of every SHARES-th pair.
#set shares = [8 * pairs // (size // 4), pairs] | min
#set value_loads = (pairs + shares - 1) // shares
// Halves of a thread's sums that workgroup memory holds at once.
#set held = [together, 2] | max
const CHUNK = {{chunk_entries}}u;
const PAIRS = {{pairs}}u;
const THREADS = 8 * PAIRS;
const QUADS = SIZE / 4;
const SHARES = {{shares}}u;
const STRIDE = CHUNK * {{"SPLITS" if deep else 1}};
#include "attention/begin.wgsl"

var<storage, read_write> partial_sums: array<vec2<f32>>; // [tokens][HEADS][SPLITS][SIZE / 2]
var<storage, read_write> partial_weights: array<vec2<f32>>; // [tokens][HEADS][SPLITS]: top score, weight

// [head][eighth][pair]: parts of scores. The first eighth then takes the weights.
var<workgroup> sums: array<vec2<f32>, {{held}} * THREADS>;
var<workgroup> fades: array<f32, {{together}}>;
var<workgroup> totals: array<vec2<f32>, {{together}}>; // top score, weight

fn piece_of(thread: u32, i: u32) -> u32 { return min(thread / PAIRS + 8 * i, PIECES - 1); }
fn pair_of(thread: u32, i: u32) -> u32 { return min(thread / QUADS + i * SHARES, PAIRS - 1); }

// Loads that a later turn of a loop uses must be unconditional, or a compiler waits for them at once.
#macro load_keys(declare)
  #for side in range(2)
    #for i in range(key_loads)
    {{declare}} key{{i}}_{{side}} = keys[located[thread % PAIRS + {{side}} * PAIRS].x + piece_of(thread, {{i}}) * PAGE];
    #endfor
  #endfor
#endmacro

#macro load_values(declare)
  #for side in range(2)
    #for i in range(value_loads)
    {{declare}} value{{i}}_{{side}} = values[2 * located[pair_of(thread, {{i}}) + {{side}} * PAIRS].y + thread % QUADS];
    #endfor
  #endfor
#endmacro

// Turns a head's scores into weights. `total` is the top score so far, and this lane's part of the weight.
fn weigh(thread: u32, filled: u32, total: vec2<f32>) -> vec2<f32> {
    let lane = thread % {{subgroup}};
    let at = thread / {{subgroup}} * THREADS + lane;
    var top = total.x;
#for pair in range(0, pairs, subgroup)
    let seen{{pair}} = vec2(lane + {{pair}}) + vec2(0, PAIRS) < vec2(filled);
    let dots{{pair}} = sums[at + {{pair}}]{% for part in range(1, [size // 8, 8] | min) %} + sums[at + {{pair + part * pairs}}]{% endfor %};
    let scores{{pair}} = select(vec2(LOWEST), dots{{pair}} * {{scale}}, seen{{pair}});
    top = max(top, max(scores{{pair}}.x, scores{{pair}}.y));
#endfor
    {{ team_max("top", subgroup) }}
    let fade = bounded_exp(total.x - top);
    if lane == 0 { fades[thread / {{subgroup}}] = fade; }
    var weight = total.y;
#for pair in range(0, pairs, subgroup)
    let weights{{pair}} = select(vec2(0.0), vec2(bounded_exp(scores{{pair}}.x - top), bounded_exp(scores{{pair}}.y - top)), seen{{pair}});
    sums[at + {{pair}}] = weights{{pair}};
    weight = fma(weight, {{"1.0" if pair else "fade"}}, weights{{pair}}.x + weights{{pair}}.y);
#endfor
    return vec2(top, weight);
}

// Sums the shares of the halves from `first` on, which are in `sums`.
fn finish(thread: u32, id: vec3<u32>, first: u32) {
    for (var item = thread; item < {{held}} * QUADS; item += THREADS) {
        let at = item / QUADS * THREADS + item % QUADS;
        let sum = sums[at]{% for share in range(1, shares) %} + sums[at + {{share}} * QUADS]{% endfor %};
        let half = first + item / QUADS;
        let head = id.x * {{together}} + half / 2;
        let two = 2 * (item % QUADS) + half % 2;
        let total = totals[half / 2];
#if deep
        let partial = (id.z * HEADS + head) * SPLITS + id.y;
        partial_sums[partial * SIZE / 2 + two] = sum;
        if two == 0 { partial_weights[partial] = total; }
#else
        store_result(id.z, head, 2 * two, sum.x, total.x, total.y);
        store_result(id.z, head, 2 * two + 1, sum.y, total.x, total.y);
#endif
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let position = window.tokens[id.z].position;
    let count = entry_count(position);
    if is_deep(position) != {{"true" if deep else "false"}} || id.y * CHUNK >= count { return; }
    begin(thread, id);
#if deep
{{ load_keys("var") }}
{{ load_values("var") }}
#endif
    let weighs = thread < {{together * subgroup}};
    var total = vec2(LOWEST, 0.0);
#for head in range(together)
    var share{{head}} = vec4(0.0);
#endfor

    for (var start = id.y * CHUNK; start < count; start += STRIDE) {
#if not deep
{{ load_keys("var") }}
{{ load_values("var") }}
#endif
#for side in range(2) if not deep
  #for i in range(key_loads)
        key{{i}}_{{side}} = fresh_key(key{{i}}_{{side}}, thread % PAIRS + {{side}} * PAIRS, piece_of(thread, {{i}}));
  #endfor
  #for i in range(value_loads)
        value{{i}}_{{side}} = fresh_value(value{{i}}_{{side}}, pair_of(thread, {{i}}) + {{side}} * PAIRS, thread % QUADS);
  #endfor
#endfor
#for head in range(together)
        var dots{{head}} = vec2(0.0);
#endfor
#for i in range(key_loads)
        if {{"true" if 8 * i + 8 <= size // 8 else "thread / PAIRS + " ~ 8 * i ~ " < PIECES"}} {
            let first = unpack(key{{i}}_0);
            let second = unpack(key{{i}}_1);
  #for head in range(together)
            let query{{head}} = queries[{{head}} * HEAD_THREADS + thread / PAIRS + {{8 * i}}];
            dots{{head}} = vec2(dot_piece(first, query{{head}}, dots{{head}}.x), dot_piece(second, query{{head}}, dots{{head}}.y));
  #endfor
        }
#endfor
        workgroupBarrier();
#for head in range(together)
        sums[{{head}} * THREADS + thread] = dots{{head}};
#endfor
        if {{"true" if deep else "start + STRIDE < count"}} { locate(thread, id, start + STRIDE); }
        workgroupBarrier();
{{ load_keys("") if deep else "" }}
        if weighs { total = weigh(thread, count - start, total); }
        workgroupBarrier();

#for head in range(together)
        share{{head}} *= fades[{{head}}];
#endfor
#for i in range(value_loads)
        if {{"true" if (i + 1) * shares <= pairs else "thread / QUADS + " ~ i * shares ~ " < PAIRS"}} {
            let both = unpack(vec4(value{{i}}_0, value{{i}}_1));
  #for head in range(together)
            let weights{{head}} = sums[{{head}} * THREADS + pair_of(thread, {{i}})];
            share{{head}} = fma(vec4(weights{{head}}.y), both.high, fma(vec4(weights{{head}}.x), both.low, share{{head}}));
  #endfor
        }
#endfor
{{ load_values("") if deep else "" }}
    }

    if weighs {
        {{ team_sum("total.y", subgroup) }}
        if thread % {{subgroup}} == 0 { totals[thread / {{subgroup}}] = total; }
    }
    for (var first = 0u; first < {{2 * together}}; first += {{held}}) {
        workgroupBarrier();
#for i in range(held)
  #set late = (i + held) % (2 * together)
        sums[{{i}} * THREADS + thread] = select(share{{i // 2}}.{{"zw" if i % 2 else "xy"}}, share{{late // 2}}.{{"zw" if late % 2 else "xy"}}, first != 0);
#endfor
        workgroupBarrier();
        finish(thread, id, first);
    }
}
