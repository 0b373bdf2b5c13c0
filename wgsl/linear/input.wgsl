// The input of a matrix product. A normed input arrives with its gain applied, and the product is multiplied by
// 1/RMS afterwards. The first kernel to read it measures the RMS, and publishes it for later ones.
#from "lib/reduce.wgsl" import team_sum

// Call `begin_input` before the product and `end_input` after it; `input_scale` holds after the next barrier.
#macro input(x)
  #set count = tokens * x.streams
var<storage, read> x: array<vec4<f32>>; // [tokens][columns / 4], interleaved

  #if x.norm == "measure"
    #set quads = x.width // x.streams // 4
    #set parts = 128 // subgroup
var<storage, read> x_raw: array<vec4<f32>>; // [tokens][streams][stream width / 4]
var<storage, read_write> x_scales: array<f32>; // [tokens][streams]
var<workgroup> squares: array<f32, {{count * parts}}>;

// Always 128 threads, so that the order of the sum does not depend on the tile.
fn begin_input(thread: u32) -> f32 {
    if thread < 128 {
    #for i in range(count)
        var four{{i}} = vec4(0.0);
      #for first in range(0, quads, 128)
        {
            let v = select(vec4(0.0), x_raw[{{i * quads}} + min({{first}} + thread, {{quads - 1}})], {{first}} + thread < {{quads}});
            four{{i}} = fma(v, v, four{{i}});
        }
      #endfor
        var sum{{i}} = sum_of(four{{i}});
        {{ team_sum("sum" ~ i, subgroup) }}
    #endfor
        if thread % {{subgroup}} == 0 {
    #for i in range(count)
            squares[{{i * parts}} + thread / {{subgroup}}] = sum{{i}};
    #endfor
        }
    }
    return 0.0;
}

fn end_input(thread: u32, pending: f32) {}

fn input_scale(token: u32, stream: u32) -> f32 {
    let at = (token * {{x.streams}} + stream) * {{parts}};
    var sum = squares[at];
    #for part in range(1, parts)
    sum += squares[at + {{part}}];
    #endfor
    return inverse_rms(sum, {{4 * quads}}, {{x.epsilon}});
}

fn publish_scales(thread: u32) {
    if thread < {{count}} { x_scales[thread] = input_scale(thread / {{x.streams}}, thread % {{x.streams}}); }
}
  #elif x.norm == "published"
var<storage, read> x_scales: array<f32>; // [tokens][streams]
var<workgroup> scales: array<f32, {{count}}>;

fn begin_input(thread: u32) -> f32 { return x_scales[min(thread, {{count - 1}})]; }
fn end_input(thread: u32, pending: f32) { if thread < {{count}} { scales[thread] = pending; } }
fn input_scale(token: u32, stream: u32) -> f32 { return scales[token * {{x.streams}} + stream]; }
  #else
fn begin_input(thread: u32) -> f32 { return 0.0; }
fn end_input(thread: u32, pending: f32) {}
fn input_scale(token: u32, stream: u32) -> f32 { return 1.0; }
  #endif

// A finished product. `member` is the token's index in the totals.
fn product(row: u32, member: u32, token: u32, matrix: u32, matrices: u32, bias: f32) -> f32 {
    var y = bias;
  #for stream in range(x.streams)
    y = fma(total(row, member, matrix, matrices, {{stream}}), input_scale(token, {{stream}}), y);
  #endfor
    return y;
}
#endmacro
