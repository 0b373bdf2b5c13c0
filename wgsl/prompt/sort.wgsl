// Sorts a chunk's pairs by expert, and cuts each expert's into spans. One workgroup does it all.
// The order within an expert varies from run to run, and no result depends on it.
#include "lib/window.wgsl"
#include "lib/radix.wgsl"
#include "prompt/pair.wgsl"
#include "prompt/span.wgsl"

const EXPERTS = {{experts}}u;
const SIDE = {{side}}u;
// The most in a span.
const INPUTS = {{inputs}}u;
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
        if first + {{256 * i}} < total {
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
fn main(@builtin(local_invocation_index) thread: u32) {
    let total = window.count * {{top_k}};
#for i in range(held)
    atomicStore(&counts[{{256 * i}} + thread], 0u);
#endfor
    workgroupBarrier();
{{ count_pairs(false) }}
    workgroupBarrier();

    var taken = 0u;
    var listed = 0u;
    for (var first = 0u; first < EXPERTS; first += 256) {
        let expert = first + thread;
        let count = atomicLoad(&counts[expert]);
        let start = scan(thread, (count + SIDE - 1) / SIDE * SIDE);
        let span = scan(thread, (count + INPUTS - 1) / INPUTS);
        atomicStore(&counts[expert], taken + start.x);
        for (var done = 0u; done < count; done += INPUTS) {
            spans[listed + span.x + done / INPUTS] = Span(expert, taken + start.x + done, min(count - done, INPUTS));
        }
        taken += start.y;
        listed += span.y;
    }
    for (var span = listed + thread; span < total / INPUTS + min(total, EXPERTS); span += 256) { spans[span] = Span(); }
    workgroupBarrier();
{{ count_pairs(true) }}
}
