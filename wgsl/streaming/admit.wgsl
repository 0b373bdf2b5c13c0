// Admits a layer that an earlier submission routed, a thread per pair. It alone can end a halt.
#include "lib/window.wgsl"
#include "moe/group.wgsl"
#include "streaming/slots.wgsl"

var<storage, read> groups: array<Group>; // [tokens][TOP_K]

@compute @workgroup_size(MAX_WINDOW * TOP_K)
fn main(@builtin(local_invocation_index) pair: u32) {
    let works = pair < window.count * TOP_K;
    let group = groups[select(0, pair, works)];
    let resumes = halt.layer == row.layer + 1;
    let is_idle = halt.layer != 0 && !resumes;
    storageBarrier();
    if pair == 0 {
        halt.earlier = u32(is_idle);
        if resumes { halt.layer = 0; }
    }
    storageBarrier();
    if works && !is_idle { admit(pair, group, resumes); }
}
