// Gates the n-gram value into a stream, and adds it and its dilated convolution to the residual.
// A workgroup takes one stream of one sequence, token after token. In a chunk it takes one token, and the
// kernel runs twice: first it only fills `fresh`, the convolution's input.
#from "lib/reduce.wgsl" import across_workgroup
#from "lib/stream.wgsl" import writer
#include "lib/math.wgsl"
#include "lib/window.wgsl"

const WIDTH = {{width}}u; // of a stream
const ALL = {{out.width}}u;
const RING = {{ring}}u;

var<storage, read> stream: array<f32>; // [tokens][ALL]
var<storage, read> key: array<f32>; // [tokens][ALL]
var<storage, read> value: array<f32>; // [tokens][WIDTH]
var<storage, read> key_gain: array<f32>; // [ALL]
var<storage, read> query_gain: array<f32>; // [ALL]
var<storage, read> convolution_gain: array<f32>; // [ALL]
var<storage, read> convolution: array<f32>; // [ALL][taps]
var<storage, read_write> history: array<f32>; // [sequence][position % RING][ALL]
var<storage, read_write> fresh: array<f32>; // [tokens][ALL]
{{ writer("mixed", out) }}
{{ across_workgroup(512) }}

fn earlier(token: u32, back: u32, channel: u32) -> f32 {
#if chunk is defined
    if back <= token { return fresh[(token - back) * ALL + channel]; }
#endif
    return history[(window.tokens[token].sequence * RING + (window.tokens[token].position - back) % RING) * ALL + channel];
}

@compute @workgroup_size(512)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
#if chunk is defined
    let end = id.y + 1;
#else
    if window.tokens[id.y].first != id.y { return; }
    let end = window.tokens[id.y].end;
#endif
    for (var token = id.y; token < end; token++) {
        var own = vec4(0.0);
        for (var i = thread; i < WIDTH; i += 512) {
            let channel = id.x * WIDTH + i;
            let k = key[token * ALL + channel];
            let q = stream[token * ALL + channel];
            let v = value[token * WIDTH + i];
            own = fma(vec4(k, q, v, k * key_gain[channel]), vec4(k, q, v, q * query_gain[channel]), own);
        }
        let sums = all_sum(thread, own);
        let match_ = sums.w * inverse_rms(sums.x, f32(WIDTH), {{epsilon}}) * inverse_rms(sums.y, f32(WIDTH), {{epsilon}}) * inverseSqrt(f32(WIDTH));
        let gate = sigmoid(select(sign(match_) * sqrt(max(abs(match_), 1e-6)), match_, is_nan(match_)));
        let scale = inverse_rms(gate * gate * sums.z, f32(WIDTH), {{epsilon}});

        let position = window.tokens[token].position;
        for (var i = thread; i < WIDTH; i += 512) {
            let channel = id.x * WIDTH + i;
            let v = value[token * WIDTH + i];
            let normed = gate * v * scale * convolution_gain[channel];
#if fills is defined
            fresh[token * ALL + channel] = normed;
#else
            var sum = convolution[channel * {{taps}} + {{taps - 1}}] * normed;
  #for tap in range(taps - 1)
    #set back = (taps - 1 - tap) * dilation
            if position >= {{back}} {
                sum = fma(convolution[channel * {{taps}} + {{tap}}], earlier(token, {{back}}, channel), sum);
            }
  #endfor
  #if chunk is undefined
            history[(window.tokens[token].sequence * RING + position % RING) * ALL + channel] = normed;
  #endif
            let x = fma(sum, sigmoid(sum), fma(gate, v, stream[token * ALL + channel]));
            mixed_store(token, channel, x, mixed_gain_at(channel));
#endif
        }
    }
}
