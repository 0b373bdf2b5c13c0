// 256 weights in 82 bytes: an f16 scale, an index per 8 weights (32), signs (32), the indices' top two bits (8),
// a 4-bit factor per 16 weights (8).
#from "quant/loads.wgsl" import words
#set decoder.halves = true
{{ words(tensor, 2, [1]) }}

struct {{W}}_Unit { scale: vec2<f32>, indices: u32, top: u32, signs: u32 }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 82);
    let index = unit % 8;
    return {{W}}_Unit(
        {{W}}_half(at) * (FIELD / 64) * odd_nibbles({{W}}_byte(skip(at, 74 + index))),
        {{W}}_words1(skip(at, 2 + 4 * index))[0],
        {{W}}_byte(skip(at, 66 + index)),
        {{W}}_words1(skip(at, 34 + 4 * index))[0],
    );
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let entry = entry_IQ2_S(bits(u.indices, {{j // 2 * 8}}, 8) | ((u.top << {{8 - j // 2 * 2}}) & 0x300));
    return signed_octet(entry, byte_in_place(u.signs, {{j // 2}}), {{j // 2 % 2 * 8}})[{{j % 2}}];
}
#endfor
