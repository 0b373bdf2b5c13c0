// The delta rule over a chunk, for some rows (x) of a value head's (y) state, which stays in registers.
// LANES threads, at most 8, share two rows. Tokens pass through workgroup memory in batches, the next one loading meanwhile.
#from "lib/reduce.wgsl" import team_sum
#from "linear/dot.wgsl" import steps
#include "lib/math.wgsl"
#include "lib/window.wgsl"
{{ steps() }}

#set threads = rows // 2 * row_lanes
#set held = size // 4 // row_lanes
#set token_quads = size // 2 + rows // 4
#set loads = (batch * token_quads + threads - 1) // threads
#set unrolled = 4
#set parts = size // 4 // lanes
const SIZE = {{size}}u;
const QUADS = SIZE / 4;
const HEADS = {{heads}}u;
const KEY_HEADS = {{key_heads}}u;
const CHANNELS = (2 * KEY_HEADS + HEADS) * QUADS; // in fours
const THREADS = {{threads}}u;
const ROWS = {{rows}}u;
const LANES = {{row_lanes}}u;
const BATCH = {{batch}}u;
const TOKEN_QUADS = {{token_quads}}u;

var<storage, read> mixed: array<vec4<f32>>; // [tokens][CHANNELS]
var<storage, read> squares: array<f32>; // [tokens][q, k][KEY_HEADS][parts]
var<storage, read> beta: array<f32>; // [tokens][HEADS]
var<storage, read> alpha: array<f32>; // [tokens][HEADS]
var<storage, read> alpha_bias: array<f32>; // [HEADS]
var<storage, read> decay_rate: array<f32>; // [HEADS]
var<storage, read_write> states: array<vec4<f32>>; // [sequence][HEADS][SIZE / 16][SIZE][4]
var<storage, read_write> raw: array<f32>; // [tokens][HEADS][SIZE]
var<workgroup> staged: array<vec4<f32>, BATCH * TOKEN_QUADS>; // [token][q, k, these rows of v]
var<workgroup> factors: array<vec4<f32>, BATCH>; // the query's scale, the key's, the decay and the strength

fn state_at(head: u32, row: u32, quad: u32) -> u32 {
    return (window.tokens[0].sequence * HEADS + head) * SIZE * QUADS + (quad / 4 * SIZE + row) * 4 + quad % 4;
}

// The squares of a token's query and key, its alpha and its beta.
fn fetch_factors(token: u32, head: u32, key_head: u32) -> vec4<f32> {
    let at = (token * 2 * KEY_HEADS + key_head) * {{parts}};
    let sums = {% for part in range(parts) %}{{" + " if part else ""}}vec2(squares[at + {{part}}], squares[at + KEY_HEADS * {{parts}} + {{part}}]){% endfor %};
    return vec4(sums, alpha[token * HEADS + head], beta[token * HEADS + head]);
}

#macro fetch(first)
  #for i in range(loads)
        loaded{{i}} = mixed[min({{first}} + (thread + {{i}} * THREADS) / TOKEN_QUADS, window.count - 1) * CHANNELS + channel{{i}}];
  #endfor
        fetched = fetch_factors(min({{first}} + thread % BATCH, window.count - 1), head, key_head);
#endmacro

// Updates the state with token `u` of a run, and leaves this lane's part of what the query reads.
#macro take(u)
        {
            let at = (run + {{u}}) * TOKEN_QUADS;
            let factor = factors[run + {{u}}];
            let values = staged[at + 2 * QUADS + own / 4];
            var even = vec2(0.0);
            var odd = vec2(0.0);
  #for i in range(held)
            let key{{i}} = staged[at + QUADS + {{i}} * LANES + lane];
            let query{{i}} = staged[at + {{i}} * LANES + lane];
    #set sum = "odd" if i % 2 else "even"
            {{sum}} = vec2(chain(state0_{{i}}, key{{i}}, {{sum}}.x), chain(state1_{{i}}, key{{i}}, {{sum}}.y));
  #endfor
            var recalled = even + odd;
            {{ team_sum("recalled", row_lanes) }}
            let change = factor.w * factor.y * fma(vec2(-factor.z * factor.y), recalled, select(values.xy, values.zw, own % 4 != 0));
  #for i in range(held)
    #for r in range(2)
            state{{r}}_{{i}} = fma(vec4(change[{{r}}]), key{{i}}, state{{r}}_{{i}} * factor.z);
            read{{2 * u + r}} = chain(state{{r}}_{{i}}, query{{i}}, read{{2 * u + r}});
    #endfor
  #endfor
        }
#endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = id.y;
    let key_head = {{"head / (HEADS / KEY_HEADS)" if grouped else "head % KEY_HEADS"}};
    let rate = decay_rate[head];
    let bias = alpha_bias[head];
    let lane = thread % LANES;
    let own = thread / LANES * 2;
    let row = id.x * ROWS + own;
#for r in range(2)
  #for i in range(held)
    var state{{r}}_{{i}} = select(states[state_at(head, row + {{r}}, {{i}} * LANES + lane)], vec4(0.0), window.tokens[0].position == 0);
  #endfor
#endfor
#for i in range(loads)
    let quad{{i}} = (thread + {{i}} * THREADS) % TOKEN_QUADS;
    let part{{i}} = quad{{i}} / QUADS;
    let channel{{i}} = select((part{{i}} * KEY_HEADS + key_head) * QUADS, (2 * KEY_HEADS + head) * QUADS + id.x * ROWS / 4, part{{i}} == 2) + quad{{i}} % QUADS;
    var loaded{{i}}: vec4<f32>;
#endfor
    var fetched: vec4<f32>;
{{ fetch("0") }}

    // Each round works on the batch before `first`. Its last loads are used only after the next round's work.
    for (var first = 0u; first < window.count + BATCH; first += BATCH) {
        for (var run = 0u; run < min(first, BATCH); run += {{unrolled}}) {
#for i in range(2 * unrolled)
            var read{{i}} = 0.0;
#endfor
#for u in range(unrolled)
{{ take(u) }}
#endfor
            // Nothing waits for the reads, so they are summed together, and each lane ends with some of its own.
#for mask in [1, 2, 4] if mask < row_lanes
  #for i in range(0, 2 * unrolled, 2 * mask)
            read{{i}} = trade(read{{i}}, read{{i + mask}}, (lane & {{mask}}) != 0, {{mask}});
  #endfor
#endfor
#for i in range(0, 2 * unrolled, row_lanes)
            let token{{i}} = run + ({{i}} + lane) / 2;
            raw[((first - BATCH + token{{i}}) * HEADS + head) * SIZE + row + lane % 2] = read{{i}} * factors[token{{i}}].x;
#endfor
        }
        workgroupBarrier();
#for i in range(loads)
        if thread + {{i}} * THREADS < BATCH * TOKEN_QUADS { staged[thread + {{i}} * THREADS] = loaded{{i}}; }
#endfor
        if thread < BATCH {
            let scales = inverseSqrt((fetched.xy + {{epsilon}}) * vec2(f32(SIZE), 1.0));
            let decay = bounded_exp(rate * softplus(fetched.z + bias));
            // Tokens past the end leave the state as it is.
            factors[thread] = select(vec4(0.0, 0.0, 1.0, 0.0), vec4(scales, decay, sigmoid(fetched.w)), first + thread < window.count);
        }
        workgroupBarrier();
{{ fetch("first + BATCH") }}
    }
#for r in range(2)
  #for i in range(held)
    states[state_at(head, row + {{r}}, {{i}} * LANES + lane)] = state{{r}}_{{i}};
  #endfor
#endfor
}
