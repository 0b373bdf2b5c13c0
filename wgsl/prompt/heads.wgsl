// Norms and rotates a token's (y) heads. Queries are scaled for a softmax in base 2; keys and values are cached.
#from "attention/cells.wgsl" import cells
#from "attention/heads.wgsl" import pieces, rotated
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}

const HEADS = {{heads}}u;
const KEY_HEADS = {{key_heads}}u;

var<storage, read> q: array<vec4<f32>>; // [tokens][HEADS][2 × PIECES]
var<storage, read> k: array<vec4<f32>>; // [tokens][KEY_HEADS][2 × PIECES]
var<storage, read> v: array<Piece>; // [tokens][KEY_HEADS][PIECES]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> pages: array<u32>;
var<storage, read_write> queries: array<vec4<u32>>; // [tokens][HEADS][PIECES]
var<storage, read_write> keys: array<vec4<u32>>;
var<storage, read_write> values: array<vec4<u32>>;
{{ cells("cell", page, "0u" if reach.kind == "sliding" else none) }}
{{ rotated("query", "q", size, q_norm, "angles", rope) }}
{{ rotated("key", "k", size, k_norm, "angles", rope) }}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let piece = id.x % HEAD_THREADS;
    let head = id.x / HEAD_THREADS;
    if head < HEADS {
        const FACTOR = {{scale}} / log(2.0);
        let rotated = query(id.y * HEADS + head, id.y, piece);
        if piece < PIECES {
            queries[(id.y * HEADS + head) * PIECES + piece] = pack(Piece(rotated.low * FACTOR, rotated.high * FACTOR));
        }
    } else if head < HEADS + KEY_HEADS {
        let own = id.y * KEY_HEADS + head - HEADS;
        let rotated = key(own, id.y, piece);
        if piece < PIECES {
            let at = cell(window.tokens[id.y].sequence, head - HEADS, window.tokens[id.y].position);
            keys[at.x + piece * {{page}}] = pack(rotated);
            values[at.y + piece] = pack(v[own * PIECES + piece]);
        }
    }
}
