// Dense products of one input, for a window of tokens. Each job has its own range of workgroups.
// A workgroup takes `tile.group` tokens; neighbouring ones take the others, and find the weights in the cache.
#from "lib/layout.wgsl" import place
#from "linear/dot.wgsl" import dot, steps, strands, totals
#from "linear/finish.wgsl" import ends, finished
#from "linear/input.wgsl" import input
#from "quant/weights.wgsl" import declare
#include "lib/math.wgsl"

#set threads = tile.teams * tile.lanes * x.streams
// Where workgroups are few, further threads measure a lone token's RMS while the others multiply.
#set spare = 64 if x.norm == "measure" and tile.group * x.streams == 1 and threads % 32 == 0 and jobs[-1].groups.end <= 256 else 0
const THREADS = {{threads + spare}}u;
const ROWS = {{tile.teams * tile.rows}}u; // of a workgroup

{{ declare(tensors, codebooks, tile.staged, threads + spare) }}
{{ steps() }}
{{ totals("sums", tile, tile.group, jobs | map(attribute="matrices") | map("length") | max, tile.teams, x.streams) }}
{{ input(x, spare or threads, tile.group) }}

#for job in jobs
  #set J = job.name
  #set matrices = job.matrices | length
  #set copies = job.residual.streams if job.finish == "residual" else 1
{{ ends(job) }}
  #if job.finish == "mix"
var<storage, read> {{J}}_normed: array<f32>; // [tokens][streams][rows], interleaved
var<storage, read> {{J}}_scales: array<f32>; // [tokens][streams]

fn {{J}}_normed_at(token: u32, stream: u32, row: u32) -> f32 {
    return {{J}}_normed[{{ place(job.normed, "token", "stream * " ~ job.rows ~ " + row") }}] * {{J}}_scales[token * {{matrices}} + stream];
}
  #endif

{{ strands(J ~ "_strands", tile, job.matrices) }}

// What an item, [token][stream][row of the workgroup], needs besides its product. The bias is last.
fn {{J}}_inputs(first: u32, item: u32) -> vec4<f32> {
    var inputs = vec4(0.0);
    let row = first + item % ROWS;
    if item < ROWS * {{copies * tile.group}} && row < {{job.rows}} {
  #if job.finish == "residual"
        inputs = vec4({{J}}_fetch(first_token + item / ROWS / {{copies}}, item / ROWS % {{copies}}, row), 0.0);
  #endif
  #if job.bias
        inputs.w = {{J}}_bias[row];
  #endif
    }
    return inputs;
}

fn {{J}}_finish(row: u32, item: u32, inputs: vec4<f32>) {
    let member = item / ROWS / {{copies}};
    let token = first_token + member;
  #for m in range(matrices)
    let y{{m}} = product(item % ROWS, member, member, {{m}}, {{matrices}}, {{"0.0" if m else "inputs.w"}});
  #endfor
  #if job.finish == "residual"
    {{J}}_add(token, item / ROWS % {{copies}}, row, inputs.xyz, y0);
  #else
{{ finished(job) }}
    {{J}}_out[{{ place(job.out, "token", "row") }}] = result;
  #endif
}

fn {{J}}_end(thread: u32, first: u32, early: vec4<f32>) {
  #if tile.teams * tile.rows * copies * tile.group <= threads + spare
    let row = first + thread % ROWS;
    if thread < ROWS * {{copies * tile.group}} && row < {{job.rows}} { {{J}}_finish(row, thread, early); }
  #else
    var inputs = early;
    for (var item = thread; item < ROWS * {{copies * tile.group}}; item += THREADS) {
        if item != thread { inputs = {{J}}_inputs(first, item); }
        let row = first + item % ROWS;
        if row < {{job.rows}} { {{J}}_finish(row, item, inputs); }
    }
  #endif
}
#endfor

// A thread's index as if its team's threads were neighbours.
fn unpaired(thread: u32) -> u32 {
#if tile.paired
    const TEAM = {{tile.lanes * x.streams}}u;
    return thread / (2 * TEAM) * (2 * TEAM) + thread % 2 * TEAM + thread % (2 * TEAM) / 2;
#else
    return thread;
#endif
}

#macro own_job(among)
  #for job in among
    {{"" if loop.first else "else "}}{{"" if loop.last else "if group < " ~ job.groups.end}} {
        let first = (group - {{job.groups.start}}) * ROWS;
{{ caller(job) }}
    }
  #endfor
#endmacro

// Neighbouring jobs on the same tensors share one product's code, since instruction caches are small.
#for leader in jobs if leader.leader == leader.name
  #set led = jobs | selectattr("leader", "eq", leader.name) | list
{{ dot(leader.name ~ "_dot", "sums", tile, leader.matrices, "x", x.width, x.streams, tile.group) }}

fn {{leader.name}}(thread: u32, group: u32) {
    var inputs: vec4<f32>;
    var places: array<Place, {{tile.rows * leader.matrices | length}}>;
  #call(job) own_job(led)
        inputs = {{job.name}}_inputs(first, thread);
        places = {{job.name}}_strands(first + unpaired(thread) / {{tile.lanes * x.streams}} * {{tile.rows}}, {{job.rows - 1}});
  #endcall
    if thread < {{threads}} {
        {{leader.name}}_dot(unpaired(thread), places, array({% for t in range(tile.group) %}first_token + {{t}}, {% endfor %}));
    }
    workgroupBarrier();
  #call(job) own_job(led)
        {{job.name}}_end(thread, first, inputs);
  #endcall
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = id.y * {{grid_width}} + id.x;
    let group = index / {{tokens // tile.group}};
    first_token = index % {{tokens // tile.group}} * {{tile.group}};
    stage_codebooks(thread);
    {{"if thread >= " ~ threads ~ " { begin_input(thread - " ~ threads ~ "); }" if spare else "begin_input(thread);"}}
#for leader in jobs if leader.leader == leader.name
    {{"" if loop.first else "else "}}if group < {{(jobs | selectattr("leader", "eq", leader.name) | last).groups.end}} { {{leader.name}}(thread, group); }
#endfor
#if x.norm == "measure"
    if group == 0 { publish_scales(thread); }
#endif
}
