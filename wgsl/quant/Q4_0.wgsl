// Also Q4_1, Q5_0 and Q5_1. 32 weights: an f16 step; an f16 base (_1); 32 fifth bits (Q5);
// 16 bytes, whose low nibbles come before their high ones.
#from "quant/loads.wgsl" import words
#set decoder.scaled = false
#set has_base = tensor.format[3] == "1"
#set has_fifth = tensor.format[1] == "5"
#set header = 4 if has_base else 2
#set count = 5 if has_fifth else 4
{{ words(tensor, header, [count]) }}

struct {{W}}_Unit { scale: vec2<f32>, step: f32, base: f32, words: array<u32, {{count}}> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit * {{header + 4 * count}});
    let step = {{W}}_half(at);
#if has_base
    let base = {{W}}_half(skip(at, 2));
#else
    let base = -step * {{16 if has_fifth else 8}};
#endif
    return {{W}}_Unit(vec2(1.0), step, base, {{W}}_words{{count}}(skip(at, {{header}})));
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
  #if has_fifth
    // The product moves each of four bits to bit 4 of a byte.
    let fifth = (bits(u.words[0], {{4 * j}}, 4) * 0x02040810) & 0x10101010;
    return affine(((u.words[{{1 + j % 4}}] >> {{j // 4 * 4}}) & 0x0f0f0f0f) | fifth, 0x1f, u.step, u.base);
  #else
    return affine(u.words[{{j % 4}}], {{15 * 16 ** (j // 4)}}, u.step / {{16 ** (j // 4)}}, u.base);
  #endif
}
#endfor
