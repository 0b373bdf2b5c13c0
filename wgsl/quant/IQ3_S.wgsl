// 256 weights in 110 bytes: an f16 scale, an index per 4 weights (64), their ninth bits (8), signs (32),
// a 4-bit factor per unit (4).
#from "quant/loads.wgsl" import words
{{ words(tensor, 2, [1, 2]) }}

struct {{W}}_Unit { scale: vec2<f32>, indices: array<u32, 2>, ninth: u32, signs: u32 }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 110);
    let index = unit % 8;
    let factor = bits({{W}}_byte(skip(at, 106 + index / 2)), index % 2 * 4, 4);
    return {{W}}_Unit(
        vec2({{W}}_half(at) * (FIELD / 32) * odd_number(factor)),
        {{W}}_words2(skip(at, 2 + 8 * index)),
        {{W}}_byte(skip(at, 66 + index)),
        {{W}}_words1(skip(at, 74 + 4 * index))[0],
    );
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let entry = entry_IQ3_S(bits(u.indices[{{j // 4}}], {{j % 4 * 8}}, 8) | ((u.ninth << {{8 - j}}) & 0x100));
    return signed_quad(entry, byte_in_place(u.signs, {{j // 2}}), {{j // 2 % 2 * 8}}, {{j % 2}});
}
#endfor
