// 64 weights in 18 bytes: an f16 scale, and consecutive two-bit codes for -1, 0, 1 and 2.
#from "quant/loads.wgsl" import words
#set decoder.folds = true
{{ words(tensor, 2, [2]) }}

struct {{W}}_Unit { scale: vec2<f32>, codes: array<u32, 2> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 2 * 18);
    return {{W}}_Unit(vec2({{W}}_half(at)), {{W}}_words2(skip(at, 2 + unit % 2 * 8)));
}

#for j in range(8)
fn {{W}}_times{{j}}(u: {{W}}_Unit, factor: f32) -> vec4<f32> {
    // Each mask takes a code from two bytes, so half of this is shared with the four that lie 16 bits away.
    let word = u.codes[{{j // 4}}] >> {{j % 2 * 8}};
    let codes = vec4({% for i in range(4) %}unpack2x16float(word & {{196611 * 4 ** i}}u)[{{j // 2 % 2}}], {% endfor %});
    return fma(codes, factor * (FIELD / vec4(1.0, 4.0, 16.0, 64.0)), vec4(-factor));
}
#endfor
