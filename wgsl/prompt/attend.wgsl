// Attention for a tile of queries (y, from the last) that share a key head (x), with an online softmax.
//
// The tile's rows are (token, head) pairs. Steps of entries start at multiples of ENTRIES, so a row gets the same
// bits in any tile. With `gathers`, the rows are one token's, and the entries are those selected for it.
//
// A fragment's rows cannot be scaled apart, except through memory. So a row keeps its reference score until
// another passes it by HEADROOM, which is rare after the first step.
#from "attention/cells.wgsl" import cells
#from "attention/heads.wgsl" import pieces
#from "lib/reduce.wgsl" import team_sum
#from "prompt/fragments.wgsl" import prelude, floats, halves, left, right, right_across, accumulate, load, store
{{ prelude() }}
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ pieces(size) }}
#include "attention/reach.wgsl"
#include "attention/result.wgsl"

// Heads are padded with zeros, to whole fragments for every team.
#set padded = (size + unit.side * teams.across - 1) // (unit.side * teams.across) * unit.side * teams.across
#set reach_quads = unit.side // 4 if unit.native else 1
#set down = tile.rows // unit.side // teams.down
#set across = tile.entries // unit.side // teams.across
#set outputs = padded // unit.side // teams.across
#set held = (tile.entries * padded // 8 + tile.threads - 1) // tile.threads
#set lanes = tile.threads // tile.rows
#set quads = tile.entries // 4 // lanes
#set group = heads // key_heads
const THREADS = {{tile.threads}}u;
const ROWS = {{tile.rows}}u;
const ENTRIES = {{tile.entries}}u;
const KEY_HEADS = {{key_heads}}u;
const GROUP = {{group}}u;
const TOKEN_ROWS = {{(group + tile.rows - 1) // tile.rows * tile.rows if gathers else group}}u;
const PADDED_PIECES = {{padded // 8}}u;
// Threads on a row's softmax.
const LANES = {{lanes}}u;
const HEADROOM = 12.0;
const STAGED_STRIDE = {{padded // 4 + 2}}u;
const SCORE_STRIDE = {{tile.entries // 4 + 1}}u;
const SHARE_STRIDE = {{tile.entries // 4 + 2}}u;

var<storage, read> queries: array<vec4<u32>>; // [tokens][HEADS][PIECES]
var<storage, read> pages: array<u32>;
var<storage, read> keys: array<vec4<u32>>;
var<storage, read> values: array<vec4<u32>>;
{{ cells("cell", page, "0u" if reach.kind == "sliding" else none) }}

// A step's keys, and then its values.
{{ halves("staged", tile.entries * (padded // 4 + 2)) }}
// These two also carry the queries in and the sums out, ENTRIES columns at a time.
{{ floats("scores", tile.rows * (tile.entries // 4 + 1)) }}
{{ halves("portions", tile.rows * (tile.entries // 4 + 2)) }}
var<workgroup> value_cells: array<u32, ENTRIES>;
var<workgroup> totals: array<vec2<f32>, ROWS>; // reference score, weight
// The end of the last step in which a row changed its reference, in x.
var<workgroup> faded: vec4<u32>;

// The tokens that see all that they can reach, and so need no gathering.
fn plain_tokens() -> u32 {
#if reach.kind == "selected"
    let start = window.tokens[0].position;
    return min(window.count, max(SELECTED + BLOCK - 1, start) - start);
#else
    return window.count;
#endif
}

// The entries that a token sees, as a range.
fn seen(token: u32) -> vec2<u32> {
    let position = window.tokens[0].position + token;
    let count = entry_count(position);
    return {{"vec2(0, count)" if gathers else "vec2(position + 1 - count, position + 1)"}};
}

fn entry_cell(token: u32, key_head: u32, entry: u32) -> vec2<u32> {
    let first = window.tokens[0];
    return cell(first.sequence, key_head, {{"entry_position(token, first.position + token, entry)" if gathers else "entry"}});
}

fn padded(piece: u32, loaded: vec4<u32>) -> vec4<u32> { return select(vec4(0u), loaded, piece < PIECES || PADDED_PIECES == PIECES); }

// Writes the columns from `first` on, which lie in `scores`.
fn emit(thread: u32, first_row: u32, end_token: u32, key_head: u32, first: u32) {
    let column = first + thread % ENTRIES;
    for (var pass_row = 0u; pass_row < ROWS; pass_row += THREADS / ENTRIES) {
        let row = pass_row + thread / ENTRIES;
        let token = (first_row + row) / TOKEN_ROWS;
        let member = (first_row + row) % TOKEN_ROWS;
        if token < end_token && member < GROUP && column < SIZE {
            let sum = scores_number(4 * row * SCORE_STRIDE + thread % ENTRIES);
            store_result(token, key_head * GROUP + member, column, sum, totals[row].x * log(2.0), totals[row].y);
        }
    }
}

// No branch may come between these two, or compilers move the loads down to their use.
#macro fetch_keys()
  #for i in range(held)
        let key_piece{{i}} = (thread / ENTRIES + {{i}} * THREADS / ENTRIES) % PADDED_PIECES;
        let keys{{i}} = keys[at.x + min(key_piece{{i}}, PIECES - 1) * {{page}}];
  #endfor
#endmacro

#macro put_keys()
  #for i in range(held)
        staged_put_piece(thread % ENTRIES * STAGED_STRIDE + 2 * key_piece{{i}}, padded(key_piece{{i}}, keys{{i}}));
  #endfor
        value_cells[thread % ENTRIES] = at.y;
#endmacro

#macro score_at(i, j)
(team_row + {{i}} * SIDE) * SCORE_STRIDE + team_quad + {{j * teams.across}} * SIDE / 4
#endmacro

// Moves the sums of ENTRIES columns, from output fragment `first` on, with `move`.
#macro through_scores(move, first)
  #for i in range(down)
    #for j in range(across) if first + j < outputs
    {{ move("sum" ~ i ~ "_" ~ (first + j), "scores", score_at(i, j), "SCORE_STRIDE") }}
    #endfor
  #endfor
#endmacro

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let key_head = id.x;
    let first_row = ((grid.z - 1 - id.z) * grid.y + grid.y - 1 - id.y) * ROWS{{" + plain_tokens() * TOKEN_ROWS" if gathers else ""}};
    let first_token = first_row / TOKEN_ROWS;
    let end_token = min((first_row + ROWS - 1) / TOKEN_ROWS + 1, {{"window.count" if gathers else "plain_tokens()"}});
    if first_token >= end_token { return; }
    let lowest = seen(first_token).x;
    let end = seen(end_token - 1).y;
    let begin = lowest / ENTRIES * ENTRIES;

    let lane = thread % TEAM;
    let team_row = thread / TEAM / {{teams.across}} * {{down}} * SIDE;
    let team_quad = thread / TEAM % {{teams.across}} * SIDE / 4;
    let row = thread / LANES;
    let token = min((first_row + row) / TOKEN_ROWS, end_token - 1);
    let range = seen(token);
    if thread == 0 { faded.x = 0; }

    // Entries outside the tile's range stand on the nearest one inside, with no weight.
    {
        let at = entry_cell(first_token, key_head, clamp(begin + thread % ENTRIES, lowest, end - 1));
{{ fetch_keys() }}
{{ put_keys() }}
    }

    let query_at = (token * HEADS + key_head * GROUP + min((first_row + row) % TOKEN_ROWS, GROUP - 1)) * PIECES;
#set own_pieces = (tile.entries // 8 + lanes - 1) // lanes
#for first in range(0, padded, tile.entries)
  #for i in range(own_pieces)
    let query_piece{{first}}_{{i}} = {{first // 8 + i * lanes}} + thread % LANES;
    let query{{first}}_{{i}} = padded(query_piece{{first}}_{{i}}, queries[query_at + min(query_piece{{first}}_{{i}}, PIECES - 1)]);
  #endfor
#endfor
#for first in range(0, padded, tile.entries)
  #for i in range(own_pieces)
    if {{i}} * LANES + thread % LANES < ENTRIES / 8 {
        portions_put_piece(row * SHARE_STRIDE + 2 * ({{i}} * LANES + thread % LANES), query{{first}}_{{i}});
    }
  #endfor
    workgroupBarrier();
  #for i in range(down)
    #for quad in range(0, tile.entries // 4, reach_quads) if first + 4 * quad < padded
    let left{{i}}_{{first // 4 + quad}} = {{ left("portions", "(team_row + " ~ i ~ " * SIDE) * SHARE_STRIDE + " ~ quad, "SHARE_STRIDE") }};
    #endfor
  #endfor
    workgroupBarrier();
#endfor

#for i in range(down)
  #for j in range(outputs)
    var sum{{i}}_{{j}} = Sum();
  #endfor
#endfor
    var top = LOWEST;
    var weight = 0.0;
    for (var start = begin; start < end; start += ENTRIES) {
        let at = entry_cell(first_token, key_head, min(start + ENTRIES + thread % ENTRIES, end - 1));
#for i in range(held)
        let slot{{i}} = (thread + {{i}} * THREADS) % (ENTRIES * PADDED_PIECES);
        let values{{i}} = values[value_cells[slot{{i}} / PADDED_PIECES] + min(slot{{i}} % PADDED_PIECES, PIECES - 1)];
#endfor
        for (var part = 0u; part < {{across}}; part++) {
            let quad = team_quad + part * {{teams.across}} * SIDE / 4;
#for i in range(down)
            var score{{i}} = Sum();
#endfor
#for inner in range(0, padded // 4, reach_quads)
            let key{{inner}} = {{ right("staged", "4 * quad * STAGED_STRIDE + " ~ inner, "STAGED_STRIDE") }};
  #for i in range(down)
            {{ accumulate("score" ~ i, "left" ~ i ~ "_" ~ inner, "key" ~ inner) }}
  #endfor
#endfor
#for i in range(down)
            {{ store("score" ~ i, "scores", "(team_row + " ~ i ~ " * SIDE) * SCORE_STRIDE + quad", "SCORE_STRIDE") }}
#endfor
        }
        workgroupBarrier();

#for i in range(held)
        staged_put_piece(slot{{i}} / PADDED_PIECES * STAGED_STRIDE + slot{{i}} % PADDED_PIECES * 2, values{{i}});
#endfor
        let first_quad = thread % LANES * {{quads}};
#for i in range(quads)
        var four{{i}} = scores_get(row * SCORE_STRIDE + first_quad + {{i}});
#endfor
        if start < range.x || start + ENTRIES > range.y {
#for i in range(quads)
            let entries{{i}} = start + 4 * (first_quad + {{i}}) + vec4(0u, 1, 2, 3);
            four{{i}} = select(vec4(2 * LOWEST), four{{i}}, entries{{i}} - range.x < vec4(range.y - range.x));
#endfor
        }
        var most = four0;
#for i in range(1, quads)
        most = max(most, four{{i}});
#endfor
        var best = max(max(most.x, most.y), max(most.z, most.w));
#for mask in [1, 2, 4, 8, 16] if mask < lanes
        best = max(best, subgroupShuffleXor(best, {{mask}}u));
#endfor
        var fade = 1.0;
        if best > top + HEADROOM {
            if top != LOWEST {
                fade = exp2(top - best);
                faded.x = start + ENTRIES;
            }
            top = best;
        }
        var added = vec4(0.0);
#for i in range(quads)
        let portion{{i}} = exp2(four{{i}} - top);
        added += portion{{i}};
        portions_put(row * SHARE_STRIDE + first_quad + {{i}}, portion{{i}});
#endfor
        weight = fma(weight, fade, sum_of(added));
        workgroupBarrier();

        if faded.x == start + ENTRIES {
#for first in range(0, outputs, across)
{{ through_scores(store, first) }}
            workgroupBarrier();
            for (var quad = first_quad; quad < first_quad + {{quads}}; quad++) {
                scores_put(row * SCORE_STRIDE + quad, scores_get(row * SCORE_STRIDE + quad) * fade);
            }
            workgroupBarrier();
{{ through_scores(load, first) }}
            workgroupBarrier();
#endfor
        }

{{ fetch_keys() }}
        for (var inner = 0u; inner < ENTRIES / 4; inner += REACH) {
#for i in range(down)
            let portions{{i}} = {{ left("portions", "(team_row + " ~ i ~ " * SIDE) * SHARE_STRIDE + inner", "SHARE_STRIDE") }};
#endfor
#for j in range(outputs)
            let value{{j}} = {{ right_across("staged", "4 * inner * STAGED_STRIDE + team_quad + " ~ j * teams.across ~ " * SIDE / 4", "STAGED_STRIDE") }};
  #for i in range(down)
            {{ accumulate("sum" ~ i ~ "_" ~ j, "portions" ~ i, "value" ~ j) }}
  #endfor
#endfor
        }
        workgroupBarrier();
{{ put_keys() }}
        workgroupBarrier();
    }

    {{ team_sum("weight", lanes) }}
    if thread % LANES == 0 { totals[row] = vec2(top, weight); }
#for first in range(0, outputs, across)
{{ through_scores(store, first) }}
    workgroupBarrier();
    emit(thread, first_row, end_token, key_head, {{first // across}} * ENTRIES);
    workgroupBarrier();
#endfor
}
