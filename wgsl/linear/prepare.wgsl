// Lays a value out for matrix products and applies a norm's gain, where its writer could not.
#from "lib/layout.wgsl" import place

var<storage, read> x: array<vec4<f32>>; // [tokens][width / 4]
#if has_gain
var<storage, read> gain: array<vec4<f32>>; // [width / 4]
#endif
var<storage, read_write> out: array<vec4<f32>>; // [tokens][width / 4], interleaved

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= {{out.width // 4}} { return; }
    out[{{ place(out, "id.y", "4 * id.x") }} / 4] = x[id.y * {{out.width // 4}} + id.x]{{" * gain[id.x]" if has_gain else ""}};
}
