// 256 weights in 66 bytes: an f16 scale, then per unit four indices, and a word of four times 7 signs
// and a 4-bit factor.
#from "quant/loads.wgsl" import words
{{ words(tensor, 2, [2]) }}

struct {{W}}_Unit { scale: vec2<f32>, indices: u32, signs: u32 }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 66);
    let words = {{W}}_words2(skip(at, 2 + unit % 8 * 8));
    return {{W}}_Unit(vec2({{W}}_half(at) * (FIELD / 64) * odd_number(words[1] >> 28)), words[0], words[1]);
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let entry = entry_IQ2_XXS(bits(u.indices, {{j // 2 * 8}}, 8));
    return signed_octet(entry, with_parity(bits(u.signs, {{j // 2 * 7}}, 7)), 0)[{{j % 2}}];
}
#endfor
