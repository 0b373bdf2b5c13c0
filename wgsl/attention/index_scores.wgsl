// Scores a token's (y) complete blocks, four threads each.
#from "attention/heads.wgsl" import pieces, rotated
#from "lib/reduce.wgsl" import team_sum
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "attention/index.wgsl"
{{ pieces(size) }}

var<storage, read> q: array<vec4<f32>>; // [tokens][heads][size / 4]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> block_keys: array<vec4<u32>>; // [page][PIECES][PAGE_BLOCKS]
var<storage, read_write> scores: array<f32>; // see `score_at`
var<workgroup> queries: array<Piece, {{heads}} * HEAD_THREADS>; // zero past a head's last piece

{{ rotated("query", "q", size, q_norm, "angles", rope) }}

@compute @workgroup_size(1024)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let count = complete_blocks(id.y);
    if id.x * 256 >= count { return; }
    let block = id.x * 256 + thread / 4;
    let at = block_key_at(window.tokens[id.y].sequence, min(block, count - 1), 0);
#for piece in range(0, size // 8, 4)
    let key{{piece}} = block_keys[at + min({{piece}} + thread % 4, PIECES - 1) * PAGE_BLOCKS];
#endfor
    if thread < {{heads}} * HEAD_THREADS {
        let piece = query(id.y * {{heads}} + thread / HEAD_THREADS, id.y, thread % HEAD_THREADS);
        let kept = f32(thread % HEAD_THREADS < PIECES);
        queries[thread] = Piece(piece.low * kept, piece.high * kept);
    }
    workgroupBarrier();

    var score = 0.0;
#for head in range(heads)
    var dot{{head}} = 0.0;
  #for piece in range(0, size // 8, 4)
    dot{{head}} = dot_piece(unpack(key{{piece}}), queries[{{head}} * HEAD_THREADS + {{piece}} + thread % 4], dot{{head}});
  #endfor
    {{ team_sum("dot" ~ head, 4) }}
    score += max(dot{{head}}, 0.0);
#endfor
    if block < count && thread % 4 == 0 { scores[score_at(id.y, block)] = score; }
}
