// Ranks experts, with 32 threads on each token and the scores in their registers.
//
// Each thread finds its best score. No expert below the TOP_K-th best of those can be chosen, which leaves a
// few candidates; each of them then counts those that beat it.
const EXPERTS = {{experts}}u;
const ABSENT = 0xffffffffu;
// Ranks that the bonus for resident experts leaves alone.
const PROTECTED = min(3u, TOP_K);
#set held = (experts + 31) // 32
// Only TOP_K threads hold candidates.
const CANDIDATES = TOP_K * {{held}};
// `chosen` keeps `kept` tokens. As many of them are routed at once as workgroup memory allows.
#set routed = kept if kept * top_k * held <= 2048 else kept // 2
const ROUTED = {{routed}}u;

var<storage, read> scores: array<f32>; // [tokens][EXPERTS]
#if slot_map
var<storage, read> slots: array<u32>; // [EXPERTS], a slot or ABSENT
#endif

// An expert's key and the complement of its id: of two, the greater is the better.
alias Entry = vec2<u32>;
var<workgroup> leaders: array<Entry, {{routed}} * 32>;
var<workgroup> cutoffs: array<Entry, {{routed}}>;
var<workgroup> candidate_counts: array<atomic<u32>, {{routed}}>;
var<workgroup> candidates: array<Entry, {{routed}} * CANDIDATES>;
var<workgroup> chosen: array<u32, {{kept}} * TOP_K>;

fn beats(a: Entry, b: Entry) -> bool { return (a.x > b.x) | ((a.x == b.x) & (a.y > b.y)); }

// Sorts as the scores do, by their bits. NaN is 1, and 0 is for experts that do not exist.
fn rank_key(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    let magnitude = bits & 0x7fffffff;
    return select(select(0x80000000 + magnitude, 0x80000000 - magnitude, bits >= 0x80000000), 1u, is_nan(score));
}

#macro rank_all()
    if works {
        var best = Entry(key0, ~lane);
  #for i in range(1, held)
        best = select(best, Entry(key{{i}}, ~(lane + {{32 * i}})), key{{i}} > best.x);
  #endfor
        leaders[thread] = best;
        atomicStore(&candidate_counts[team], 0u);
    }
    workgroupBarrier();
    if works {
        let best = leaders[thread];
        var above = 0u;
  #for other in range(32)
        above += u32(beats(leaders[team * 32 + {{other}}], best));
  #endfor
        if above == TOP_K - 1 { cutoffs[team] = best; }
    }
    workgroupBarrier();
    if works {
        let cutoff = cutoffs[team];
        var count = 0u;
  #for i in range(held)
        let entry{{i}} = Entry(key{{i}}, ~(lane + {{32 * i}}));
        count += u32(!beats(cutoff, entry{{i}}));
  #endfor
        var place = team * CANDIDATES + atomicAdd(&candidate_counts[team], count);
  #for i in range(held)
        if !beats(cutoff, entry{{i}}) {
            candidates[place] = entry{{i}};
            place++;
        }
  #endfor
    }
    workgroupBarrier();
    if works {
        let count = atomicLoad(&candidate_counts[team]);
        for (var own = lane; own < count; own += 32) {
            let entry = candidates[team * CANDIDATES + own];
            var rank = 0u;
            for (var other = 0u; other < count; other += 8) {
  #for i in range(8)
                rank += u32(beats(candidates[team * CANDIDATES + min(other + {{i}}, CANDIDATES - 1)], entry) & (other + {{i}} < count));
  #endfor
            }
            if rank < TOP_K { chosen[start + rank] = ~entry.y; }
        }
    }
    workgroupBarrier();
#endmacro

// Fills `chosen` for `count` tokens, at most ROUTED, from `first` on. The whole workgroup calls it.
fn choose(thread: u32, first: u32, count: u32) {
    let team = thread / 32;
    let lane = thread % 32;
    let works = team < count;
    let start = (first + team) % {{kept}} * TOP_K;
#for i in range(held)
    var key{{i}} = 0u;
#endfor
    if works {
#for i in range(held)
        key{{i}} = select(0u, rank_key(scores[(first + team) * EXPERTS + min({{32 * i}} + lane, EXPERTS - 1)]), {{32 * i}} + lane < EXPERTS);
#endfor
    }
{{ rank_all() }}
#if bonus is not none
    if works {
  #for i in range(held)
        let expert{{i}} = {{32 * i}} + lane;
        if expert{{i}} < EXPERTS && slots[expert{{i}}] != ABSENT { key{{i}} = rank_key(scores[(first + team) * EXPERTS + expert{{i}}] + {{bonus}}); }
        for (var rank = 0u; rank < PROTECTED; rank++) {
            key{{i}} = select(key{{i}}, ~rank, chosen[start + rank] == expert{{i}});
        }
  #endfor
    }
{{ rank_all() }}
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
