// Picks a token's (x) sample from its blocks. If top-k, top-p or min-p may exclude that one, it finds their
// cutoff and draws again, reading only the blocks that reach it, or a short list of the tokens that top-k can leave.
#include "sample/draw.wgsl"
#include "lib/radix.wgsl"

var<storage, read> blocks: array<Block>; // [tokens][BLOCKS]
var<storage, read_write> results: Results;
var<workgroup> live_blocks: array<u32, BLOCKS>;

const MOST_LISTED = 1024u;
var<workgroup> listed_ids: array<u32, MOST_LISTED>;
var<workgroup> listed_distances: array<f32, MOST_LISTED>;
var<workgroup> listed_count: atomic<u32>;
// The likeliest tokens, which are all in the list unless they are more than it holds.
var<private> listed = 0xffffffffu;

// The last key of a token that can be drawn.
const NEAR = 0xfffffffeu;

// Distances in fixed point.
fn key_of(distance: f32) -> u32 { return select(0xffffffff, u32(distance * (4294967296.0 / FAR)), distance < FAR); }

fn block_key(index: u32, top: f32, block: u32) -> u32 {
    return key_of(distance_to(top, blocks[index * BLOCKS + block].top, window.tokens[index]));
}

// Lists the blocks with a key up to `cutoff`, and counts them.
fn list_blocks(thread: u32, index: u32, top: f32, cutoff: u32) -> u32 {
    var count = 0u;
    for (var first = 0u; first < BLOCKS; first += 256) {
        let block = min(first + thread, BLOCKS - 1);
        let live = first + thread < BLOCKS && block_key(index, top, block) <= cutoff;
        let sums = scan(thread, u32(live));
        if live { live_blocks[count + sums.x] = block; }
        count += sums.y;
    }
    workgroupBarrier();
    return count;
}

// Runs the caller's statements with `id` and `distance` for each token with a key up to `cutoff`.
#macro each_token(cutoff)
    var count = 0u;
    if listed > MOST_LISTED { count = list_blocks(thread, index, top, {{cutoff}}); }
    for (var i = thread; i < listed && listed <= MOST_LISTED; i += 256) {
        let id = listed_ids[i];
        let distance = listed_distances[i];
        if key_of(distance) <= {{cutoff}} { {{ caller() }} }
    }
    for (var first = 0u; first < count; first += 4) {
  #for i in range(16)
        let id{{i}} = live_blocks[min(first + {{i // 4}}, count - 1)] * BLOCK + {{i % 4 * 256}} + thread;
        let logit{{i}} = logits[index * VOCABULARY + min(id{{i}}, VOCABULARY - 1)];
  #endfor
  #for i in range(16)
        {
            let id = id{{i}};
            let distance = distance_to(top, logit{{i}}, token);
            if first + {{i // 4}} < count && id < VOCABULARY && key_of(distance) <= {{cutoff}} { {{ caller() }} }
        }
  #endfor
    }
#endmacro

// Lists the tokens up to a key that the best tokens of `goal` blocks reach, and returns that key.
fn list_likeliest(thread: u32, index: u32, top: f32, goal: u32) -> u32 {
    let token = window.tokens[index];
    atomicStore(&listed_count, 0u);
    var search = begin_search(thread, goal);
    for (var round = 0; round < 2; round++) {
        for (var block = thread; block < BLOCKS; block += 256) { tally(search, block_key(index, top, block), 1); }
        search = narrow(thread, search, 0.0);
    }
    let bound = min(search.high, NEAR);
#call each_token("bound")
    let at = atomicAdd(&listed_count, 1u);
    if at < MOST_LISTED {
        listed_ids[at] = id;
        listed_distances[at] = distance;
    }
#endcall
    workgroupBarrier();
    listed = atomicLoad(&listed_count);
    return bound;
}

// The key at which the tokens up to `cutoff` number `goal`, or, if that is 0, hold `share` of their mass.
// Once that is known to lie above `enough`, any key between the two will do.
fn find_cutoff(thread: u32, index: u32, top: f32, mass: f32, cutoff: u32, goal: u32, share: f32, enough: u32) -> u32 {
    let token = window.tokens[index];
    var search = begin_search(thread, goal);
    for (var round = 0; round < 4 && search.low <= enough; round++) {
#call each_token("min(cutoff, search.high)")
        tally(search, key_of(distance), select(u32(fma(exp(-distance), 2147483648.0 / mass, 0.5)), 1u, goal != 0));
#endcall
        search = narrow(thread, search, share);
    }
    return search.low;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group.x;
    let token = window.tokens[index];
    var own = vec4(LOWEST, 0.0, 0.0, 0.0);
    for (var i = thread; i < BLOCKS; i += 256) {
        own = max(own, vec4(blocks[index * BLOCKS + i].top, blocks[index * BLOCKS + i].faults, 0.0, 0.0));
    }
    let highest = all_max(thread, own);
    let top = highest.x;

    var mass = 0.0;
    var best = Draw(LOWEST, 0);
    for (var i = thread; i < BLOCKS; i += 256) {
        let block = blocks[index * BLOCKS + i];
        let distance = distance_to(top, block.top, token);
        mass = fma(block.mass, exp(-distance), mass);
        best = better(best, Draw(block.best.score - distance, block.best.id));
    }
    best = all_best(thread, best);

    // The likeliest token passes every filter.
    let filtered = token.top_k != 0 || token.top_p < 1.0 || token.min_p > 0.0;
    if highest.y == 0.0 && filtered && logits[index * VOCABULARY + best.id] != top {
        let winner = key_of(distance_to(top, logits[index * VOCABULARY + best.id], token));
        var cutoff = NEAR;
        if token.top_k - 1 < BLOCKS { cutoff = list_likeliest(thread, index, top, token.top_k); }
        if token.top_k != 0 { cutoff = find_cutoff(thread, index, top, 1.0, cutoff, token.top_k, 0.0, NEAR); }
        if token.top_p < 1.0 { cutoff = find_cutoff(thread, index, top, all_sum(thread, vec4(mass)).x, cutoff, 0, token.top_p, winner); }
        if token.min_p > 0.0 { cutoff = min(cutoff, key_of(max(-log(token.min_p), 0.0))); }
        if winner > cutoff {
            best = Draw(LOWEST, 0);
#call each_token("cutoff")
            best = better(best, draw(id, distance, token));
#endcall
            best = all_best(thread, best);
        }
    }
    if thread == 0 {
        results.samples[index] = select(best.id, NOT_FINITE, highest.y != 0.0);
        if index == 0 { results.serial = window.serial; }
    }
}
