// Also BF16, which is the top half of an f32.
#from "quant/loads.wgsl" import quads
#set decoder.scaled = false
{{ quads(tensor) }}

struct {{W}}_Unit { scale: vec2<f32>, quads: array<vec4<u32>, 4> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit * 64);
    return {{W}}_Unit(vec2(1.0), array({% for i in range(4) %}{{W}}_load(at, {{i}}), {% endfor %}));
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    let pairs = u.quads[{{j // 2}}].{{"zw" if j % 2 else "xy"}};
  #if tensor.format == "BF16"
    return bitcast<vec4<f32>>(vec4(pairs.x << 16, pairs.x & 0xffff0000, pairs.y << 16, pairs.y & 0xffff0000));
  #else
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
  #endif
}
#endfor
