// Selection by key, a byte a pass, for workgroups of 256 threads. Sums are integers, so their order is free.

var<workgroup> histogram: array<atomic<u32>, 256>;
var<workgroup> scan_parts: array<u32, {{256 // subgroup}}>;
var<workgroup> crossing: vec3<u32>;

// The sum over the threads before this one, and over all.
fn scan(thread: u32, own: u32) -> vec2<u32> {
    var upto = own;
#for distance in [1, 2, 4, 8, 16, 32] if distance < subgroup
    upto += select(0u, subgroupShuffleUp(upto, {{distance}}u), thread % {{subgroup}} >= {{distance}});
#endfor
    if thread % {{subgroup}} == {{subgroup - 1}} { scan_parts[thread / {{subgroup}}] = upto; }
    workgroupBarrier();
    var sums = vec2(upto - own, 0);
#for part in range(256 // subgroup)
    sums += scan_parts[{{part}}] * vec2(u32({{part}} < thread / {{subgroup}}), 1);
#endfor
    workgroupBarrier();
    return sums;
}

// Looks for the lowest key at which the weight of the keys up to it reaches a goal.
struct Search {
    // The key lies in low..=high; after four passes they are equal.
    low: u32,
    high: u32,
    // What the keys in that range must still contribute.
    need: u32,
    // What they weigh.
    inside: u32,
    shift: u32,
}

fn begin_search(thread: u32, goal: u32) -> Search {
    atomicStore(&histogram[thread], 0u);
    workgroupBarrier();
    return Search(0, 0xffffffff, goal, 0xffffffff, 24);
}

fn is_inside(search: Search, key: u32) -> bool { return key >= search.low && key <= search.high; }

fn tally(search: Search, key: u32, weight: u32) {
    if is_inside(search, key) && weight != 0 {
        atomicAdd(&histogram[(key >> search.shift) & 255], weight);
    }
}

// Ends a pass of tallies. The first adds `share` of the total weight to the goal.
fn narrow(thread: u32, search: Search, share: f32) -> Search {
    workgroupBarrier();
    let own = atomicExchange(&histogram[thread], 0u);
    let sums = scan(thread, own);
    let extra = select(0u, u32(ceil(share * f32(sums.y))), search.shift == 24);
    let need = min(max(search.need + extra, 1u), sums.y);
    // With no weight at all, thread 0 answers.
    if (sums.x < need || (need == 0 && thread == 0)) && need <= sums.x + own { crossing = vec3(thread, need - sums.x, own); }
    let found = workgroupUniformLoad(&crossing);
    let low = search.low | (found.x << search.shift);
    return Search(low, low | ((1u << search.shift) - 1), found.y, found.z, search.shift - 8);
}
