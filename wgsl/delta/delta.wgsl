// The gated delta net for one value head (x) of one sequence, token after token, with the state in registers.
// `lanes` threads share a row of the state.
#from "delta/convolution.wgsl" import convolved, projections
#from "lib/layout.wgsl" import place
#from "lib/reduce.wgsl" import across_workgroup, team_sum
#include "lib/math.wgsl"
#include "lib/window.wgsl"

const SIZE = {{size}}u;
const QUADS = SIZE / 4;
#set lanes = 8 if subgroup >= 8 and size >= 32 else 4
const THREADS = {{lanes}} * SIZE;
const HEADS = {{heads}}u;
const KEY_HEADS = {{key_heads}}u;
const CHANNELS = (2 * KEY_HEADS + HEADS) * QUADS; // in fours
// Long enough that a window never overwrites what another workgroup still reads.
const RING = {{ring}}u;
#set held = size // 4 // lanes

var<storage, read> z: array<f32>; // [tokens][HEADS][SIZE]
var<storage, read> beta: array<f32>; // [tokens][HEADS]
var<storage, read> alpha: array<f32>; // [tokens][HEADS]
var<storage, read> alpha_bias: array<f32>; // [HEADS]
var<storage, read> decay_rate: array<f32>; // [HEADS]
var<storage, read> convolution: array<vec4<f32>>; // [CHANNELS][4 × taps / 4]
var<storage, read> gain: array<f32>; // [SIZE]
var<storage, read_write> history: array<vec4<f32>>; // [sequence][position % RING][CHANNELS]
var<storage, read_write> states: array<vec4<f32>>; // [sequence][HEADS][SIZE / 16][row][4]
var<storage, read_write> out: array<f32>; // [tokens][HEADS][SIZE]
var<workgroup> mixed: array<vec4<f32>, 3 * QUADS>; // q, k and v after the convolution
var<workgroup> rates: vec2<f32>; // of decay and of learning

{{ across_workgroup(lanes * size, "f32") }}

{{ projections() }}
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let start = window.tokens[id.y];
    if start.first != id.y { return; }
    let head = id.x;
    let row = thread / {{lanes}};
    let lane = thread % {{lanes}};
    let state_at = (start.sequence * HEADS + head) * SIZE * QUADS + (lane / 4 * SIZE + row) * 4 + lane % 4;
#for i in range(held)
    var state{{i}} = states[state_at + {{i}} * THREADS];
#endfor
    let row_gain = gain[row];

    let key_head = {{"head / (HEADS / KEY_HEADS)" if grouped else "head % KEY_HEADS"}};
    let part = thread / QUADS;
    let channel = select(part * KEY_HEADS + key_head, 2 * KEY_HEADS + head, part >= 2) * QUADS + thread % QUADS;
    let ring = start.sequence * RING;
    // The inputs of the last taps, the newest last.
#for tap in range(taps)
    var taps{{tap}} = vec4(0.0);
    var input{{tap}} = vec4(0.0);
#endfor
    if part < 3 {
#for tap in range(taps)
        taps{{tap}} = convolution[channel * {{taps}} + {{tap}}];
#endfor
#for back in range(1, taps)
        if start.position >= {{back}} { input{{taps - back}} = history[(ring + (start.position - {{back}}) % RING) * CHANNELS + channel]; }
#endfor
    }

    for (var token = id.y; token < start.end; token++) {
        let position = start.position + token - id.y;
        let gate = z[(token * HEADS + head) * SIZE + row];
        if thread == THREADS - 1 {
            let step = softplus(alpha[token * HEADS + head] + alpha_bias[head]);
            rates = vec2(bounded_exp(decay_rate[head] * step), sigmoid(beta[token * HEADS + head]));
        }
        if part < 3 {
#for tap in range(taps - 1)
            input{{tap}} = input{{tap + 1}};
#endfor
            input{{taps - 1}} = projected(token, channel);
            history[(ring + position % RING) * CHANNELS + channel] = input{{taps - 1}};
{{ convolved(taps, 0) }}
            mixed[thread] = convolved;
        }
        workgroupBarrier();

        if position == 0 {
#for i in range(held)
            state{{i}} = vec4(0.0);
#endfor
        }
        var key_squares = vec4(0.0);
        var recalled = vec4(0.0);
#for i in range(held)
        let key{{i}} = mixed[QUADS + {{lanes * i}} + lane];
        key_squares = fma(key{{i}}, key{{i}}, key_squares);
        recalled = fma(state{{i}}, key{{i}}, recalled);
#endfor
        var of_key = vec2(sum_of(key_squares), sum_of(recalled));
        {{ team_sum("of_key", lanes) }}
        let key_scale = inverseSqrt(of_key.x + {{epsilon}});
        let decay = rates.x;
        let change = rates.y * key_scale * fma(-decay * key_scale, of_key.y, mixed[2 * QUADS + row / 4][row % 4]);

        var query_squares = vec4(0.0);
        var read = vec4(0.0);
#for i in range(held)
        state{{i}} = fma(vec4(change), key{{i}}, state{{i}} * decay);
        let query{{i}} = mixed[{{lanes * i}} + lane];
        query_squares = fma(query{{i}}, query{{i}}, query_squares);
        read = fma(state{{i}}, query{{i}}, read);
#endfor
        if token + 1 == start.end {
#for i in range(held)
            states[state_at + {{i}} * THREADS] = state{{i}};
#endfor
        }
        var of_query = vec2(sum_of(query_squares), sum_of(read));
        {{ team_sum("of_query", lanes) }}
        let o = of_query.y * inverseSqrt((of_query.x + {{epsilon}}) * f32(SIZE));

        let normed = o * row_gain * inverse_rms(all_sum(thread, o * o), f32(THREADS), {{epsilon}});
        if lane == 0 {
            out[{{ place(out, "token", "head * SIZE + row") }}] = normed * {{"sigmoid" if sigmoid_gate else "silu"}}(gate);
        }
    }
}
