// Reductions in a fixed order. `subgroup` is a lower bound on the real size, and no shuffle reaches past it.

// Sums `value`, a variable, over aligned runs of `lanes` threads; at most `subgroup`.
#macro team_sum(value, lanes)
  #for mask in [1, 2, 4, 8, 16, 32] if mask < lanes
    {{value}} += subgroupShuffleXor({{value}}, {{mask}}u);
  #endfor
#endmacro

// all_sum and all_max, which all `threads` call and which all get the result of.
#macro across_workgroup(threads)
var<workgroup> reduce_parts: array<vec4<f32>, {{threads // subgroup}}>;

fn add(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return a + b; }

  #for name, combine in [("all_sum", "add"), ("all_max", "max")]
fn {{name}}(thread: u32, own: vec4<f32>) -> vec4<f32> {
    var value = own;
    #for mask in [1, 2, 4, 8, 16, 32] if mask < subgroup
    value = {{combine}}(value, subgroupShuffleXor(value, {{mask}}u));
    #endfor
    if thread % {{subgroup}} == 0 { reduce_parts[thread / {{subgroup}}] = value; }
    workgroupBarrier();
    value = reduce_parts[0];
    #for part in range(1, threads // subgroup)
    value = {{combine}}(value, reduce_parts[{{part}}]);
    #endfor
    workgroupBarrier();
    return value;
}
  #endfor
#endmacro
