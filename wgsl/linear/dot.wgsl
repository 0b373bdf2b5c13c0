// The core of every matrix product.
//
// A team of `tile.lanes` threads per stream takes `tile.rows` rows of each matrix. Each lane decodes a unit once
// and applies it to every token. The order of a sum depends on `tile.lanes` alone, so no other part of the tile,
// and no window size, changes a bit of it.

// A team's totals lie in workgroup memory as [token][row][matrix][stream][part]; `capacity` is the most tokens.
#macro totals(tile, capacity, most_matrices, teams, streams)
  #set parts = [1, tile.lanes // subgroup] | max
const TEAM = {{tile.lanes * streams}}u;
const PARTS = {{parts}}u;
const TEAM_SUMS = {{capacity * tile.rows * most_matrices * streams * parts}}u;
var<workgroup> sums: array<f32, {{teams}} * TEAM_SUMS>;

// `row` counts from the first team's first.
fn total(row: u32, token: u32, matrix: u32, matrices: u32, stream: u32) -> f32 {
    let index = (token * {{tile.rows}} + row % {{tile.rows}}) * matrices + matrix;
    let at = row / {{tile.rows}} * TEAM_SUMS + (index * {{streams}} + stream) * PARTS;
    var sum = sums[at];
  #for part in range(1, parts)
    sum += sums[at + {{part}}];
  #endfor
    return sum;
}
#endmacro

// Multiplies rows from `first` on (clamped to `last`) by the `tokens` rows `inputs` of the binding `x`.
#macro dot(name, tile, matrices, x, columns, streams, tokens)
  #set units = columns // 32
  #set stream_units = units // streams
  #set strands = tile.rows * matrices | length
fn {{name}}(thread: u32, first: u32, last: u32, inputs: array<u32, {{tokens}}>) {
    let lane = thread % {{tile.lanes}};
    let stream = thread / {{tile.lanes}} % {{streams}};
  #for row in range(tile.rows)
    let row{{row}} = min(first + {{row}}, last);
    #for m in matrices
      #set run = "row" ~ row if m.run == m.stride else "row" ~ row ~ " / " ~ m.run ~ " * " ~ m.stride ~ " + row" ~ row ~ " % " ~ m.run
    let place{{row * loop.length + loop.index0}} = {{m.tensor}}_row({{m.first}} + {{run}});
    #endfor
  #endfor
  #for i in range(tokens * strands)
    var sum{{i}} = 0.0;
  #endfor

    for (var step = 0u; step < {{(stream_units + tile.lanes - 1) // tile.lanes}}; step++) {
  #if stream_units % tile.lanes
        if step * {{tile.lanes}} + lane >= {{stream_units}} { break; }
  #endif
        let unit = stream * {{stream_units}} + step * {{tile.lanes}} + lane;
  #for s in range(strands)
        let unit{{s}} = {{matrices[s % matrices | length].tensor}}_open(place{{s}}, unit);
  #endfor
  #for half in range(2)
        {
    #for i in range(tokens * strands)
            var part{{i}} = 0.0;
    #endfor
    #for j in range(4 * half, 4 * half + 4)
      #for s in range(strands)
            let w{{j}}_{{s}} = {{matrices[s % matrices | length].tensor}}_four{{j}}(unit{{s}});
      #endfor
      #for t in range(tokens)
            let x{{j}}_{{t}} = {{x}}[inputs[{{t}}] * {{8 * units}} + unit + {{j * units}}];
        #for s in range(strands)
            part{{t * strands + s}} = chain(w{{j}}_{{s}}, x{{j}}_{{t}}, part{{t * strands + s}});
        #endfor
      #endfor
    #endfor
    #for i in range(tokens * strands)
            sum{{i}} = fma(unit{{i % strands}}.scale[{{half}}], part{{i}} * {{matrices[i % matrices | length].tensor}}_GAIN, sum{{i}});
    #endfor
        }
  #endfor
    }

    // While a lane holds an even number of sums, it trades half of them away, which halves the shuffles.
    var held = 0u;
    var writes = true;
  #set left = namespace(count=tokens * strands)
  #for mask in [1, 2, 4, 8, 16, 32] if mask < tile.lanes and mask < subgroup
    let upper{{mask}} = (lane & {{mask}}) != 0;
    #if left.count % 2 == 0
      #set left.count = left.count // 2
      #for i in range(left.count)
    sum{{i}} = trade(sum{{i}}, sum{{i + left.count}}, upper{{mask}}, {{mask}});
      #endfor
    held += select(0u, {{left.count}}u, upper{{mask}});
    #else
      #for i in range(left.count)
    sum{{i}} += subgroupShuffleXor(sum{{i}}, {{mask}}u);
      #endfor
    writes &= !upper{{mask}};
    #endif
  #endfor
    if writes {
        let at = thread / TEAM * TEAM_SUMS + (held * {{streams}} + stream) * PARTS + lane / {{subgroup}};
  #for i in range(left.count)
        sums[at + {{i * streams}} * PARTS] = sum{{i}};
  #endfor
    }
}
#endmacro

#macro steps()
fn chain(w: vec4<f32>, x: vec4<f32>, sum: f32) -> f32 {
    return fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum))));
}

fn trade(low: f32, high: f32, upper: bool, mask: u32) -> f32 {
    return select(low, high, upper) + subgroupShuffleXor(select(high, low, upper), mask);
}
#endmacro
