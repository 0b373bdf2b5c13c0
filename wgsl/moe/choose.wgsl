// Ranks a token's experts within one subgroup, with the scores in registers.
const EXPERTS = {{experts}}u;
const ABSENT = 0xffffffffu;
// Ranks that the bonus for resident experts leaves alone.
const PROTECTED = 3u;

var<storage, read> scores: array<f32>; // [tokens][EXPERTS]
#if slot_map
var<storage, read> slots: array<u32>; // [EXPERTS], a slot or ABSENT
#endif
var<workgroup> chosen: array<u32, {{tokens}} * TOP_K>;

fn bounded_score(token: u32, expert: u32) -> f32 {
    let score = scores[token * EXPERTS + expert];
    let bits = bitcast<u32>(score);
    // On the bits, since fast maths may assume that there is no infinity.
    let bounded = (bits & 0x80000000) | min(bits & 0x7fffffff, bitcast<u32>(1e38f));
    return select(bitcast<f32>(bounded), score, is_nan(score));
}

// Sorts as the scores do. NaN is 1, and 0 marks experts that are taken or do not exist.
fn rank_key(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    let magnitude = bits & 0x7fffffff;
    return select(select(0x80000000 + magnitude, 0x80000000 - magnitude, bits >= 0x80000000), 1u, is_nan(score));
}

#set held = (experts + subgroup - 1) // subgroup
#macro take_ranks(end)
    for (; rank < {{end}}; rank++) {
        let best = subgroupMax({{ largest(0, held) }});
        var first = {{held}}u;
  #for i in range(held) | reverse
        first = select(first, {{i}}u, key{{i}} == best);
  #endfor
        let winner = subgroupMin(first * {{subgroup}} + lane);
        let knocked = winner - lane;
  #for i in range(held)
        key{{i}} = select(key{{i}}, 0u, knocked == {{i * subgroup}});
  #endfor
        if lane == 0 { chosen[token * TOP_K + rank] = winner; }
    }
#endmacro

#macro largest(start, end)
  #if end - start == 1
key{{start}}
  #else
max({{ largest(start, (start + end) // 2) | trim }}, {{ largest((start + end) // 2, end) | trim }})
  #endif
#endmacro

// A whole subgroup calls this. If it is wider than {{subgroup}}, the further lanes hold copies.
fn choose(token: u32, invocation: u32, ranks: u32) {
    let lane = invocation % {{subgroup}};
#for i in range(held)
    let expert{{i}} = min({{i * subgroup}} + lane, EXPERTS - 1);
    let score{{i}} = scores[token * EXPERTS + expert{{i}}];
    var key{{i}} = select(0u, rank_key(score{{i}}), {{i * subgroup}} + lane < EXPERTS);
#endfor
    var rank = 0u;
#if bonus is not none
  #for i in range(held)
    let resident{{i}} = slots[expert{{i}}] != ABSENT;
  #endfor
{{ take_ranks("min(ranks, PROTECTED)") }}
  #for i in range(held)
    key{{i}} = select(key{{i}}, rank_key(score{{i}} + {{bonus}}), resident{{i}} && key{{i}} != 0);
  #endfor
#endif
{{ take_ranks("ranks") }}
}

fn slot_of(expert: u32) -> u32 { return {{"slots[expert]" if slot_map else "expert"}}; }

// A pair's group with itself as the only member. All of its token's ranks must have been chosen.
fn lone_group(pair: u32) -> Group {
    let token = pair / TOP_K;
    let top = bounded_score(token, chosen[token * TOP_K]);
    var sum = 0.0;
#for rank in range(top_k)
    sum += bounded_exp(bounded_score(token, chosen[token * TOP_K + {{rank}}]) - top);
#endfor
    let expert = chosen[pair];
    let last = bounded_score(token, chosen[token * TOP_K + TOP_K - 1]);
    let weight = select(bounded_exp(bounded_score(token, expert) - top) / sum, last, is_nan(last));
    return Group(expert, slot_of(expert), weight, 1, vec2(pair * 0x01010101));
}
