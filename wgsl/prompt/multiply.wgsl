// Multiplies packed inputs by whole tensors, for a tile of rows (x), a span of inputs (y) and a split of the
// columns (z).
//
// The workgroup shares its inputs, `body.reach` columns at a time. In between, each team works on rows of its own and
// waits for no other. In a *stage*, it decodes 32 columns of a block of SIDE rows, and multiplies them. Those are a
// piece of four units (see `prompt/order.wgsl`), or of plain floats one unit. No part of the tile changes a sum's order.
//
// Loads have no branch between them and the products that hide their latency. Compilers would move them past it.
#from "prompt/fragments.wgsl" import prelude, element, halves, left, right, accumulate, store, team_barrier
#from "quant/weights.wgsl" import declare
{{ prelude() }}
#include "lib/window.wgsl"
#include "prompt/order.wgsl"
#include "prompt/span.wgsl"

#set teams = tile.threads // unit.team
#set blocks = tile.rows // teams // unit.side
#set stages = 4 * blocks
// Of a thread in a block.
#set units = 4 * unit.side // unit.team
const THREADS = {{tile.threads}}u;
const ROWS = {{tile.rows}}u;
const INPUTS = {{tile.inputs}}u;
const SPLITS = {{splits}}u;
const UNITS = {{columns // 32}}u;
const GROUPS = (UNITS + 3) / 4;
// The last split may have fewer.
const SPLIT_GROUPS = (GROUPS + SPLITS - 1) / SPLITS;
// Padded, so that neighbouring rows lie in different banks.
const WEIGHT_STRIDE = 10u;
const WIDTH = SPLITS * {{width // 4}};

var<storage, read> x: array<vec4<u32>>; // [inputs][16 × GROUPS], pieces
var<storage, read> spans: array<Span>;
var<storage, read> members: array<u32>; // [place], a pair
var<storage, read_write> products: array<{{element("f32") | trim}}>; // [place][SPLITS][width]
{{ declare(tensors, codebooks, false, tile.threads) }}
{{ halves("weights", teams * unit.side * 10) }}
{{ halves("inputs", tile.inputs * (tile.reach // 4 + 2)) }}

// Where input `index` of a span starts in `x`. Those past its end only reach products that nobody reads.
fn input_start(span: Span, index: u32) -> u32 {
#if pairs_per_input
    return members[span.start + min(index, span.count - 1)] / {{pairs_per_input}} * 16 * GROUPS;
#else
    return (span.start + index) * 16 * GROUPS;
#endif
}

// A last group that is not whole repeats the end of the row.
fn within_row(index: u32) -> u32 { return {{"min(index, UNITS - 1)" if columns % 128 else "index"}}; }

// From a thread's first row in a block to that of its unit `i`.
#macro spacing(i)
{{ i * unit.team // 8 % 4 + i * unit.team // 32 * 8 }}
#endmacro

// The input of a thread's piece `i`. Threads that are left over repeat the first.
#macro own_input(body, i)
(thread / PIECES + {{i}} * THREADS / PIECES){{" % " ~ body.inputs if body.inputs * body.reach // 8 % tile.threads else ""}}
#endmacro

#macro barrier(body, stage)
{{ team_barrier() if stage % body.served else "workgroupBarrier();" }}
#endmacro

// Loads what `stage` of a group needs. Of a unit of floats, a thread takes one piece, as if the unit began there.
#macro fetch(job, body, group, stage)
  #for i in range(blocks * units) if (i // units == stage % blocks if job.float_bytes else stage == 0)
    #if job.float_bytes
        unit{{i}} = {{job.tensor}}_open(skip(row{{i}}, lane % 4 * {{8 * job.float_bytes}}), within_row(4 * {{group}} + {{stage // blocks}}));
    #else
        unit{{i}} = {{job.tensor}}_open(row{{i}}, within_row(4 * {{group}} + lane % 4));
    #endif
  #endfor
  #for i in range(body.pieces) if stage % body.served == 0
        piece{{i}} = x[input{{i}} + 16 * {{group}} + {{"packed_piece" if job.float_bytes else ""}}({{stage // blocks * 4}}u)];
  #endfor
#endmacro

#macro put(job, body, stage)
  #for i in range(units)
    #for j in range(2)
      #set four = job.tensor ~ "_scaled" ~ (j if job.float_bytes else stage // blocks * 2 + j)
        weights_put(own_weights + {{spacing(i) | trim}} * WEIGHT_STRIDE + {{j}}, {{four}}(unit{{stage % blocks * units + i}}));
    #endfor
  #endfor
  #for i in range(body.pieces) if stage % body.served == 0
        inputs_put_piece({{own_input(body, i) | trim}} * INPUT_STRIDE + 2 * own_piece, piece{{i}});
  #endfor
        {{ barrier(body, stage) }}
#endmacro

// Blocks share their fragments of inputs. A lone block keeps the loop, which software adapters compile far sooner.
#macro multiply(body, stage)
        {{"for (var inner = 0u; inner < 8; inner += REACH) {" if blocks == 1 else ""}}
  #for inner in (["inner"] if blocks == 1 else range(0, 8, unit.side // 4 if unit.native else 1))
        let right{{stage}}_{{inner}} = {{ right("weights", "team * SIDE * WEIGHT_STRIDE + " ~ inner, "WEIGHT_STRIDE") }};
    #for i in range(body.inputs // unit.side)
      #set name = "left" ~ stage // blocks ~ "_" ~ inner ~ "_" ~ i
      #if stage % blocks == 0
        let {{name}} = {{ left("inputs", i ~ " * SIDE * INPUT_STRIDE + " ~ stage % body.served // blocks * 8 ~ " + " ~ inner, "INPUT_STRIDE") }};
      #endif
        {{ accumulate("sum" ~ i ~ "_" ~ stage % blocks, name, "right" ~ stage ~ "_" ~ inner) }}
    #endfor
  #endfor
        {{"}" if blocks == 1 else ""}}
#endmacro

// Multiplies some of a group's stages, and stages the next after each. Without `goes_on`, the last has no next.
#macro run(job, body, from, to, goes_on)
  #for stage in range(from, to)
    #set next = (stage + 1) % stages
    #set has_next = goes_on or stage + 1 < to
{{ fetch(job, body, "group" if next else "(group + 1)", next) if has_next else "" }}
{{ multiply(body, stage) }}
    #if has_next
        {{ barrier(body, next) }}
{{ put(job, body, next) }}
    #endif
  #endfor
#endmacro

// For spans of up to `inputs`.
#macro product(job, tensor, inputs)
  // A short span has room for a whole group.
  #set reach = 128 if 2 * inputs <= tile.inputs else tile.reach
  // One staging of inputs takes a thread `pieces`, and lasts for `served` stages.
  #set body = dict(inputs=inputs, reach=reach, served=reach // 32 * blocks, pieces=(inputs * reach // 8 + tile.threads - 1) // tile.threads)
  #set down = inputs // unit.side
  // The first of the last group's stages that has code of its own, and the first that would only add zeros.
  #set peeled = 0 if tile.peels_group else stages - blocks
  #set end = ((columns - 1) % 128 // 32 + 1) * blocks if job.float_bytes and not peeled and splits == 1 else stages
fn multiply_{{job.tensor}}_{{inputs}}(thread: u32, tile_row: u32, span: Span, split: u32) {
    // Of an input, staged at a time.
    const PIECES = {{reach // 8}}u;
    const INPUT_STRIDE = 2 * PIECES + 2;
    let team = thread / TEAM;
    let lane = thread % TEAM;
    let first = tile_row + team * {{blocks}} * SIDE;
    // Eight neighbouring threads take rows that are four apart, so that their stores share no bank.
    let own_row = lane / 8 + (lane & 4);
    let own_weights = (team * SIDE + own_row) * WEIGHT_STRIDE + lane % 4 * 2;
    let own_piece = thread % PIECES;
  #for i in range(blocks * units)
    #set further = i // units * unit.side + spacing(i % units) | trim | int
    #if i and further * tensor.row_bytes % 16 == 0 and tensor.banks == 1
    let row{{i}} = Place(0, row0.byte, {{further * tensor.row_bytes}} * u32({{"first + own_row + " ~ further ~ " < " ~ job.rows if job.rows % tile.rows else 1}}));
    #else
    let row{{i}} = {{job.tensor}}_row(span.slot * {{job.rows}} + min(first + own_row + {{further}}, {{job.rows - 1}}));
    #endif
    var unit{{i}}: {{job.tensor}}_Unit;
  #endfor
  #for i in range(body.pieces)
    let input{{i}} = input_start(span, {{own_input(body, i) | trim}}) + {{"packed_piece" if job.float_bytes else ""}}(own_piece);
    var piece{{i}}: vec4<u32>;
  #endfor
  #for i in range(down)
    #for j in range(blocks)
    var sum{{i}}_{{j}} = Sum();
    #endfor
  #endfor

    var group = split * SPLIT_GROUPS;
    // Only the host knows that the count adds nothing. Compilers that see the loop's length unroll it, and lose by it.
    let last = min(group + SPLIT_GROUPS, GROUPS) - 1 + (window.count >> 31);
{{ fetch(job, body, "group", 0) }}
{{ put(job, body, 0) }}
    for (; ; group++) {
{{ run(job, body, 0, peeled, true) }}
        if group == last { break; }
{{ run(job, body, peeled, stages, true) }}
    }
{{ run(job, body, peeled, end, false) }}

  #for i in range(down)
    #for j in range(blocks)
    if {{i}} * SIDE < span.count && first + {{j}} * SIDE < {{job.rows}} {
        let at = (span.start + {{i}} * SIDE) * WIDTH + (split * {{width}} + {{job.column}} + first + {{j}} * SIDE) / 4;
        {{ store("sum" ~ i ~ "_" ~ j, "products", "at", "WIDTH") }}
    }
    #endfor
  #endfor
}
#endmacro

#for job in jobs
  #set tensor = tensors[loop.index0]
  #for inputs in bodies
{{ product(job, tensor, inputs) }}
  #endfor
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
#if pairs_per_input
    let span = spans[id.y];
    if span.count == 0 { return; }
#else
    let span = Span(0, id.y * INPUTS, min(window.count - id.y * INPUTS, INPUTS));
#endif
#for job in jobs
    {{"" if loop.first else "else "}}if id.x < {{job.groups.end}} {
  #for inputs in bodies
        {{"" if loop.first else "else "}}{{"" if loop.last else "if span.count <= " ~ inputs}} {
            multiply_{{job.tensor}}_{{inputs}}(thread, (id.x - {{job.groups.start}}) * ROWS, span, {{"id.z" if splits > 1 else "0"}});
        }
  #endfor
    }
#endfor
}
