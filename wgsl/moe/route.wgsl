// Routes a window, and then groups its pairs by expert, a thread per pair.
#include "lib/math.wgsl"
#include "lib/window.wgsl"
#include "moe/group.wgsl"
#set kept = tokens
#set span = 128
#include "moe/choose.wgsl"
#if admits is defined
  #include "streaming/slots.wgsl"
#endif

var<storage, read_write> groups: array<Group>; // [tokens][TOP_K]
// Per expert: a bit for each token that chose it, and a nibble for its rank there. Their order does not matter.
var<workgroup> choosers: array<atomic<u32>, EXPERTS>;
var<workgroup> ranks: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size({{128 * tokens}})
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var first = 0u; first < window.count; first += ROUTED) {
        choose(thread, first, min(window.count - first, ROUTED));
    }
    let works = thread < window.count * TOP_K;
#if group_size > 1
    if works {
        atomicStore(&choosers[chosen[thread]], 0u);
        atomicStore(&ranks[chosen[thread]], 0u);
    }
#endif
    var group = lone_group(thread, 0, window.count);

#if group_size > 1
    let token = thread / TOP_K;
    if works {
        atomicOr(&choosers[group.expert], 1u << token);
        atomicOr(&ranks[group.expert], (thread % TOP_K) << (4 * token));
    }
    workgroupBarrier();
    if !works { return; }
    let all = atomicLoad(&choosers[group.expert]);
    var later = all & (0xfffffffeu << token);
    for (; later != 0 && group.count < {{group_size}}; later &= later - 1) {
        let other = firstTrailingBit(later);
        let pair = other * TOP_K + ((atomicLoad(&ranks[group.expert]) >> (4 * other)) & 15);
        let change = (pair ^ thread) << (group.count % 4 * 8);
        group.members ^= select(vec2(change, 0), vec2(0, change), group.count >= 4);
        group.count++;
    }
    if countOneBits(all & ((1u << token) - 1)) % {{group_size}} != 0 { group.count = 0; }
#endif
    if works { groups[thread] = group; }
#if admits is defined
    if works { admit(thread, group, false); }
#endif
}
