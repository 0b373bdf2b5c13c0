// Joins the splits of one head (x) of one token (y).
#from "attention/heads.wgsl" import pieces
#from "attention/shares.wgsl" import sum_shares
#from "lib/reduce.wgsl" import across_workgroup
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}
#include "attention/reach.wgsl"
#include "attention/result.wgsl"
#include "attention/splits.wgsl"
#set shares = [512 // (size // 8), 128] | min
{{ sum_shares(512, shares) }}

var<storage, read> partial_sums: array<Piece>; // [tokens][HEADS][SPLITS][PIECES]
var<storage, read> partial_weights: array<vec2<f32>>; // [tokens][HEADS][SPLITS]: top score, weight
var<workgroup> fades: array<f32, 512>;

{{ across_workgroup(512, "f32") }}

@compute @workgroup_size(512)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let splits = split_count(window.tokens[id.y].position);
    if splits == 1 { return; }
    let first = (id.y * HEADS + id.x) * SPLITS;
    let own = partial_weights[first + min(thread, splits - 1)];
#for start in range(0, splits, shares)
    let piece{{start}} = partial_sums[(first + min({{start}} + thread / PIECES, splits - 1)) * PIECES + thread % PIECES];
#endfor

    let top = all_max(thread, own.x);
    let fade = select(0.0, bounded_exp(own.x - top), thread < splits);
    fades[thread] = fade;
    let weight = all_sum(thread, fade * own.y);

    var sum = Piece();
#for start in range(0, splits, shares)
    let fade{{start}} = vec4(fades[min({{start}} + thread / PIECES, 511)]);
    sum = Piece(fma(fade{{start}}, piece{{start}}.low, sum.low), fma(fade{{start}}, piece{{start}}.high, sum.high));
#endfor
    let total = sum_shares(thread, sum);
    if has_component(thread) { store_result(id.y, id.x, thread / SHARERS, total, top, weight); }
}
