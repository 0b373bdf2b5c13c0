// Measures the RMS of `count` streams of `x`, from stream `first` on. Each takes 64 of the `threads`, whatever
// their number, so that the order of its sum is fixed. `measured` holds after the next barrier.
#from "lib/reduce.wgsl" import team_sum

#macro rms(x, count, threads)
  #set quads = x.width // x.streams // 4
  #set parts = 64 // subgroup
var<storage, read> x_raw: array<vec4<f32>>; // [tokens][streams][stream width / 4]
var<workgroup> squares: array<f32, {{count * parts}}>;

fn measure(thread: u32, first: u32) {
    let lane = thread % 64;
    for (var stream = thread / 64; stream < {{count}} && thread < {{threads // 64 * 64}}; stream += {{threads // 64}}) {
        let at = (first + stream) * {{quads}};
        var four = vec4(0.0);
  #for i in range(0, quads, 64)
    #if i + 64 <= quads
        let v{{i}} = x_raw[at + {{i}} + lane];
    #else
        let v{{i}} = select(vec4(0.0), x_raw[at + min({{i}} + lane, {{quads - 1}})], {{i}} + lane < {{quads}});
    #endif
        four = fma(v{{i}}, v{{i}}, four);
  #endfor
        var sum = sum_of(four);
        {{ team_sum("sum", subgroup) }}
        if lane % {{subgroup}} == 0 { squares[stream * {{parts}} + lane / {{subgroup}}] = sum; }
    }
}

// 1 / RMS
fn measured(stream: u32) -> f32 {
    var sum = squares[stream * {{parts}}];
  #for part in range(1, parts)
    sum += squares[stream * {{parts}} + {{part}}];
  #endfor
    return inverse_rms(sum, {{4 * quads}}, {{x.epsilon}});
}
#endmacro
