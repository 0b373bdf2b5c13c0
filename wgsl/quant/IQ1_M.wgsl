// 256 weights in 56 bytes: an index per 8 weights (32), a nibble each with its top three bits and the sign of
// a shift by 1/8 (16), and four 16-bit words: a 3-bit factor per 16 weights, and on top a nibble of the f16 scale.
// Entries are those of IQ1_S.
#from "quant/loads.wgsl" import words
#set decoder.halves = true
{{ words(tensor, 4, []) }}

struct {{W}}_Unit { scale: vec2<f32>, indices: u32, top: u32 }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 56);
    let index = unit % 8;
    let low = {{W}}_load(at, 12);
    let high = {{W}}_load(at, 13);
    let scale = bits(low, 12, 4) | ((low >> 24) & 0xf0) | ((high >> 4) & 0xf00) | ((high >> 16) & 0xf000);
    let factors = select(low, high, index >= 4) >> (index / 2 % 2 * 16 + index % 2 * 6);
    return {{W}}_Unit(
        unpack2x16float(scale).x * vec2(odd_number(factors & 7), odd_number(bits(factors, 3, 3))),
        {{W}}_load(at, index),
        {{W}}_short(skip(at, 32 + 2 * index)),
    );
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let top = u.top >> {{j // 2 * 4}};
    let entry = entry_IQ1_M(bits(u.indices, {{j // 2 * 8}}, 8) | ((top & 7) << 8));
    return affine(entry, {{15 * 16 ** (j % 2)}}, {{1 / 16 ** (j % 2)}}, select(-0.875, -1.125, (top & 8) != 0));
}
#endfor
