// Products of small square fragments, f16 in and f32 out, by teams of `unit.team` threads.
//
// Where the device has cooperative matrices, a team is a subgroup. Elsewhere 16 threads each hold four sums of an
// 8×8 fragment. Addresses and strides count quads of numbers; a kernel names its team's thread `lane`.

// Comes first in a kernel.
#macro prelude()
  #if unit.native
enable f16;
enable wgpu_cooperative_matrix;
// naga cannot see that a branch on the team is uniform within a subgroup.
diagnostic(off, derivative_uniformity);

    #set square = "coop_mat" ~ unit.side ~ "x" ~ unit.side
alias Left = {{square}}<f16, A>;
alias Right = {{square}}<f16, B>;
alias Sum = {{square}}<f32, C>;
  #else
alias Sum = vec4<f32>;

fn widen(halves: vec2<u32>) -> vec4<f32> { return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y)); }

fn multiply_add_quad(left: vec4<f32>, right: mat4x4<f32>, sum: Sum) -> Sum {
    return fma(vec4(left.w), right[3], fma(vec4(left.z), right[2], fma(vec4(left.y), right[1], fma(vec4(left.x), right[0], sum))));
}
  #endif

const SIDE = {{unit.side}}u;
const TEAM = {{unit.team}}u;
// The quads along the inner dimension that one product covers.
const REACH = {{unit.side // 4 if unit.native else 1}}u;
#endmacro

// Between a team's uses of workgroup memory that is its own. All teams must reach it.
#macro team_barrier()
{{"subgroupBarrier();" if unit.native else "workgroupBarrier();"}}
#endmacro

// Metal loads fragments only from arrays of scalars.
#macro element(scalar)
{{ scalar if unit.scalars else "vec4<" ~ scalar ~ ">" }}
#endmacro

#macro address(array, at, stride)
&{{array}}[({{at}}) * {{4 if unit.scalars else 1}}], {{stride}} * {{4 if unit.scalars else 1}}u
#endmacro

#macro assign(array, value)
  #if unit.scalars
    #for i in range(4)
    {{array}}[4 * at + {{i}}] = {{value}}[{{i}}];
    #endfor
  #else
    {{array}}[at] = {{value}};
  #endif
#endmacro

// Fragments load from multiples of 16 bytes, and drivers align an array only to its element. So a kernel's other
// variables in workgroup memory must all have such sizes.
//
// Operands in workgroup memory, written by `name_put` (a quad) and `name_put_piece` (two quads of f16).
#macro halves(name, quads)
  #if unit.native
var<workgroup> {{name}}: array<{{element("f16") | trim}}, {{quads * (4 if unit.scalars else 1)}}>;

fn {{name}}_put_halves(at: u32, value: vec4<f16>) {
{{ assign(name, "value") }}
}

fn {{name}}_put(at: u32, value: vec4<f32>) { {{name}}_put_halves(at, vec4<f16>(value)); }

fn {{name}}_put_piece(at: u32, piece: vec4<u32>) {
    {{name}}_put_halves(at, bitcast<vec4<f16>>(piece.xy));
    {{name}}_put_halves(at + 1, bitcast<vec4<f16>>(piece.zw));
}
  #else
var<workgroup> {{name}}: array<vec2<u32>, {{quads}}>;

fn {{name}}_put(at: u32, value: vec4<f32>) { {{name}}[at] = vec2(pack2x16float(value.xy), pack2x16float(value.zw)); }

fn {{name}}_put_piece(at: u32, piece: vec4<u32>) {
    {{name}}[at] = piece.xy;
    {{name}}[at + 1] = piece.zw;
}
  #endif
#endmacro

// Sums in workgroup memory, with `name_get` and `name_put`.
#macro floats(name, quads)
var<workgroup> {{name}}: array<{{element("f32") | trim}}, {{quads * (4 if unit.scalars else 1)}}>;

fn {{name}}_get(at: u32) -> vec4<f32> {
  #if unit.scalars
    return vec4({% for i in range(4) %}{{name}}[4 * at + {{i}}], {% endfor %});
  #else
    return {{name}}[at];
  #endif
}

fn {{name}}_number(i: u32) -> f32 { return {{name}}{{"[i]" if unit.scalars else "[i / 4][i % 4]"}}; }

fn {{name}}_put(at: u32, value: vec4<f32>) {
{{ assign(name, "value") }}
}
#endmacro

// The left operand, stored as [outer][inner].
#macro left(array, at, stride)
  #if unit.native
coopLoadT<Left>({{address(array, at, stride) | trim}})
  #else
{{array}}[{{at}} + lane / 2 * {{stride}}]
  #endif
#endmacro

// The right operand, stored as [outer][inner].
#macro right(array, at, stride)
  #if unit.native
coopLoad<Right>({{address(array, at, stride) | trim}})
  #else
transpose(mat4x4({% for i in range(4) %}widen({{array}}[{{at}} + (lane % 2 * 4 + {{i}}) * {{stride}}]), {% endfor %}))
  #endif
#endmacro

// The right operand, stored as [inner][outer].
#macro right_across(array, at, stride)
  #if unit.native
coopLoadT<Right>({{address(array, at, stride) | trim}})
  #else
mat4x4({% for i in range(4) %}widen({{array}}[{{at}} + {{i}} * {{stride}} + lane % 2]), {% endfor %})
  #endif
#endmacro

#macro accumulate(sum, left, right)
{{sum}} = {{"coopMultiplyAdd(" ~ left if unit.native else "multiply_add_quad(widen(" ~ left ~ ")"}}, {{right}}, {{sum}});
#endmacro

// Sums lie as [the left's outer][the right's outer].
#macro store(sum, array, at, stride)
  #if unit.native
coopStoreT({{sum}}, {{address(array, at, stride) | trim}});
  #else
{{array}}[{{at}} + lane / 2 * {{stride}} + lane % 2] = {{sum}};
  #endif
#endmacro

#macro load(sum, array, at, stride)
  #if unit.native
{{sum}} = coopLoadT<Sum>({{address(array, at, stride) | trim}});
  #else
{{sum}} = {{array}}[{{at}} + lane / 2 * {{stride}} + lane % 2];
  #endif
#endmacro
