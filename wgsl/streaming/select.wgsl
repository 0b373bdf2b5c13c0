// Keeps a span (x) if its expert is in this wave, and gives it the wave's slot.
#include "prompt/span.wgsl"

const ABSENT = 0xffffffffu;

var<storage, read> spans: array<Span>; // with experts for slots
var<storage, read> slots: array<u32>; // [experts], a slot or ABSENT
var<storage, read_write> selected: array<Span>;

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) id: vec3<u32>) {
    var span = spans[id.x];
    span.slot = slots[span.slot];
    if span.slot == ABSENT { span = Span(); }
    selected[id.x] = span;
}
