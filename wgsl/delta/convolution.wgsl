// `projected(token, channel)`: four channels of [q; k; v].
#macro projections()
var<storage, read> q: array<vec4<f32>>; // [tokens][KEY_HEADS][QUADS]
var<storage, read> k: array<vec4<f32>>; // [tokens][KEY_HEADS][QUADS]
var<storage, read> v: array<vec4<f32>>; // [tokens][HEADS][QUADS]

fn projected(token: u32, channel: u32) -> vec4<f32> {
    const KEYS = KEY_HEADS * QUADS;
    if channel < KEYS { return q[token * KEYS + channel]; }
    if channel < 2 * KEYS { return k[token * KEYS + channel - KEYS]; }
    return v[token * HEADS * QUADS + channel - 2 * KEYS];
}
#endmacro

// Declares `convolved`: the SiLU of four channels' convolution over the inputs from `input{first}` on, oldest first.
// `taps0`, `taps1`, … hold the channels' taps, one channel after another.
#macro convolved(taps, first)
    var sum = vec4(0.0);
  #for tap in range(taps)
    sum = fma(vec4({% for c in range(4) %}taps{{(c * taps + tap) // 4}}[{{(c * taps + tap) % 4}}], {% endfor %}), input{{first + tap}}, sum);
  #endfor
    let convolved = vec4(silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w));
#endmacro
