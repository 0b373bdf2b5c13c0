// Turns a finished sum into attention's output.
#from "lib/layout.wgsl" import place

const HEADS = {{heads}}u;
const SIZE = {{size}}u;

var<storage, read> sinks: array<f32>; // [HEADS]
var<storage, read> gate: array<f32>; // [tokens][HEADS][SIZE]
var<storage, read_write> out: array<f32>; // [tokens][HEADS][SIZE]

// `sum` and `weight` are relative to the score `top`.
fn store_result(token: u32, head: u32, i: u32, sum: f32, top: f32, weight: f32) {
    var result = sum / (weight{{" + bounded_exp(sinks[head] - top)" if has_sinks else ""}});
#if has_gate
    result *= sigmoid(gate[(token * HEADS + head) * SIZE + i]);
#endif
    out[{{ place(out, "token", "head * SIZE + i") }}] = result;
}
