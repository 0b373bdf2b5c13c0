// A sliding layer's ring is too short for a chunk, which therefore works in a longer one. This copies a position
// (y, counted backwards) into that before the chunk, or back after it.
#from "attention/cells.wgsl" import cells
#include "lib/window.wgsl"

const KEY_HEADS = {{key_heads}}u;
const PIECES = {{size // 8}}u;

var<storage, read_write> ring_keys: array<vec4<u32>>;
var<storage, read_write> ring_values: array<vec4<u32>>;
var<storage, read_write> keys: array<vec4<u32>>;
var<storage, read_write> values: array<vec4<u32>>;
{{ cells("ring_cell", ring, "sequence") }}
{{ cells("cell", page, "0u") }}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= KEY_HEADS * PIECES { return; }
    let first = window.tokens[0];
    let position = first.position{{" + window.count" if back else ""}} - 1 - id.y;
    let piece = id.x % PIECES;
    let short = ring_cell(first.sequence, id.x / PIECES, position) + piece * vec2({{ring}}u, 1);
    let long = cell(first.sequence, id.x / PIECES, position) + piece * vec2({{page}}u, 1);
#if back
    ring_keys[short.x] = keys[long.x];
    ring_values[short.y] = values[long.y];
#else
    keys[long.x] = ring_keys[short.x];
    values[long.y] = ring_values[short.y];
#endif
}
