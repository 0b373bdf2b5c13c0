// Sums the threads' shares of a head, and turns a finished sum into attention's output.
#from "lib/layout.wgsl" import place

const HEADS = {{heads}}u;
const SIZE = {{size}}u;
// A thread takes one piece, and every SHARES-th entry.
const SHARES = 256 / PIECES;

var<storage, read> sinks: array<f32>; // [HEADS]
var<storage, read> gate: array<f32>; // [tokens][HEADS][SIZE]
var<storage, read_write> out: array<f32>; // [tokens][HEADS][SIZE]
var<workgroup> shares: array<vec4<f32>, 512>; // [share][piece][2]

// Component `thread` of the sum, for the first SIZE threads.
fn sum_shares(thread: u32, own: Piece) -> f32 {
    shares[2 * thread] = own.low;
    shares[2 * thread + 1] = own.high;
    workgroupBarrier();
    var sum = 0.0;
    if thread < SIZE {
#for share in range(256 // (size // 8))
        sum += shares[{{share * size // 4}} + thread / 4][thread % 4];
#endfor
    }
    workgroupBarrier();
    return sum;
}

// `sum` and `weight` are relative to the score `top`.
fn store_result(token: u32, head: u32, i: u32, sum: f32, top: f32, weight: f32) {
    var result = sum / (weight{{" + bounded_exp(sinks[head] - top)" if has_sinks else ""}});
#if has_gate
    result *= sigmoid(gate[(token * HEADS + head) * SIZE + i]);
#endif
    out[{{ place(out, "token", "head * SIZE + i") }}] = result;
}
