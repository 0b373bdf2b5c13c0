// Scores a token's (y) complete blocks, a thread each.
#from "attention/heads.wgsl" import pieces, rotated
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "attention/index.wgsl"
{{ pieces(size) }}

var<storage, read> q: array<vec4<f32>>; // [tokens][heads][size / 4]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> block_keys: array<vec4<u32>>; // [page][PIECES][PAGE_BLOCKS]
var<storage, read_write> scores: array<f32>; // see `score_at`
var<workgroup> queries: array<Piece, {{heads}} * PIECES>;

{{ rotated("query", "q", size, q_norm, "angles", rope) }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if thread < {{heads}} * HEAD_THREADS {
        let piece = query(id.y * {{heads}} + thread / HEAD_THREADS, id.y, thread % HEAD_THREADS);
        if thread % HEAD_THREADS < PIECES { queries[thread / HEAD_THREADS * PIECES + thread % HEAD_THREADS] = piece; }
    }
    workgroupBarrier();
    let block = id.x * 256 + thread;
    if block >= complete_blocks(id.y) { return; }

    let at = block_key_at(window.tokens[id.y].sequence, block, 0);
#for head in range(heads)
    var dot{{head}} = 0.0;
#endfor
#for piece in range(size // 8)
    let key{{piece}} = unpack(block_keys[at + {{piece}} * PAGE_BLOCKS]);
  #for head in range(heads)
    dot{{head}} = dot_piece(key{{piece}}, queries[{{head}} * PIECES + {{piece}}], dot{{head}});
  #endfor
#endfor
    var score = 0.0;
#for head in range(heads)
    score += max(dot{{head}}, 0.0);
#endfor
    scores[score_at(id.y, block)] = score;
}
