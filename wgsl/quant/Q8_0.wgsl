// 32 weights in 34 bytes: an f16 scale, and signed bytes.
#from "quant/loads.wgsl" import words
#set decoder.folds = true
{{ words(tensor, 2, [8]) }}

struct {{W}}_Unit { scale: vec2<f32>, codes: array<u32, 8> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit * 34);
    return {{W}}_Unit(vec2({{W}}_half(at)), {{W}}_words8(skip(at, 2)));
}

#for j in range(8)
fn {{W}}_times{{j}}(u: {{W}}_Unit, factor: f32) -> vec4<f32> {
    return affine(u.codes[{{j}}] ^ 0x80808080, 0xff, factor, -128.0 * factor);
}
#endfor
