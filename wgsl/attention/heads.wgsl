// Heads are handled in pieces of eight numbers, which are one load from the f16 caches.
#from "lib/reduce.wgsl" import team_sum

#macro pieces(size)
const PIECES = {{size // 8}}u;
// Threads that prepare a head; whole quads, for the norm's shuffles.
const HEAD_THREADS = (PIECES + 3) / 4 * 4;

struct Piece { low: vec4<f32>, high: vec4<f32> }

fn pack_pair(a: f32, b: f32) -> u32 {
    return pack2x16float(vec2(limit(a, -65504.0, 65504.0), limit(b, -65504.0, 65504.0)));
}

fn pack(p: Piece) -> vec4<u32> {
    return vec4(pack_pair(p.low.x, p.low.y), pack_pair(p.low.z, p.low.w), pack_pair(p.high.x, p.high.y), pack_pair(p.high.z, p.high.w));
}

fn unpack(p: vec4<u32>) -> Piece {
    return Piece(vec4(unpack2x16float(p.x), unpack2x16float(p.y)), vec4(unpack2x16float(p.z), unpack2x16float(p.w)));
}

fn dot_piece(a: Piece, b: Piece, sum: f32) -> f32 { return chain(a.high, b.high, chain(a.low, b.low, sum)); }
#endmacro

// `name(head, token, thread)`: piece `thread` of a head of the vec4 array `source`, normed if `norm`, and rotated.
// All HEAD_THREADS threads of a head call it together.
#macro rotated(name, source, size, norm, angles, rope)
  #set quads = rope.dimensions // 4
  #if norm
var<storage, read> {{name}}_gain: array<vec4<f32>>; // [head size / 4]
  #endif

fn {{name}}_gained(at: u32, i: u32) -> vec4<f32> { return {{source}}[at + i]{{" * " ~ name ~ "_gain[i]" if norm else ""}}; }

fn {{name}}_four(at: u32, token: u32, i: u32) -> vec4<f32> {
    let own = {{name}}_gained(at, i);
    let turning = min(i, {{quads - 1}});
  #if rope.adjacent
    let partner = own.yxwz;
  #else
    let partner = {{name}}_gained(at, (turning + {{quads // 2}}) % {{quads}});
  #endif
    let angle = token * {{2 * quads}} + turning;
    return select(own, fma(partner, {{angles}}[angle + {{quads}}], own * {{angles}}[angle]), i < {{quads}});
}

fn {{name}}(head: u32, token: u32, thread: u32) -> Piece {
    let at = head * 2 * PIECES;
    let i = 2 * min(thread, PIECES - 1);
    let piece = Piece({{name}}_four(at, token, i), {{name}}_four(at, token, i + 1));
  #if norm
    var four = vec4(0.0);
    #set threads = (size // 8 + 3) // 4 * 4
    #set lanes = [subgroup, 32 if threads % 32 == 0 else 16 if threads % 16 == 0 else 8 if threads % 8 == 0 else 4] | min
    #for first in range(0, size // 4, lanes)
    let i{{first}} = {{first}} + thread % {{lanes}};
    let v{{first}} = select(vec4(0.0), {{source}}[at + min(i{{first}}, 2 * PIECES - 1)], i{{first}} < 2 * PIECES);
    four = fma(v{{first}}, v{{first}}, four);
    #endfor
    var squares = sum_of(four);
    {{ team_sum("squares", lanes) }}
    let scale = inverse_rms(squares, {{size}}, {{norm.epsilon}});
    return Piece(piece.low * scale, piece.high * scale);
  #else
    return piece;
  #endif
}
#endmacro
