// Turns a token's (y) dense products into results. Each job has its own range of workgroups (x).
#from "linear/finish.wgsl" import ends, finished
#from "prompt/columns.wgsl" import column
#include "lib/math.wgsl"
#include "prompt/order.wgsl"

const THREADS = 128u;
#set held = rows // 128

var<storage, read> products: array<f32>; // [tokens][splits][width]
var<storage, read> scales: array<f32>; // [tokens]

fn product(token: u32, column: u32) -> f32 {
    let at = token * {{splits * width}} + column;
    return products[at]{% for split in range(1, splits) %} + products[at + {{split * width}}]{% endfor %};
}

#for job in jobs
  #set J = job.name
{{ ends(job) }}
  #if job.finish == "mix"
var<storage, read> {{J}}_normed: array<u32>; // [tokens][streams][rows / 2], packed
var<storage, read> {{J}}_scales: array<f32>; // [tokens]

fn {{J}}_normed_at(token: u32, stream: u32, row: u32) -> f32 {
    let i = stream * {{job.rows}} + row;
    let start = token * {{(job.matrices | length * job.rows + 127) // 128 * 64}};
    let pair = unpack2x16float({{J}}_normed[start + 2 * packed_quad(i / 4) + i / 2 % 2]);
    return select(pair.x, pair.y, i % 2 == 1) * {{J}}_scales[token];
}
  #endif

fn {{J}}_result(token: u32, row: u32) -> f32 {
  #for view in job.matrices
    let y{{loop.index0}} = fma(product(token, {{ column(view, "row") }}), scales[token], {{J ~ "_bias[row]" if job.bias and loop.first else "0.0"}});
  #endfor
  #if job.finish == "residual"
    return y0;
  #else
{{ finished(job) }}
    return result;
  #endif
}

fn {{J}}(token: u32, first: u32) {
  #set copies = job.residual.streams if job.finish == "residual" else 0
  #for i in range(held)
    let row{{i}} = min(first + {{i}} * THREADS, {{job.rows - 1}});
    let result{{i}} = {{J}}_result(token, row{{i}});
    #for s in range(copies)
    let fetched{{i}}_{{s}} = {{J}}_fetch(token, {{s}}, row{{i}});
    #endfor
  #endfor
  #for i in range(held)
    if first + {{i}} * THREADS < {{job.rows}} {
    #for s in range(copies)
        {{J}}_add(token, {{s}}, row{{i}}, fetched{{i}}_{{s}}, result{{i}});
    #else
        {{J}}_out[token * {{job.rows}} + row{{i}}] = result{{i}};
    #endfor
    }
  #endfor
}
#endfor

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
#for job in jobs
    {{"" if loop.first else "else "}}if id.x < {{job.groups.end}} { {{job.name}}(id.y, (id.x - {{job.groups.start}}) * {{rows}} + thread); }
#endfor
}
