// Also Q5_K. 256 weights: an f16 step and base; 12 bytes of 6-bit factors for them, a pair per unit;
// 32 bytes with a fifth bit per unit (Q5_K); 128 bytes, whose low and high nibbles serve alternate units.
#from "quant/loads.wgsl" import quads
#set decoder.scaled = false
#set has_fifth = tensor.format == "Q5_K"
{{ quads(tensor) }}

struct {{W}}_Unit {
    scale: vec2<f32>,
    step: f32,
    base: f32,
    index: u32,
    codes: array<vec4<u32>, 2>,
#if has_fifth
    fifth: array<vec4<u32>, 2>,
#endif
}

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit / 8 * {{176 if has_fifth else 144}});
    let index = unit % 8;
    let header = {{W}}_load(at, 0);
    let codes = skip(at, {{48 if has_fifth else 16}} + index / 2 * 32);
    // The last four units keep their top two bits above the six of the first four.
    let bytes = header.yzw >> vec3(index % 4 * 8);
    let late = (vec2(bytes.z, bytes.z >> 4) & vec2(0x0f)) | ((bytes.xy >> vec2(2)) & vec2(0x30));
    let factors = unpack2x16float(header.x) * vec2<f32>(select(bytes.xy & vec2(0x3f), late, index >= 4));
    return {{W}}_Unit(
        vec2(1.0), factors.x, -factors.y, index, array({{W}}_load(codes, 0), {{W}}_load(codes, 1)),
#if has_fifth
        array({{W}}_load(at, 1), {{W}}_load(at, 2)),
#endif
    );
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let word = u.codes[{{j // 4}}][{{j % 4}}];
    let shift = u.index % 2 * 4;
  #if has_fifth
    let fifth = ((u.fifth[{{j // 4}}][{{j % 4}}] >> u.index) << 4) & 0x10101010;
    return affine(((word >> shift) & 0x0f0f0f0f) | fifth, 0x1f, u.step, u.base);
  #else
    return affine(word, 15u << shift, u.step * select(1.0, 0.0625, shift != 0), u.base);
  #endif
}
#endfor
