// Decodes each token's row of the embedding into every stream. A thread takes four weights.
#from "lib/stream.wgsl" import writer
#from "quant/weights.wgsl" import declare, row_place
#include "lib/window.wgsl"

{{ declare(tensors, codebooks, false, 128) }}
{{ writer("stream", out) }}
var<storage, read> results: Results; // of the previous window

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= {{columns // 4}} { return; }
    var token = window.tokens[id.y].id;
    let source = window.tokens[id.y].source;
    if source != KNOWN { token = results.samples[source]; }
    let row = select(0, token, token < {{rows}});

    let unit = {{table.tensor}}_open({{ row_place(table, "row") }}, id.x / 8);
    var four = vec4(0.0);
#for j in range(8)
    if id.x % 8 == {{j}} { four = {{table.tensor}}_four{{j}}(unit) * {{table.tensor}}_GAIN * unit.scale[{{j // 4}}] * {{scale}}; }
#endfor
    for (var i = 4 * id.x; i < {{out.width}}; i += {{columns}}) {
#for k in range(4)
        stream_store(id.y, i + {{k}}, four[{{k}}], stream_gain_at(i + {{k}}));
#endfor
    }
}
