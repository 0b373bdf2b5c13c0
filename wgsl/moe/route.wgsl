// Routes a window, a subgroup per token, and then groups its pairs by expert, a thread per pair.
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "moe/group.wgsl"
#include "moe/choose.wgsl"

var<storage, read_write> groups: array<Group>; // [tokens][TOP_K]

@compute @workgroup_size({{threads}})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
    for (var token = thread / size; token < window.count; token += {{threads}} / size) {
        choose(token, thread, TOP_K);
    }
    workgroupBarrier();
    if thread >= window.count * TOP_K { return; }

    var group = lone_group(thread);
#if group_size > 1
    var earlier = 0u;
  #for token in range(tokens)
    var pair{{token}} = ABSENT;
    #for rank in range(top_k)
    pair{{token}} = select(pair{{token}}, {{token * top_k + rank}}u, chosen[{{token * top_k + rank}}] == group.expert);
    #endfor
    if pair{{token}} < thread {
        earlier++;
    } else if pair{{token}} != thread && pair{{token}} < window.count * TOP_K && group.count < {{group_size}} {
        let change = (pair{{token}} ^ thread) << (group.count % 4 * 8);
        group.members ^= select(vec2(change, 0), vec2(0, change), group.count >= 4);
        group.count++;
    }
  #endfor
    if earlier % {{group_size}} != 0 { group.count = 0; }
#endif
    groups[thread] = group;
}
