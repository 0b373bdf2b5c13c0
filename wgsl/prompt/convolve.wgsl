// The delta net's convolution, for a run of tokens (y). A thread takes four channels of [q; k; v].
#from "delta/convolution.wgsl" import convolved, projections
#from "lib/reduce.wgsl" import team_sum
#include "lib/math.wgsl"
#include "lib/window.wgsl"

const QUADS = {{size // 4}}u;
const HEADS = {{heads}}u;
const KEY_HEADS = {{key_heads}}u;
const KEYS = KEY_HEADS * QUADS;
const CHANNELS = 2 * KEYS + HEADS * QUADS; // in fours
const RING = {{ring}}u;
const LANES = {{lanes}}u;

var<storage, read> convolution: array<vec4<f32>>; // [CHANNELS][4 × taps / 4]
var<storage, read> history: array<vec4<f32>>; // [sequence][position % RING][CHANNELS]
var<storage, read_write> mixed: array<vec4<f32>>; // [tokens][CHANNELS]
var<storage, read_write> squares: array<f32>; // [tokens][2 × KEYS / LANES], of `mixed`

{{ projections() }}
fn earlier(token: u32, back: u32, channel: u32) -> vec4<f32> {
    if back <= token { return projected(token - back, channel); }
    let own = window.tokens[token];
    if back > own.position { return vec4(0.0); }
    return history[(own.sequence * RING + (own.position - back) % RING) * CHANNELS + channel];
}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    if channel >= CHANNELS { return; }
    let first = id.y * {{run}};
#for tap in range(taps)
    let taps{{tap}} = convolution[channel * {{taps}} + {{tap}}];
#endfor
#for back in range(1, taps)
    let input{{taps - 1 - back}} = earlier(first, {{back}}, channel);
#endfor
#for i in range(run)
    let input{{taps - 1 + i}} = projected(min(first + {{i}}, window.count - 1), channel);
#endfor
#for i in range(run)
    {
{{ convolved(taps, i) }}
        var sum_of_squares = sum_of(convolved * convolved);
        {{ team_sum("sum_of_squares", lanes) }}
        mixed[(first + {{i}}) * CHANNELS + channel] = convolved;
        if channel < 2 * KEYS && channel % LANES == 0 { squares[((first + {{i}}) * 2 * KEYS + channel) / LANES] = sum_of_squares; }
    }
#endfor
}
