// 256 weights in 84 bytes: 4-bit factors of step and base per 16 weights (16), two-bit codes (64), an f16 step and base.
#from "quant/loads.wgsl" import words
{{ words(tensor, 4, [8]) }}

struct {{W}}_Unit { scale: vec2<f32>, step: vec2<f32>, base: vec2<f32>, mask: u32, codes: array<u32, 8> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 84);
    let index = unit % 8;
    let factors = {{W}}_short(skip(at, 2 * index));
    let block = unpack2x16float({{W}}_load(at, 20)) * FIELD;
    let shift = index % 4 * 2;
    let unshift = bitcast<f32>((127 - shift) << 23);
    return {{W}}_Unit(
        vec2(1.0),
        block.x * unshift * fields(factors, 15).xy,
        -block.y * fields(factors >> 4, 15).xy,
        3u << shift,
        {{W}}_words8(skip(at, 16 + index / 4 * 32)),
    );
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> { return affine(u.codes[{{j}}], u.mask, u.step[{{j // 4}}], u.base[{{j // 4}}]); }
#endfor
