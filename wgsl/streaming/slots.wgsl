// Gives a layer's groups their slots. If an expert is absent, the other groups still run, and everything after them is
// halted until the host has read it and queues the layer again. Then only its groups run.

struct Row { slots: array<u32, {{experts}}>, layer: u32 }

struct Halt {
    // For all kernels but the experts' products: the layer that missed, plus one.
    layer: u32,
    // For those: whether that was an earlier layer than their own.
    @align(256) earlier: u32,
    // Per pair of that layer, whether its expert was absent.
    waiting: array<u32, MAX_WINDOW * TOP_K>,
}

var<storage, read> row: Row;
var<storage, read_write> halt: Halt;
var<storage, read_write> admitted: array<Group>; // [tokens][TOP_K]

fn admit(pair: u32, routed: Group, resumes: bool) {
    var group = routed;
    let slot = row.slots[min(group.expert, {{experts - 1}})];
    let is_absent = slot == 0xffffffff;
    if is_absent { halt.layer = row.layer + 1; }
    if is_absent || (resumes && halt.waiting[pair] == 0) { group.count = 0; }
    halt.waiting[pair] = u32(is_absent);
    group.slot = select(slot, 0, is_absent);
    admitted[pair] = group;
}
