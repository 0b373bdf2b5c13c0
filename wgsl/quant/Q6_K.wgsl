// 256 weights in 210 bytes: low nibbles (128), top two bits (64), a signed factor per 16 weights (16), an f16 scale.
#from "quant/loads.wgsl" import words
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
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    // A high nibble is left where it is, with its top bits above it in the 16 bits around.
    let place = u.index / 2 * 4;
    let lift = 4 - u.index % 2 * 2;
    let low = 0x000f000fu << place;
    let top = 0x00300030u << place;
    let codes = interleave(
        (u.low[{{j}}] & low) | ((u.top[{{j}}] << lift) & top),
        ((u.low[{{j}}] >> 8) & low) | ((u.top[{{j}}] >> (8 - lift)) & top),
    );
    return fma(codes, vec4(select(FIELD, FIELD / 16, place != 0)), vec4(-32.0));
}
#endfor
