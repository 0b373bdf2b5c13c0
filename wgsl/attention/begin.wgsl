// How a workgroup starts on `together` heads that share a key head (x) and one token (z): it prepares their queries,
// finds its entries, and caches the window's keys and values. Other workgroups may write the same bits.
#from "attention/cells.wgsl" import cells
#from "attention/heads.wgsl" import rotated

const KEY_HEADS = {{key_heads}}u;
const PAGE = {{page}}u;
const TOKENS = {{tokens}}u;

var<storage, read> q: array<vec4<f32>>; // [tokens][HEADS][SIZE / 4]
var<storage, read> k: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> v: array<vec4<f32>>; // [tokens][KEY_HEADS][SIZE / 4]
var<storage, read> angles: array<vec4<f32>>; // [tokens][cos, sin][rotated / 4]
var<storage, read> pages: array<u32>; // [position / PAGE][MAX_SEQUENCES]
var<storage, read_write> keys: array<vec4<u32>>; // [page][KEY_HEADS][PIECES][PAGE]
var<storage, read_write> values: array<vec2<u32>>; // [page][KEY_HEADS][PAGE][SIZE / 4]

var<workgroup> queries: array<Piece, {{together}} * HEAD_THREADS>;
var<workgroup> located: array<vec2<u32>, CHUNK>; // each entry's cell

#if not deep
// The window's keys and values come from here, which spares a barrier on the cache. That would fence the whole device.
var<workgroup> fresh_keys: array<vec4<u32>, TOKENS * HEAD_THREADS>;
var<workgroup> fresh_values: array<vec2<u32>, TOKENS * HEAD_THREADS * 2>;
var<workgroup> fresh_tokens: array<u32, CHUNK>; // an entry's token there, or at least TOKENS

  #for name, element, width in [("key", "vec4<u32>", 1), ("value", "vec2<u32>", 2)]
fn fresh_{{name}}(cached: {{element}}, entry: u32, i: u32) -> {{element}} {
    let token = fresh_tokens[entry];
    return select(cached, fresh_{{name}}s[token % TOKENS * HEAD_THREADS * {{width}} + i], token < TOKENS);
}
  #endfor
#endif

{{ rotated("query", "q", size, q_norm, "angles", rope) }}
{{ rotated("key", "k", size, k_norm, "angles", rope) }}
{{ cells("cell", page, "sequence" if reach.kind == "sliding" else none) }}

fn key_head_of(id: vec3<u32>) -> u32 { return id.x * {{together}} / (HEADS / KEY_HEADS); }

// The last threads find the chunk from `start` on. Entries past the end stand on the last one.
fn locate(thread: u32, id: vec3<u32>, start: u32) {
    let entry = THREADS - 1 - thread;
    if entry >= CHUNK { return; }
    let token = window.tokens[id.z];
    let seen = entry_position(id.z, token.position, min(start + entry, entry_count(token.position) - 1));
    located[entry] = cell(token.sequence, key_head_of(id), seen);
#if not deep
    fresh_tokens[entry] = seen - (token.position - (id.z - token.first));
#endif
}

// Caches a piece of a key, or of a value, of a token up to the workgroup's own.
fn cache_window(thread: u32, id: vec3<u32>, of_key: bool) {
    let other = window.tokens[id.z].first + thread / HEAD_THREADS;
    if other > id.z { return; }
    let piece = thread % HEAD_THREADS;
    let head = other * KEY_HEADS + key_head_of(id);
    let at = cell(window.tokens[id.z].sequence, key_head_of(id), window.tokens[other].position);
    if of_key {
        let packed = pack(key(head, other, piece));
        {{"" if deep else "fresh_keys[thread] = packed;"}}
        if piece < PIECES { keys[at.x + piece * PAGE] = packed; }
    } else if piece < PIECES {
        let packed = pack(Piece(v[2 * (head * PIECES + piece)], v[2 * (head * PIECES + piece) + 1]));
#for half in ["xy", "zw"]
  #if not deep
        fresh_values[2 * thread + {{loop.index0}}] = packed.{{half}};
  #endif
        values[2 * (at.y + piece) + {{loop.index0}}] = packed.{{half}};
#endfor
    }
}

// The window's positions can only be among a token's last entries. Does this split hold any of those?
fn meets_window(id: vec3<u32>) -> bool {
    let last = entry_count(window.tokens[id.z].position) - 1;
    return last % STRIDE / CHUNK == id.y || (last - min(last, id.z - window.tokens[id.z].first)) % STRIDE / CHUNK == id.y;
}

// Also locates the first chunk. Each of the four jobs starts on other subgroups, as far as there are enough.
fn begin(thread: u32, id: vec3<u32>) {
    if thread < {{together}} * HEAD_THREADS {
        queries[thread] = query(id.z * HEADS + id.x * {{together}} + thread / HEAD_THREADS, id.z, thread % HEAD_THREADS);
    }
    locate(thread, id, id.y * CHUNK);
    if meets_window(id) {
        cache_window((thread + THREADS / 2) % THREADS, id, true);
        cache_window((thread + THREADS * 3 / 8) % THREADS, id, false);
        {{"storageBarrier();" if deep else ""}}
    }
    workgroupBarrier();
}
