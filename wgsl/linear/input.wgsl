// The input of a matrix product. A normed input arrives with its gain applied, and the product is multiplied by
// 1/RMS afterwards. The first kernel to read it measures the RMS, and publishes it for later ones.
#from "linear/rms.wgsl" import rms

// `input_scale` holds once `begin_input` and a barrier have run.
// It covers `tokens` tokens from `first_token` on.
#macro input(x, threads, tokens)
var<private> first_token: u32;
  #set count = tokens * x.streams
var<storage, read> x: array<vec4<f32>>; // [tokens][columns / 4], interleaved

  #if x.norm == "measure"
var<storage, read_write> x_scales: array<f32>; // [tokens][streams]
{{ rms(x, count, threads) }}

fn begin_input(thread: u32) { measure(thread, first_token * {{x.streams}}); }
fn input_scale(token: u32, stream: u32) -> f32 { return measured(token * {{x.streams}} + stream); }
fn publish_scales(thread: u32) { if thread < {{count}} { x_scales[first_token * {{x.streams}} + thread] = measured(thread); } }
  #elif x.norm == "published"
var<storage, read> x_scales: array<f32>; // [tokens][streams]
var<workgroup> scales: array<f32, {{count}}>;

// Without a branch around the load, so that it can go out together with others.
fn begin_input(thread: u32) { scales[thread % {{count}}] = x_scales[first_token * {{x.streams}} + thread % {{count}}]; }
fn input_scale(token: u32, stream: u32) -> f32 { return scales[token * {{x.streams}} + stream]; }
  #else
fn begin_input(thread: u32) {}
fn input_scale(token: u32, stream: u32) -> f32 { return 1.0; }
  #endif

// A finished product. `member` is the token's index in `sums`.
fn product(row: u32, member: u32, token: u32, matrix: u32, matrices: u32, bias: f32) -> f32 {
    var y = bias;
  #for stream in range(x.streams)
    y = fma(sums_total(row, member, matrix, matrices, {{stream}}), input_scale(token, {{stream}}), y);
  #endfor
    return y;
}
#endmacro
