#from "quant/loads.wgsl" import quads
#set decoder.scaled = false
{{ quads(tensor) }}

struct {{W}}_Unit { scale: vec2<f32>, quads: array<vec4<u32>, 8> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit * 128);
    return {{W}}_Unit(vec2(1.0), array({% for i in range(8) %}{{W}}_load(at, {{i}}), {% endfor %}));
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> { return bitcast<vec4<f32>>(u.quads[{{j}}]); }
#endfor
