// Gives a layer's groups their slots, a thread per pair. If an expert is absent, the other groups still run, and
// everything after them is halted until the host has read it and queues the layer again. Then only its groups run.
#include "lib/window.wgsl"
#include "moe/group.wgsl"

const ABSENT = 0xffffffffu;

struct Row { slots: array<u32, {{experts}}>, layer: u32 }

struct Halt {
    // For all kernels but the experts' products: the layer that missed, plus one.
    layer: u32,
    // For those: whether that was an earlier layer than their own.
    @align(256) earlier: u32,
    // Per pair of that layer, whether its expert was absent.
    waiting: array<u32, MAX_WINDOW * TOP_K>,
}

var<storage, read> routed: array<Group>; // [tokens][TOP_K]
var<storage, read> row: Row;
var<storage, read_write> halt: Halt;
var<storage, read_write> groups: array<Group>; // [tokens][TOP_K]

@compute @workgroup_size(MAX_WINDOW * TOP_K)
fn main(@builtin(local_invocation_index) pair: u32) {
    let works = pair < window.count * TOP_K;
    var group = routed[select(0, pair, works)];
    let slot = row.slots[min(group.expert, {{experts - 1}})];
    let halted = halt.layer;
    let resumes = halted == row.layer + 1;
    let is_idle = halted != 0 && !resumes;
    storageBarrier();
    if pair == 0 {
        halt.earlier = u32(is_idle);
        if resumes { halt.layer = 0; }
    }
    storageBarrier();
    if is_idle || !works { return; }

    if slot == ABSENT { halt.layer = row.layer + 1; }
    if slot == ABSENT || (resumes && halt.waiting[pair] == 0) { group.count = 0; }
    halt.waiting[pair] = u32(slot == ABSENT);
    group.slot = select(slot, 0, slot == ABSENT);
    groups[pair] = group;
}
