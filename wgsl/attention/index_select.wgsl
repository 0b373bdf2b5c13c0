// Lists a token's (x) best blocks in ascending order. Ties go to the lower block.
#include "lib/window.wgsl"
#include "lib/radix.wgsl"
#include "attention/index.wgsl"

const BLOCKS = {{blocks}}u;

var<storage, read> scores: array<u32>; // see `score_at`; the bits of floats that are not negative
var<storage, read_write> selection: array<u32>; // [tokens][BLOCKS]

fn key_of(token: u32, block: u32) -> u32 { return ~(scores[score_at(token, block)] << 1); }

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let count = complete_blocks(id.x);
    if count <= BLOCKS { return; }

    var search = begin_search(thread, BLOCKS);
    while search.low != search.high && search.need < search.inside {
        for (var first = thread; first < count; first += 8 * 256) {
#for i in range(8)
            let key{{i}} = key_of(id.x, min(first + {{256 * i}}, count - 1));
#endfor
#for i in range(8)
            tally(search, key{{i}}, u32(first + {{256 * i}} < count));
#endfor
        }
        search = narrow(thread, search, 0.0);
    }

    // Each thread lists a run of blocks: all that beat the cutoff, and the first `search.need` within its range.
    let run = (count + 255) / 256;
    let end = min(thread * run + run, count);
    var better = 0u;
    var tied = 0u;
    for (var block = thread * run; block < end; block++) {
        better += u32(key_of(id.x, block) < search.low);
        tied += u32(is_inside(search, key_of(id.x, block)));
    }
    tied = scan(thread, tied).x;
    var place = id.x * BLOCKS + scan(thread, better).x + min(tied, search.need);
    for (var block = thread * run; block < end; block++) {
        let key = key_of(id.x, block);
        if key < search.low || (is_inside(search, key) && tied < search.need) {
            selection[place] = block;
            place++;
        }
        tied += u32(is_inside(search, key));
    }
}
