// 256 weights in 98 bytes: an f16 scale, an index per 4 weights (64), and per unit a word of
// four times 7 signs and a 4-bit factor. Its magnitudes are all even, and are held halved.
#from "quant/loads.wgsl" import words
{{ words(tensor, 2, [1, 2]) }}

struct {{W}}_Unit { scale: vec2<f32>, indices: array<u32, 2>, signs: u32 }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 98);
    let signs = {{W}}_words1(skip(at, 66 + unit % 8 * 4))[0];
    let scale = {{W}}_half(at) * (FIELD / 64) * odd_number(signs >> 28);
    return {{W}}_Unit(vec2(scale), {{W}}_words2(skip(at, 2 + unit % 8 * 8)), signs);
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let entry = entry_IQ3_XXS(bits(u.indices[{{j // 4}}], {{j % 4 * 8}}, 8));
    return signed_quad(entry, with_parity(bits(u.signs, {{j // 2 * 7}}, 7)), 0, {{j % 2}});
}
#endfor
