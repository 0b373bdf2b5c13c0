// Writes the residual. If a norm follows, its gain is applied here, and its reader divides by the RMS.
#from "lib/layout.wgsl" import place

#macro writer(name, out)
var<storage, read_write> {{name}}_out: array<f32>; // [tokens][width]
  #if out.normed
var<storage, read> {{name}}_norm_gain: array<f32>; // [width]
var<storage, read_write> {{name}}_normed: array<f32>; // [tokens][width], interleaved
  #endif

fn {{name}}_gain_at(i: u32) -> f32 { return {{name ~ "_norm_gain[i]" if out.normed else "1.0"}}; }

fn {{name}}_store(token: u32, i: u32, x: f32, norm_gain: f32) {
    {{name}}_out[{{ place(out, "token", "i") }}] = x;
  #if out.normed
    {{name}}_normed[{{ place(out.normed, "token", "i") }}] = x * norm_gain;
  #endif
}
#endmacro

// Adds a sublayer's output to each of `streams` streams. Fetching is apart from adding, so that a kernel can
// start those loads before its matrix product.
#macro residual(name, add)
{{ writer(name, add.out) }}
var<storage, read> {{name}}_stream: array<f32>; // [tokens][streams][width]
  #if add.gated
var<storage, read> {{name}}_gates: array<f32>; // [tokens][streams]
  #endif

fn {{name}}_fetch(token: u32, stream: u32, row: u32) -> vec3<f32> {
    let i = stream * {{add.out.width // add.streams}} + row;
  #if add.gated
    let gate = {{name}}_gates[token * {{add.streams}} + stream];
  #else
    let gate = 0.0;
  #endif
    return vec3({{name}}_stream[token * {{add.out.width}} + i], gate, {{name}}_gain_at(i));
}

fn {{name}}_add(token: u32, stream: u32, row: u32, fetched: vec3<f32>, y: f32) {
    let gain = {{"2.0 * sigmoid(fetched.y)" if add.gated else add.gain}};
    {{name}}_store(token, stream * {{add.out.width // add.streams}} + row, fma(gain, y, fetched.x), fetched.z);
}
#endmacro
