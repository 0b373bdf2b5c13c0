const TOP_K = {{top_k}}u;

// One per pair, token · TOP_K + rank. The first of the pairs that share an expert leads them: it has their
// number in `count`, which is 0 for the others.
struct Group {
    expert: u32,
    // Where the expert's weights are: its id, unless there is a slot map.
    slot: u32,
    weight: f32,
    count: u32,
    // A byte per member, its pair. Unused bytes repeat the leader.
    members: vec2<u32>,
}

fn member(group: Group, index: u32) -> u32 {
    return (select(group.members.x, group.members.y, index >= 4) >> (index % 4 * 8)) & 0xff;
}
