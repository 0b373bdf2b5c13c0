// 256 weights in 210 bytes: low nibbles (128), top two bits (64), a signed factor per 16 weights (16), an f16 scale.
#from "quant/loads.wgsl" import words
#set decoder.folds = true
#set decoder.halves = true
{{ words(tensor, 2, [8]) }}

struct {{W}}_Unit { scale: vec2<f32>, index: u32, low: array<u32, 8>, top: array<u32, 8> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * 210);
    let index = unit % 8;
    let pair = {{W}}_short(skip(at, 192 + 2 * index));
    let factors = bitcast<vec2<i32>>(vec2(pair << 24, pair << 16)) >> vec2(24);
    return {{W}}_Unit(
        {{W}}_half(skip(at, 208)) * vec2<f32>(factors),
        index % 4,
        {{W}}_words8(skip(at, index / 4 * 64 + index % 2 * 32)),
        {{W}}_words8(skip(at, 128 + index / 4 * 32)),
    );
}

#for j in range(8)
fn {{W}}_times{{j}}(u: {{W}}_Unit, factor: f32) -> vec4<f32> {
    let low = (u.low[{{j}}] >> (u.index / 2 * 4)) & 0x0f0f0f0f;
    return affine(low | (((u.top[{{j}}] >> (u.index * 2)) << 4) & 0xf0f0f0f0), 0x3f, factor, -32.0 * factor);
}
#endfor
