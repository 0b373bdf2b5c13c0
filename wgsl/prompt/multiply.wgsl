// Multiplies packed inputs by whole tensors, for a tile of rows (x), a span of inputs (y) and a split of the
// columns (z).
//
// Each step decodes `tile.depth` columns into workgroup memory. A sum takes its columns in order, so no part of the
// tile changes a bit of it.
//
// A step's loads, the products of the step before and the decoding have no branch between them. Otherwise compilers
// move each load down to its use, and nothing hides its latency.
#from "prompt/fragments.wgsl" import prelude, element, halves, left, right, accumulate, store
#from "quant/weights.wgsl" import declare
{{ prelude() }}
#include "lib/window.wgsl"
#include "prompt/span.wgsl"

#set row_units = tile.depth // 32
#set units = tile.rows * row_units // tile.threads
#set across = tile.rows // unit.side // teams.across
#set stride = tile.depth // 4 + 2
const THREADS = {{tile.threads}}u;
const ROWS = {{tile.rows}}u;
const INPUTS = {{tile.inputs}}u;
// Of a split.
const UNITS = {{columns // 32}}u;
const SPLITS = {{splits}}u;
const STEPS = {{(columns + tile.depth - 1) // tile.depth}}u;
// Of a row in one step.
const STEP_UNITS = {{row_units}}u;
const STEP_PIECES = 4 * STEP_UNITS;
// Padded, so that neighbouring rows lie in different banks.
const STRIDE = {{stride}}u;
const WIDTH = SPLITS * {{width // 4}};

var<storage, read> x: array<vec4<u32>>; // [inputs][SPLITS][4 × UNITS]
var<storage, read> spans: array<Span>;
var<storage, read> members: array<u32>; // [place], a pair
var<storage, read_write> products: array<{{element("f32") | trim}}>; // [place][SPLITS][width]
{{ declare(tensors, codebooks, false, tile.threads) }}
{{ halves("weights", tile.rows * stride) }}
{{ halves("inputs", tile.inputs * stride) }}

// Where input `index` of a span starts in `x`. Those past the end stand on the last one.
fn input_start(span: Span, index: u32) -> u32 {
    let place = span.start + min(index, span.count - 1);
    return {{"members[place] / " ~ pairs_per_input if pairs_per_input else "place"}} * SPLITS * 4 * UNITS;
}

#macro fetch(W, pieces, step)
  #for i in range(units)
        let unit{{i}} = {{W}}_open(row{{i}}, split * UNITS + {{ within(step ~ " * STEP_UNITS + own_unit", "UNITS") }});
  #endfor
  #for i in range(pieces)
        let piece{{i}} = x[input{{i}} + {{ within(step ~ " * STEP_PIECES + own_piece", "4 * UNITS") }}];
  #endfor
#endmacro

// A last step that is not whole repeats the end of the row.
#macro within(index, count)
{{ "min(" ~ index ~ ", " ~ count ~ " - 1)" if columns % tile.depth else index }}
#endmacro

#macro put(W, pieces, inputs)
  #for i in range(units)
    #for j in range(8)
        weights_put(
            (own_row + {{i}} * THREADS / STEP_UNITS) * STRIDE + 8 * own_unit + {{j}},
            {{W}}_four{{j}}(unit{{i}}) * (unit{{i}}.scale[{{j // 4}}] * {{W}}_GAIN),
        );
    #endfor
  #endfor
  #for i in range(pieces)
        inputs_put_piece((thread / STEP_PIECES + {{i}} * THREADS / STEP_PIECES) % {{inputs}} * STRIDE + 2 * own_piece, piece{{i}});
  #endfor
#endmacro

#macro multiply(down, depth)
        for (var inner = 0u; inner < {{depth // 4}}; inner += REACH) {
  #for j in range(across)
            let right{{j}} = {{ right("weights", "(team_row + " ~ j * teams.across ~ " * SIDE) * STRIDE + inner", "STRIDE") }};
  #endfor
  #for i in range(down)
            let left{{i}} = {{ left("inputs", "(team_input + " ~ i * teams.down ~ " * SIDE) * STRIDE + inner", "STRIDE") }};
    #for j in range(across)
            {{ accumulate("sum" ~ i ~ "_" ~ j, "left" ~ i, "right" ~ j) }}
    #endfor
  #endfor
        }
#endmacro

// For spans of up to `inputs`.
#macro body(job, inputs)
  #set W = job.tensor
  #set pieces = (inputs * tile.depth // 8 + tile.threads - 1) // tile.threads
  #set down = inputs // unit.side // teams.down
fn multiply_{{W}}_{{inputs}}(thread: u32, first: u32, span: Span, split: u32) {
    // Eight neighbouring threads take two units of four rows: their loads share lines, and their stores no bank.
    const PAIR = min(STEP_UNITS, 2);
    const RUN = 32 / STEP_UNITS;
    let own_row = thread / 32 * RUN + thread / PAIR % RUN;
    let own_unit = thread % 32 / PAIR / RUN * PAIR + thread % PAIR;
    let own_piece = thread % STEP_PIECES;
  #for i in range(units)
    let row{{i}} = {{W}}_row(span.slot * {{job.rows}} + min(first + own_row + {{i}} * THREADS / STEP_UNITS, {{job.rows - 1}}));
  #endfor
  #for i in range(pieces)
    let input{{i}} = input_start(span, (thread / STEP_PIECES + {{i}} * THREADS / STEP_PIECES) % {{inputs}}) + split * 4 * UNITS;
  #endfor
    {
{{ fetch(W, pieces, "0") }}
{{ put(W, pieces, inputs) }}
    }
    workgroupBarrier();

    let lane = thread % TEAM;
    let team_input = thread / TEAM / {{teams.across}} % {{teams.down}} * SIDE;
    let team_row = thread / TEAM % {{teams.across}} * SIDE;
  #for i in range(down)
    let live{{i}} = team_input + {{i * teams.down}} * SIDE < span.count && thread < {{teams.down * teams.across}} * TEAM;
    #for j in range(across)
    var sum{{i}}_{{j}} = Sum();
    #endfor
  #endfor
    for (var step = 1u; step < STEPS; step++) {
{{ fetch(W, pieces, "step") }}
{{ multiply(down, tile.depth) }}
        workgroupBarrier();
{{ put(W, pieces, inputs) }}
        workgroupBarrier();
    }
{{ multiply(down, (columns - 1) % tile.depth + 1) }}

  #for i in range(down)
    #for j in range(across)
    if live{{i}} && first + team_row + {{j * teams.across}} * SIDE < {{job.rows}} {
        let at = (span.start + team_input + {{i * teams.down}} * SIDE) * WIDTH + (split * {{width}} + {{job.column}} + first + team_row + {{j * teams.across}} * SIDE) / 4;
        {{ store("sum" ~ i ~ "_" ~ j, "products", "at", "WIDTH") }}
    }
    #endfor
  #endfor
}
#endmacro

#for job in jobs
  #for inputs in bodies
{{ body(job, inputs) }}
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
