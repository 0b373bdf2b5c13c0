// Copies one of a chunk's last tokens (y, counted from the end) into its sequence's ring, for later windows.
// Without a ring, it takes the last token alone.
#include "lib/window.wgsl"

var<storage, read> x: array<f32>; // [tokens][width]
var<storage, read_write> kept: array<f32>; // [sequence][position % ring][ring's width]

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= {{width}} { return; }
    let token = window.count - 1 - id.y;
#if ring
    let row = window.tokens[token].sequence * {{ring.length}} + window.tokens[token].position % {{ring.length}};
    kept[row * {{ring.width}} + {{ring.offset}} + id.x] = x[token * {{width}} + id.x];
#else
    kept[id.x] = x[token * {{width}} + id.x];
#endif
}
