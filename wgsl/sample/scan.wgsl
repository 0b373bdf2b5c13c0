// Sums up one block (x) of a token's (y) logits.
#include "sample/draw.wgsl"

var<storage, read_write> blocks: array<Block>; // [tokens][BLOCKS]

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = window.tokens[id.y];
    var own = vec4(LOWEST, 0.0, 0.0, 0.0);
#for i in range(4)
    let id{{i}} = id.x * BLOCK + {{256 * i}} + thread;
    let logit{{i}} = logits[id.y * VOCABULARY + min(id{{i}}, VOCABULARY - 1)];
    own = max(own, vec4(logit{{i}}, f32(!is_finite(logit{{i}})), 0.0, 0.0));
#endfor
    let highest = all_max(thread, own);

    var mass = 0.0;
    var best = Draw(LOWEST, 0);
#for i in range(4)
    if id{{i}} < VOCABULARY {
        let distance = distance_to(highest.x, logit{{i}}, token);
        mass += exp(-distance);
        best = better(best, draw(id{{i}}, distance, token));
    }
#endfor
    let block = Block(highest.x, all_sum(thread, vec4(mass)).x, all_best(thread, best), highest.y);
    if thread == 0 { blocks[id.y * BLOCKS + id.x] = block; }
}
