// Norms and gates the delta net's heads for a token (y), with LANES threads on each.
#from "lib/reduce.wgsl" import team_sum
#include "lib/math.wgsl"

const QUADS = {{size // 4}}u;
const HEADS = {{heads}}u;
const LANES = {{lanes}}u;
#set held = size // 4 // lanes

var<storage, read> raw: array<vec4<f32>>; // [tokens][HEADS][QUADS]
var<storage, read> z: array<vec4<f32>>; // [tokens][HEADS][QUADS]
var<storage, read> gain: array<vec4<f32>>; // [QUADS]
var<storage, read_write> out: array<vec4<f32>>; // [tokens][HEADS][QUADS]

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= HEADS * LANES { return; }
    let at = (id.y * HEADS + id.x / LANES) * QUADS + id.x % LANES;
    var squares = 0.0;
#for i in range(held)
    let four{{i}} = raw[at + {{i}} * LANES];
    let gate{{i}} = z[at + {{i}} * LANES];
    squares += sum_of(four{{i}} * four{{i}});
#endfor
    {{ team_sum("squares", lanes) }}
    let scale = inverse_rms(squares, {{size}}, {{epsilon}});
#for i in range(held)
    let opened{{i}} = vec4({% for c in range(4) %}{{"sigmoid" if sigmoid_gate else "silu"}}(gate{{i}}[{{c}}]), {% endfor %});
    out[at + {{i}} * LANES] = four{{i}} * gain[{{i}} * LANES + id.x % LANES] * scale * opened{{i}};
#endfor
}
