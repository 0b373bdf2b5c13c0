// 256 weights in 50 bytes: an f16 scale, an index per 8 weights (32), and 16 bits per unit: the top three bits
// of its indices, a 3-bit factor, and the sign of a shift by 1/8.
// An entry holds eight values plus one, the first four in its low nibbles.
#from "quant/loads.wgsl" import words
{{ words(tensor, 2, [1]) }}

struct {{W}}_Unit { scale: vec2<f32>, indices: u32, top: u32 }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 50);
    let top = {{W}}_short(skip(at, 34 + unit % 8 * 2));
    return {{W}}_Unit(vec2({{W}}_half(at) * odd_number(bits(top, 12, 3))), {{W}}_words1(skip(at, 2 + unit % 8 * 4))[0], top);
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let entry = entry_IQ1_S(bits(u.indices, {{j // 2 * 8}}, 8) | (bits(u.top, {{j // 2 * 3}}, 3) << 8));
    return affine(entry, {{15 * 16 ** (j % 2)}}, {{1 / 16 ** (j % 2)}}, select(-0.875, -1.125, u.top >= 0x8000));
}
#endfor
