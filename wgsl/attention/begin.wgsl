// How a workgroup starts on `together` heads that share a key head (x), one split (y) and one token (z): it prepares
// their queries, and caches the window's keys and values that it will read. Other workgroups may write the same bits.
// The kernel defines `keep_fresh` and `note_position`, and sees to it that it reads those keys and values safely.
#from "attention/cells.wgsl" import cells
#from "attention/heads.wgsl" import pieces, rotated
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}
#include "attention/reach.wgsl"
#include "attention/result.wgsl"
#include "attention/splits.wgsl"

const KEY_HEADS = {{key_heads}}u;
const PAGE = {{page}}u;

var<storage, read> q: array<vec4<f32>>; // [tokens][HEADS][SIZE / 4]
var<storage, read> k: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> v: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> pages: array<u32>; // [position / PAGE][MAX_SEQUENCES]
var<storage, read_write> keys: array<vec4<u32>>; // [page][KEY_HEADS][PIECES][PAGE]
var<storage, read_write> values: array<vec4<u32>>; // [page][KEY_HEADS][PAGE][PIECES]
var<storage, read_write> partial_sums: array<f32>; // [tokens][HEADS][SPLITS][SIZE]
var<storage, read_write> partial_weights: array<vec2<f32>>; // [tokens][HEADS][SPLITS]: top score, weight

var<workgroup> queries: array<Piece, {{together}} * HEAD_THREADS>; // zero past a head's last piece
var<workgroup> chunk_cells: array<vec2<u32>, CHUNK>;

{{ rotated("query", "q", size, q_norm, "angles", rope) }}
{{ rotated("key", "k", size, k_norm, "angles", rope) }}
{{ cells("cell", page, "sequence" if reach.kind == "sliding" else none) }}

fn key_head_of(id: vec3<u32>) -> u32 { return id.x * {{together}} / (HEADS / KEY_HEADS); }

// Caches a piece of a key, or of a value, of a token up to the workgroup's own.
fn cache_window(thread: u32, id: vec3<u32>, of_key: bool) {
    let other = window.tokens[id.z].first + thread / HEAD_THREADS;
    if other > id.z { return; }
    let position = window.tokens[other].position;
    let piece = thread % HEAD_THREADS;
    let head = other * KEY_HEADS + key_head_of(id);
    let at = cell(window.tokens[id.z].sequence, key_head_of(id), position);
    var packed: vec4<u32>;
    if of_key {
        packed = pack(key(head, other, piece));
        if piece < PIECES { keys[at.x + piece * PAGE] = packed; }
    } else if piece < PIECES {
        packed = pack(Piece(v[2 * (head * PIECES + piece)], v[2 * (head * PIECES + piece) + 1]));
        values[at.y + piece] = packed;
    }
    keep_fresh(thread, packed, of_key);
}

// The window's positions can only be among a token's last entries. Does this split hold any of those?
fn meets_window(id: vec3<u32>) -> bool {
    let last = entry_count(window.tokens[id.z].position) - 1;
    return last / CHUNK % SPLITS == id.y || (last - min(last, id.z - window.tokens[id.z].first)) / CHUNK % SPLITS == id.y;
}

// Fills `chunk_cells` for the chunk from `start` on. Entries past the end stand on the last one.
fn locate(entry: u32, id: vec3<u32>, start: u32) {
    let position = window.tokens[id.z].position;
    let seen = entry_position(id.z, position, min(start + entry, entry_count(position) - 1));
    chunk_cells[entry] = cell(window.tokens[id.z].sequence, key_head_of(id), seen);
    note_position(entry, id, seen);
}

// Also locates the first chunk. Each of the four jobs starts on other subgroups, as far as there are enough.
fn begin(thread: u32, id: vec3<u32>) {
    if thread < {{together}} * HEAD_THREADS {
        let piece = query(id.z * HEADS + id.x * {{together}} + thread / HEAD_THREADS, id.z, thread % HEAD_THREADS);
        let kept = f32(thread % HEAD_THREADS < PIECES);
        queries[thread] = Piece(piece.low * kept, piece.high * kept);
    }
    if meets_window(id) {
        cache_window((thread + THREADS / 2) % THREADS, id, true);
        cache_window((thread + THREADS * 3 / 4) % THREADS, id, false);
    }
    if THREADS - 1 - thread < CHUNK { locate(THREADS - 1 - thread, id, id.y * CHUNK); }
    workgroupBarrier();
}

fn key_piece(at: vec2<u32>, piece: u32) -> vec4<u32> { return keys[at.x + min(piece, PIECES - 1) * PAGE]; }

fn add_scaled(sum: Piece, weight: f32, value: Piece) -> Piece {
    return Piece(fma(vec4(weight), value.low, sum.low), fma(vec4(weight), value.high, sum.high));
}
