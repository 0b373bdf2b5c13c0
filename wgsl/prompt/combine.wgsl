// Mixes a token's (y) down products in rank order for a tile of rows (x), and adds the mix to the residual.
#from "lib/stream.wgsl" import residual
#include "lib/math.wgsl"
#include "prompt/pair.wgsl"

const THREADS = 128u;
const ROWS = {{rows}}u;
#set held = tile // 128

var<storage, read> pairs: array<Pair>; // [pair]
var<storage, read> places: array<u32>; // [pair]
var<storage, read> products: array<f32>; // [place][width]
var<storage, read> scales: array<f32>; // [pair]
var<storage, read> down_bias: array<f32>; // [experts][ROWS]
var<storage, read> shared_products: array<f32>; // [tokens][width]
var<storage, read> shared_scales: array<f32>; // [tokens]
var<storage, read> shared_gate: array<f32>; // [tokens]
{{ residual("mixed", add) }}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    let first = id.x * {{tile}} + thread;
#for i in range(held)
    let row{{i}} = min(first + {{i}} * THREADS, ROWS - 1);
    var sum{{i}} = 0.0;
  #for s in range(add.streams)
    let fetched{{i}}_{{s}} = mixed_fetch(token, {{s}}, row{{i}});
  #endfor
#endfor
#for rank in range(top_k)
    {
        let pair = token * {{top_k}} + {{rank}};
        let routed = pairs[pair];
        let start = places[pair] * {{width}};
        let scale = scales[pair];
  #for i in range(held)
        sum{{i}} = fma(routed.weight, fma(products[start + row{{i}}], scale, {{"down_bias[routed.expert * ROWS + row" ~ i ~ "]" if down_biased else "0.0"}}), sum{{i}});
  #endfor
    }
#endfor
#if has_shared
    let share = shared_scales[token]{{" * sigmoid(shared_gate[token])" if has_shared_gate else ""}};
  #for i in range(held)
    sum{{i}} = fma(share, shared_products[token * {{width}} + row{{i}}], sum{{i}});
  #endfor
#endif
#for i in range(held)
    if first + {{i}} * THREADS < ROWS {
  #for s in range(add.streams)
        mixed_add(token, {{s}}, row{{i}}, fetched{{i}}_{{s}}, sum{{i}});
  #endfor
    }
#endfor
}
