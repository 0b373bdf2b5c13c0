// Gates the n-gram value into a stream, and adds it and its dilated convolution to the residual.
// A workgroup takes one stream of one sequence, token after token.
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
{{ writer("mixed", out) }}
{{ across_workgroup(512) }}

@compute @workgroup_size(512)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if window.tokens[id.y].first != id.y { return; }
    let ring = window.tokens[id.y].sequence * RING;
    for (var token = id.y; token < window.tokens[id.y].end; token++) {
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
            var sum = convolution[channel * {{taps}} + {{taps - 1}}] * normed;
#for tap in range(taps - 1)
  #set back = (taps - 1 - tap) * dilation
            if position >= {{back}} {
                sum = fma(convolution[channel * {{taps}} + {{tap}}], history[(ring + (position - {{back}}) % RING) * ALL + channel], sum);
            }
#endfor
            history[(ring + position % RING) * ALL + channel] = normed;
            let x = fma(sum, sigmoid(sum), fma(gate, v, stream[token * ALL + channel]));
            mixed_store(token, channel, x, mixed_gain_at(channel));
        }
    }
}
