// Sorts a chunk's pairs by expert, and cuts each expert's into spans. Every workgroup (x) counts all the pairs, and
// places those of its share of the experts.
// The order within an expert varies from run to run, and no result depends on it.
#include "lib/window.wgsl"
#include "lib/radix.wgsl"
#include "prompt/pair.wgsl"
#include "prompt/span.wgsl"

const EXPERTS = {{experts}}u;
const SIDE = {{side}}u;
// The most in a span.
const INPUTS = {{inputs}}u;
const SHARES = {{shares}}u;
#set held = (experts + 255) // 256

var<storage, read> pairs: array<Pair>; // [pair]
var<storage, read_write> places: array<u32>; // [pair]
var<storage, read_write> members: array<u32>; // [place], a pair
var<storage, read_write> spans: array<Span>; // then empty ones, up to the most that the pairs could need
var<workgroup> counts: array<atomic<u32>, {{held * 256}}>;

// Adds each pair to its expert's count. With `records`, the count before is its place.
#macro count_pairs(records)
    for (var first = thread; first < total; first += 16 * 256) {
  #for i in range(16)
        let expert{{i}} = pairs[min(first + {{256 * i}}, total - 1)].expert;
  #endfor
  #for i in range(16)
        if first + {{256 * i}} < total{{" && expert" ~ i ~ " % SHARES == id.x" if records else ""}} {
            let place = atomicAdd(&counts[expert{{i}}], 1u);
    #if records
            places[first + {{256 * i}}] = place;
            members[place] = first + {{256 * i}};
    #endif
        }
  #endfor
    }
#endmacro

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let total = window.count * {{top_k}};
#for i in range(held)
    atomicStore(&counts[{{256 * i}} + thread], 0u);
#endfor
    workgroupBarrier();
{{ count_pairs(false) }}
    workgroupBarrier();

    // Fragments of places in the high half, and spans in the low one.
    var taken = 0u;
    for (var first = 0u; first < EXPERTS; first += 256) {
        let expert = first + thread;
        let count = atomicLoad(&counts[expert]);
        let sums = taken + scan(thread, (count + SIDE - 1) / SIDE * 0x10000 + (count + INPUTS - 1) / INPUTS);
        let start = (sums.x >> 16) * SIDE;
        atomicStore(&counts[expert], start);
        for (var done = 0u; done < count && expert % SHARES == id.x; done += INPUTS) {
            spans[(sums.x & 0xffff) + done / INPUTS] = Span(expert, start + done, min(count - done, INPUTS));
        }
        taken = sums.y;
    }
    let most_spans = total / INPUTS + min(total, EXPERTS);
    for (var span = (taken & 0xffff) + id.x * 256 + thread; span < most_spans; span += SHARES * 256) { spans[span] = Span(); }
    workgroupBarrier();
{{ count_pairs(true) }}
}
