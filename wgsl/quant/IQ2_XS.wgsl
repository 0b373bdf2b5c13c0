// 256 weights in 74 bytes: an f16 scale, a 9-bit index and 7 signs per 8 weights (64), a 4-bit factor per 16 (8).
#from "quant/loads.wgsl" import words
#set decoder.halves = true
{{ words(tensor, 2, [2]) }}

struct {{W}}_Unit { scale: vec2<f32>, codes: array<u32, 2> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 74);
    let scale = {{W}}_half(at) * (FIELD / 64) * odd_nibbles({{W}}_byte(skip(at, 66 + unit % 8)));
    return {{W}}_Unit(scale, {{W}}_words2(skip(at, 2 + unit % 8 * 8)));
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let code = u.codes[{{j // 4}}] >> {{j // 2 % 2 * 16}};
    return signed_octet(entry_IQ2_XS(code & 511), with_parity(bits(code, 9, 7)), 0)[{{j % 2}}];
}
#endfor
