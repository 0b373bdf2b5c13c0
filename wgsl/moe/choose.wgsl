// Ranks experts, with `span` threads (32 or 128) on each token and the scores in their registers.
//
// The experts fall into 32 runs, each with a best score. No expert below the TOP_K-th best of those can be chosen,
// which leaves a few candidates; each of them then counts those that beat it.
#set span = span | default(32)
#set held = (experts + span - 1) // span
#set per_run = span // 32
// `chosen` keeps `kept` tokens. As many of them are routed at once as workgroup memory allows.
#set routed = kept if kept * top_k * held * per_run <= 2048 else kept // 2
const EXPERTS = {{experts}}u;
const ROUTED = {{routed}}u;
const CANDIDATES = TOP_K * {{held * per_run}};
const ABSENT = 0xffffffffu;
// Ranks that the bonus for resident experts leaves alone.
const PROTECTED = min(3u, TOP_K);

var<storage, read> scores: array<f32>; // [tokens][EXPERTS]
#if slot_map
var<storage, read> slots: array<u32>; // [EXPERTS], a slot or ABSENT
#endif

// A key, and the expert or run that has it.
alias Entry = vec2<u32>;
var<workgroup> leaders: array<u32, ROUTED * 32>;
var<workgroup> cutoffs: array<Entry, ROUTED>;
var<workgroup> candidate_counts: array<atomic<u32>, ROUTED>;
var<workgroup> candidates: array<Entry, ROUTED * CANDIDATES>;
var<workgroup> chosen: array<u32, {{kept}} * TOP_K>;

// Ties go to the lower index.
fn beats(a: Entry, b: Entry) -> bool { return a.x + u32(a.y < b.y) > b.x; }

// Sorts as the scores do, by their bits. NaN is 1, and 0 is for experts that do not exist.
fn rank_key(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(select(bits + 0x80000000, 0 - bits, bits >= 0x80000000), 1u, is_nan(score));
}

alias Keys = array<u32, {{held}}>;

// `token` counts from the first that is routed at once, and `expert` is the first of a thread's own.
#macro own_experts()
    let works = thread < count * {{span}};
    let token = min(thread / {{span}}, count - 1);
    let lane = thread % {{span}};
    let expert = lane * {{held}};
#endmacro

fn load_keys(thread: u32, first: u32, count: u32) -> Keys {
{{ own_experts() }}
    return Keys(
#for i in range(held)
  #if experts % span
        select(0u, rank_key(scores[(first + token) * EXPERTS + min(expert + {{i}}, EXPERTS - 1)]), expert + {{i}} < EXPERTS),
  #else
        rank_key(scores[(first + token) * EXPERTS + expert + {{i}}]),
  #endif
#endfor
    );
}

fn rank_all(thread: u32, first: u32, count: u32, keys: Keys) {
{{ own_experts() }}
    let run = lane / {{per_run}};
    var best = keys[0];
#for i in range(1, held)
    best = max(best, keys[{{i}}]);
#endfor
#for mask in [1, 2] if mask < per_run
    best = max(best, subgroupShuffleXor(best, {{mask}}u));
#endfor
    if works { leaders[token * 32 + run] = best; }
    atomicStore(&candidate_counts[token], 0u);
    workgroupBarrier();

    var above = 0u;
    for (var other = lane % {{per_run}} * 8; other < 32; other += {{8 * per_run}}) {
#for i in range(8)
        above += u32(beats(Entry(leaders[token * 32 + other + {{i}}], other + {{i}}), Entry(best, run)));
#endfor
    }
#for mask in [1, 2] if mask < per_run
    above += subgroupShuffleXor(above, {{mask}}u);
#endfor
    if works && above == TOP_K - 1 { cutoffs[token] = Entry(best, run); }
    workgroupBarrier();

    let cutoff = cutoffs[token];
    let least = select(0xffffffff, cutoff.x + u32(cutoff.y < run), works);
    var place = token * CANDIDATES + atomicAdd(&candidate_counts[token], 0u{% for i in range(held) %} + u32(keys[{{i}}] >= least){% endfor %});
#for i in range(held)
    if keys[{{i}}] >= least {
        candidates[place] = Entry(keys[{{i}}], expert + {{i}});
        place++;
    }
#endfor
    workgroupBarrier();

    // Four threads share a candidate.
    let found = atomicLoad(&candidate_counts[token]);
    for (var own = lane / 4; own < found && works; own += {{span // 4}}) {
        let entry = candidates[token * CANDIDATES + own];
        var rank = 0u;
        for (var other = lane % 4; other < found; other += 4) {
            rank += u32(beats(candidates[token * CANDIDATES + other], entry));
        }
        rank += subgroupShuffleXor(rank, 1u);
        rank += subgroupShuffleXor(rank, 2u);
        if rank < TOP_K { chosen[(first + token) % {{kept}} * TOP_K + rank] = entry.y; }
    }
    workgroupBarrier();
}

// Fills `chosen` for `count` tokens, at most ROUTED, from `first` on. The whole workgroup calls it.
fn choose(thread: u32, first: u32, count: u32) { choose_by(thread, first, count, load_keys(thread, first, count)); }

fn choose_by(thread: u32, first: u32, count: u32, keys: Keys) {
    rank_all(thread, first, count, keys);
#if bonus is not none
{{ own_experts() }}
    var boosted = keys;
  #for i in range(held)
    if expert + {{i}} < EXPERTS && slots[expert + {{i}}] != ABSENT {
        boosted[{{i}}] = rank_key(scores[(first + token) * EXPERTS + expert + {{i}}] + {{bonus}});
    }
  #endfor
    for (var rank = 0u; rank < PROTECTED; rank++) {
        let kept = chosen[(first + token) % {{kept}} * TOP_K + rank] - expert;
  #for i in range(held)
        boosted[{{i}}] = select(boosted[{{i}}], 0xfffffff0 - rank, kept == {{i}});
  #endfor
    }
    rank_all(thread, first, count, boosted);
#endif
}

fn slot_of(expert: u32) -> u32 { return {{"slots[expert]" if slot_map else "expert"}}; }

fn bounded_score(token: u32, expert: u32) -> f32 {
    let score = scores[token * EXPERTS + expert];
    let bits = bitcast<u32>(score);
    // On the bits, since fast maths may assume that there is no infinity.
    let bounded = (bits & 0x80000000) | min(bits & 0x7fffffff, bitcast<u32>(1e38f));
    return select(bitcast<f32>(bounded), score, is_nan(score));
}

var<workgroup> shares: array<f32, {{kept}} * TOP_K>;

// The group of the `thread`-th pair chosen, with itself as the only member. The whole workgroup calls it.
fn lone_group(thread: u32, first: u32, count: u32) -> Group {
    let own = min(thread, count * TOP_K - 1);
    let start = own / TOP_K * TOP_K;
    let score = bounded_score(first + own / TOP_K, chosen[own]);
    let share = select(bounded_exp(score - bounded_score(first + own / TOP_K, chosen[start])), score, is_nan(score));
    if own == thread { shares[own] = share; }
    workgroupBarrier();
    var sum = 0.0;
#for rank in range(top_k)
    sum += shares[start + {{rank}}];
#endfor
    let weight = select(share / sum, sum, is_nan(sum));
    return Group(chosen[own], slot_of(chosen[own]), weight, 1, vec2((first * TOP_K + own) * 0x01010101));
}
