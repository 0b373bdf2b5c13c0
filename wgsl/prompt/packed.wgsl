// Packs an input of matrix products as f16, divided by a power of two that brings its largest number near the top
// of f16's range. Whoever reads the products multiplies them by that scale.
#from "lib/reduce.wgsl" import across_workgroup

// `pack(thread, row)`, in the order of `prompt/order.wgsl`, for a workgroup. The kernel defines `source(row, quad)`.
// With a `norm`, each stream is normed.
#macro packer(width, threads, norm)
  #set streams = norm.streams if norm else 1
  #set quads = width // streams // 4
  #set held = (quads + threads - 1) // threads
  #set padded = (width + 127) // 128 * 32
#include "prompt/order.wgsl"
var<storage, read> gain: array<vec4<f32>>; // [width / 4]
var<storage, read_write> packed: array<vec2<u32>>; // [rows][padded]
var<storage, read_write> scales: array<f32>; // [rows]
{{ across_workgroup(threads) }}

fn pack(thread: u32, row: u32) {
  #for s in range(streams)
    #for i in range(held)
    let quad{{s}}_{{i}} = {{s * quads}} + min({{i * threads}} + thread, {{quads - 1}});
    var four{{s}}_{{i}} = source(row, quad{{s}}_{{i}});
    #endfor
  #endfor
  #for first in range(0, streams, 4) if norm
    var squares{{first}} = vec4(0.0);
    #for s in range(first, streams) if s < first + 4
      #for i in range(held)
    squares{{first}}[{{s % 4}}] += select(0.0, sum_of(four{{s}}_{{i}} * four{{s}}_{{i}}), {{i * threads}} + thread < {{quads}});
      #endfor
    #endfor
    squares{{first}} = all_sum(thread, squares{{first}});
    #for s in range(first, streams) if s < first + 4
      #for i in range(held)
    four{{s}}_{{i}} *= gain[quad{{s}}_{{i}}] * inverse_rms(squares{{first}}[{{s % 4}}], {{4 * quads}}, {{norm.epsilon}});
      #endfor
    #endfor
  #endfor

    var most = vec4(0.0);
  #for s in range(streams)
    #for i in range(held)
    most = max(most, abs(four{{s}}_{{i}}));
    #endfor
  #endfor
    // The scale's biased exponent: what it divides stays below 2^15.
    let exponent = max((bitcast<u32>(all_max(thread, vec4(max(max(most.x, most.y), max(most.z, most.w)))).x) >> 23) & 0xff, 15u) - 14;
    let shrink = bitcast<f32>((254 - exponent) << 23);
    if thread == 0 { scales[row] = bitcast<f32>(exponent << 23); }
  #for s in range(streams)
    #for i in range(held)
    if {{i * threads}} + thread < {{quads}} {
        let four = four{{s}}_{{i}} * shrink;
        packed[row * {{padded}} + packed_quad(quad{{s}}_{{i}})] = vec2(pack2x16float(four.xy), pack2x16float(four.zw));
    }
    #endfor
  #endfor
    if thread < {{padded - width // 4}} { packed[row * {{padded}} + packed_quad({{width // 4}} + thread)] = vec2(0u); }
}
#endmacro
