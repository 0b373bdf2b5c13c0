// Attention of several heads over a split's chunks, with an online softmax. Every number that is read, from the cache
// or from workgroup memory, serves several products.
#from "attention/shares.wgsl" import sum_shares
#from "lib/reduce.wgsl" import team_sum
#from "linear/dot.wgsl" import steps
const CHUNK = {{chunks.deep}}u;
const THREADS = CHUNK;
#include "attention/begin.wgsl"

#set sets = (together + 3) // 4
{{ sum_shares(chunks.deep, chunks.deep // (size // 8)) }}
{{ steps() }}
var<workgroup> chunk_weights: array<vec4<f32>, {{sets}} * CHUNK>; // [head / 4][entry]
// Each head's top score so far, as an integer that sorts alike.
var<workgroup> tops: array<atomic<i32>, {{together}}>;
var<workgroup> fades: array<f32, {{together}}>;

// The window's keys and values are read back from the cache.
fn keep_fresh(thread: u32, packed: vec4<u32>, of_key: bool) {}
fn note_position(entry: u32, id: vec3<u32>, position: u32) {}

// Its own inverse.
fn sortable(bits: i32) -> i32 { return bits ^ ((bits >> 31) & 0x7fffffff); }
fn top_of(head: u32) -> f32 { return bitcast<f32>(sortable(atomicLoad(&tops[head]))); }

// Fills `chunk_weights`. Four threads share four entries, and each ends up with the scores of one.
fn weigh(thread: u32, filled: u32) {
    let lane = thread % 4;
    let first = thread / 32 * 32 + thread / 4 % 8;
#for e in range(4)
    let at{{e}} = chunk_cells[first + {{8 * e}}];
  #for head in range(together)
    var dot{{e}}_{{head}} = 0.0;
  #endfor
#endfor
    for (var piece = lane; piece < HEAD_THREADS && first < filled; piece += 4) {
#for e in range(4)
        let packed{{e}} = key_piece(at{{e}}, piece);
#endfor
#for e in range(4)
        let key{{e}} = unpack(packed{{e}});
#endfor
#for head in range(together)
        let query{{head}} = queries[{{head}} * HEAD_THREADS + piece];
  #for e in range(4)
        dot{{e}}_{{head}} = dot_piece(key{{e}}, query{{head}}, dot{{e}}_{{head}});
  #endfor
#endfor
    }

    let entry = first + 8 * lane;
#for head in range(together)
    let dot{{head}} = trade(trade(dot0_{{head}}, dot1_{{head}}, lane % 2 == 1, 1), trade(dot2_{{head}}, dot3_{{head}}, lane % 2 == 1, 1), lane >= 2, 2);
    let top{{head}} = subgroupMax(sortable(bitcast<i32>(select(LOWEST, dot{{head}} * {{scale}}, entry < filled))));
#endfor
    if thread % {{subgroup}} == 0 {
#for head in range(together)
        atomicMax(&tops[{{head}}], top{{head}});
#endfor
    }
    workgroupBarrier();
#for group in range(sets)
    let weights{{group}} = vec4(
  #for head in range(4 * group, 4 * group + 4)
        {{"bounded_exp(fma(dot" ~ head ~ ", " ~ scale ~ ", -top_of(" ~ head ~ ")))" if head < together else "0.0"}},
  #endfor
    );
    chunk_weights[{{group}} * CHUNK + entry] = select(vec4(0.0), weights{{group}}, entry < filled);
#endfor
    workgroupBarrier();
}

fn keep(thread: u32, partial: u32, sum: f32, continues: bool, head: u32) {
    if !has_component(thread) { return; }
    let at = partial * SIZE + thread / SHARERS;
    var total = sum;
    if continues { total = fma(partial_sums[at], fades[head], sum); }
    partial_sums[at] = total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let position = window.tokens[id.z].position;
    if id.y >= split_count(position) || !is_deep(position) { return; }
    if thread < {{together}} { atomicStore(&tops[thread], sortable(bitcast<i32>(f32(LOWEST)))); }
    begin(thread, id);
    if meets_window(id) { storageBarrier(); }

    let count = entry_count(position);
    for (var start = id.y * CHUNK; start < count; start += SPLITS * CHUNK) {
        let continues = start >= SPLITS * CHUNK;
        if continues {
            locate(thread, id, start);
            workgroupBarrier();
        }
        let filled = min(count - start, CHUNK);
        weigh(thread, filled);

#for head in range(together)
        var share{{head}} = Piece();
#endfor
        for (var entry = thread / PIECES; entry < filled; entry += 4 * SHARES) {
#for i in range(4)
            let entry{{i}} = min(entry + {{i}} * SHARES, CHUNK - 1);
            let packed{{i}} = values[chunk_cells[entry{{i}}].y + thread % PIECES];
#endfor
#for i in range(4)
            let value{{i}} = unpack(packed{{i}});
  #for group in range(sets)
            let weights{{i}}_{{group}} = select(vec4(0.0), chunk_weights[{{group}} * CHUNK + entry{{i}}], CHUNK % (4 * SHARES) == 0 || entry + {{i}} * SHARES < CHUNK);
  #endfor
  #for head in range(together)
            share{{head}} = add_scaled(share{{head}}, weights{{i}}_{{head // 4}}[{{head % 4}}], value{{i}});
  #endfor
#endfor
        }

        // The totals so far wait in the split's output, so that they take no registers while keys are scored.
        let first = (id.z * HEADS + id.x * {{together}}) * SPLITS + id.y;
        // 32 threads on each head.
        let teller = min(thread / 32, {{together - 1}});
        var weight = 0.0;
        for (var entry = thread % {{subgroup}}; entry < CHUNK; entry += {{subgroup}}) {
            weight += chunk_weights[teller / 4 * CHUNK + entry][teller % 4];
        }
        {{ team_sum("weight", subgroup) }}
        if thread == 32 * teller {
            var earlier = vec2(LOWEST, 0.0);
            if continues { earlier = partial_weights[first + teller * SPLITS]; }
            fades[teller] = bounded_exp(earlier.x - top_of(teller));
            partial_weights[first + teller * SPLITS] = vec2(top_of(teller), fma(earlier.y, fades[teller], weight));
        }
#for head in range(together)
        keep(thread, first + {{head}} * SPLITS, sum_shares(thread, share{{head}}), continues, {{head}});
#endfor
    }
}
