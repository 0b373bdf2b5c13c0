// Keeps a token's (x) raw indexer key, and caches its block's key if it completes one.
#from "attention/heads.wgsl" import pieces, rotated
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "attention/index.wgsl"
{{ pieces(size) }}

const QUADS = 2 * PIECES;
const RING = {{ring}}u;

var<storage, read> k: array<vec4<f32>>; // [tokens][QUADS]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4], at the block's start
var<storage, read_write> recent: array<vec4<f32>>; // [sequence][position % RING][QUADS]
var<storage, read_write> block_keys: array<vec4<u32>>; // [page][PIECES][PAGE_BLOCKS]
var<workgroup> mean: array<vec4<f32>, QUADS>;

{{ rotated("key", "mean", size, k_norm, "angles", rope) }}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = window.tokens[id.x];
    let ring = token.sequence * RING;
// A chunk would go round the ring while it is read, and fills it afterwards.
#if chunk is undefined
    if thread < QUADS { recent[(ring + token.position % RING) * QUADS + thread] = k[id.x * QUADS + thread]; }
#endif
    if (token.position + 1) % BLOCK != 0 { return; }

    if thread < QUADS {
        var sum = vec4(0.0);
        for (var back = 0u; back < BLOCK; back++) {
            if back <= id.x - token.first {
                sum += k[(id.x - back) * QUADS + thread];
            } else {
                sum += recent[(ring + (token.position - back) % RING) * QUADS + thread];
            }
        }
        mean[thread] = sum / f32(BLOCK);
    }
    workgroupBarrier();
    let piece = key(0, id.x, thread);
    if thread < PIECES { block_keys[block_key_at(token.sequence, token.position / BLOCK, thread)] = pack(piece); }
}
