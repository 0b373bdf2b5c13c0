// The core of every matrix product.
//
// A team of `tile.lanes` threads per stream takes `tile.rows` rows of each matrix. Each lane decodes a unit once
// and applies it to every token. The order of a sum depends on `tile.lanes` alone, so no other part of the tile,
// and no window size, changes a bit of it. In a paired tile, a team's threads are every second one.
#from "quant/weights.wgsl" import row_place

// Declares where a workgroup's sums go, as [team][token][row][matrix][stream][part]. Lanes are summed by shuffles
// in runs of `tile.run`, each of which leaves a part. `capacity` is the most tokens.
#macro totals(name, tile, capacity, most_matrices, teams, streams)
  #set parts = tile.lanes // tile.run
const {{name}}_PER_TEAM = {{capacity * tile.rows * most_matrices * streams * parts}}u;
var<workgroup> {{name}}: array<f32, {{teams}} * {{name}}_PER_TEAM>;

// `row` counts from the first team's first.
fn {{name}}_total(row: u32, token: u32, matrix: u32, matrices: u32, stream: u32) -> f32 {
    let index = (token * {{tile.rows}} + row % {{tile.rows}}) * matrices + matrix;
    let at = row / {{tile.rows}} * {{name}}_PER_TEAM + (index * {{streams}} + stream) * {{parts}};
    var sum = {{name}}[at];
  #for part in range(1, parts)
    sum += {{name}}[at + {{part}}];
  #endfor
    return sum;
}
#endmacro

// Declares `name(first, last)`: the strands of a team, which are its rows of each matrix, clamped to `last`.
#macro strands(name, tile, matrices)
fn {{name}}(first: u32, last: u32) -> array<Place, {{tile.rows * matrices | length}}> {
    return array(
  #for row in range(tile.rows)
    #for m in matrices
        {{ row_place(m, "min(first + " ~ row ~ ", last)") }},
    #endfor
  #endfor
    );
}
#endmacro

// Multiplies strands, of any views of the tensors of `matrices`, by the `tokens` rows `inputs` of the binding `x`.
#macro dot(name, sums, tile, matrices, x, columns, streams, tokens)
  #set units = columns // 32
  #set stream_units = units // streams
  #set count = tile.rows * matrices | length
  #set parts = tile.lanes // tile.run
  #set decoders = (matrices * tile.rows) | map(attribute="tensor") | list
fn {{name}}(thread: u32, places: array<Place, {{count}}>, inputs: array<u32, {{tokens}}>) {
    let lane = thread % {{tile.lanes}};
    let stream = thread / {{tile.lanes}} % {{streams}};
  #for i in range(tokens * count)
    var sum{{i}} = 0.0;
  #endfor

    for (var step = 0u; step < {{(stream_units + tile.lanes - 1) // tile.lanes}}; step++) {
  #if stream_units % tile.lanes
        if step * {{tile.lanes}} + lane >= {{stream_units}} { break; }
  #endif
        let unit = stream * {{stream_units}} + step * {{tile.lanes}} + lane;
  #for m in matrices * tile.rows
    #set s = loop.index0
    #set step_bytes = tile.lanes * 32 // m.block.weights * m.block.bytes
    #if tile.lanes * 32 % m.block.weights or step_bytes % 4 or tile.lanes > stream_units
        let unit{{s}} = {{m.tensor}}_open(places[{{s}}], unit);
    #else
        let ahead{{s}} = Place(places[{{s}}].bank, places[{{s}}].byte, step * {{step_bytes}});
        let unit{{s}} = {{m.tensor}}_open(ahead{{s}}, stream * {{stream_units}} + lane);
    #endif
  #endfor
  #for i in range(tokens * count)
        var part{{i}} = select(sum{{i}}, 0.0, {{decoders[i % count]}}_SCALED);
  #endfor
  #for j in range(8)
    #for t in range(tokens)
        let x{{j}}_{{t}} = {{x}}[inputs[{{t}}] * {{8 * units}} + unit + {{j * units}}];
    #endfor
    #for W in decoders
        let w{{j}}_{{loop.index0}} = {{W}}_four{{j}}(unit{{loop.index0}});
    #endfor
    #for axis in "xyzw"
      #for i in range(tokens * count)
        part{{i}} = fma(w{{j}}_{{i % count}}.{{axis}}, x{{j}}_{{i // count}}.{{axis}}, part{{i}});
      #endfor
    #endfor
    #for i in range(tokens * count) if j % 4 == 3
      #set W = decoders[i % count]
        if {{"true" if j == 7 else W ~ "_HALVES"}} {
            sum{{i}} = select(part{{i}}, fma(unit{{i % count}}.scale[{{j // 4}}], part{{i}} * {{W}}_GAIN, sum{{i}}), {{W}}_SCALED);
            part{{i}} = 0.0;
        }
    #endfor
  #endfor
    }

    // While a lane holds an even number of sums, it trades half of them away, which halves the shuffles.
    var held = 0u;
    var writes = true;
  #set left = namespace(count=tokens * count)
  #for mask in [1, 2, 4, 8, 16] if mask < tile.run
    let upper{{mask}} = (lane & {{mask}}) != 0;
    #if left.count % 2 == 0
      #set left.count = left.count // 2
      #for i in range(left.count)
    sum{{i}} = trade(sum{{i}}, sum{{i + left.count}}, upper{{mask}}, {{2 * mask if tile.paired else mask}});
      #endfor
    held += select(0u, {{left.count}}u, upper{{mask}});
    #else
      #for i in range(left.count)
    sum{{i}} += subgroupShuffleXor(sum{{i}}, {{2 * mask if tile.paired else mask}}u);
      #endfor
    writes &= !upper{{mask}};
    #endif
  #endfor
    if writes {
        let at = thread / {{tile.lanes * streams}} * {{sums}}_PER_TEAM + (held * {{streams}} + stream) * {{parts}} + lane / {{tile.run}};
  #for i in range(left.count)
        {{sums}}[at + {{i * streams * parts}}] = sum{{i}};
  #endfor
    }
}
#endmacro

#macro steps()
fn trade(low: f32, high: f32, upper: bool, mask: u32) -> f32 {
    return select(low, high, upper) + subgroupShuffleXor(select(high, low, upper), mask);
}
#endmacro
