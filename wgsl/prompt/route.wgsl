// Routes `tokens` tokens of a chunk (x).
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "moe/group.wgsl"
#include "prompt/pair.wgsl"
#set kept = tokens
#include "moe/choose.wgsl"

var<storage, read_write> pairs: array<Pair>; // [tokens][TOP_K]

@compute @workgroup_size({{32 * tokens}})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = id.x * {{tokens}};
    let count = min(window.count - first, {{tokens}});
    choose(thread, first, count);
    let group = lone_group(thread, first, count);
    if thread < count * TOP_K { pairs[first * TOP_K + thread] = Pair(group.expert, group.weight); }
}
