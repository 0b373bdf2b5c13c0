// 256 weights in 110 bytes: third bits (32), low two bits (64), a 6-bit factor per 16 weights (12), an f16 scale.
#from "quant/loads.wgsl" import words
#set decoder.folds = true
#set decoder.halves = true
{{ words(tensor, 2, [8]) }}

struct {{W}}_Unit { scale: vec2<f32>, index: u32, low: array<u32, 8>, third: array<u32, 8> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 110);
    let index = unit % 8;
    let low = ({{W}}_short(skip(at, 96 + index % 4 * 2)) >> (index / 4 * 4)) & 0x0f0f;
    let top = ({{W}}_short(skip(at, 104 + index % 2 * 2)) >> (index / 2 * 2)) & 0x0303;
    return {{W}}_Unit(
        {{W}}_half(skip(at, 108)) * affine(low | (top << 4), 0x3f, 1.0, -32.0).xy,
        index,
        {{W}}_words8(skip(at, 32 + index / 4 * 32)),
        {{W}}_words8(at),
    );
}

#for j in range(8)
fn {{W}}_times{{j}}(u: {{W}}_Unit, factor: f32) -> vec4<f32> {
    let low = (u.low[{{j}}] >> (u.index % 4 * 2)) & 0x03030303;
    return affine(low | (((u.third[{{j}}] >> u.index) << 2) & 0xfcfcfcfc), 7, factor, -4.0 * factor);
}
#endfor
