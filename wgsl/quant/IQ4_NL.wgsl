// Also IQ4_XS. A unit is 16 bytes of indices into 16 levels, the low nibbles first.
// IQ4_NL: 32 weights after an f16 scale.
// IQ4_XS: 256 weights after an f16 scale, and the top two bits (2 bytes) and low nibbles (4) of a factor per unit.
#from "quant/loads.wgsl" import words
{{ words(tensor, 2 if tensor.format == "IQ4_NL" else 4, [4]) }}

struct {{W}}_Unit { scale: vec2<f32>, codes: array<u32, 4> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
#if tensor.format == "IQ4_NL"
    let at = skip(row, unit * 18);
    return {{W}}_Unit(vec2({{W}}_half(at)), {{W}}_words4(skip(at, 2)));
#else
    let at = skip(row, unit / 8 * 136);
    let index = unit % 8;
    let header = {{W}}_load(at, 0);
    let factor = bits({{W}}_load(at, 1), 4 * index, 4) | (bits(header, 16 + 2 * index, 2) << 4);
    return {{W}}_Unit(vec2(unpack2x16float(header).x * (f32(factor) - 32.0)), {{W}}_words4(skip(at, 8 + 16 * index)));
#endif
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    return vec4({% for i in range(4) %}entry_{{tensor.format}}(bits(u.codes[{{j % 4}}], {{8 * i + j // 4 * 4}}, 4)), {% endfor %});
}
#endfor
