// Reductions in a fixed order. `subgroup` is a lower bound on the real size, and no shuffle reaches past it.

// Sums `value`, a variable, over aligned runs of `lanes` threads; at most `subgroup`.
#macro team_sum(value, lanes)
  #for mask in [1, 2, 4, 8, 16, 32] if mask < lanes
    {{value}} += subgroupShuffleXor({{value}}, {{mask}}u);
  #endfor
#endmacro

#macro team_max(value, lanes)
  #for mask in [1, 2, 4, 8, 16, 32] if mask < lanes
    {{value}} = max({{value}}, subgroupShuffleXor({{value}}, {{mask}}u));
  #endfor
#endmacro

// all_sum and all_max of a `type`, which all `threads` (a power of two) call and which all get the result of.
#macro across_workgroup(threads, type="vec4<f32>")
  #set parts = threads // subgroup
var<workgroup> reduce_parts: array<{{type}}, {{parts}}>;

fn add(a: {{type}}, b: {{type}}) -> {{type}} { return a + b; }

  #for name, combine in [("all_sum", "add"), ("all_max", "max")]
fn {{name}}(thread: u32, own: {{type}}) -> {{type}} {
    var value = own;
    #for mask in [1, 2, 4, 8, 16] if mask < subgroup
    value = {{combine}}(value, subgroupShuffleXor(value, {{mask}}u));
    #endfor
    if thread % {{subgroup}} == 0 { reduce_parts[thread / {{subgroup}}] = value; }
    workgroupBarrier();
    value = reduce_parts[thread % {{[parts, subgroup] | min}}];
    #for part in range(subgroup, parts, subgroup)
    value = {{combine}}(value, reduce_parts[{{part}} + thread % {{subgroup}}]);
    #endfor
    #for mask in [1, 2, 4, 8, 16] if mask < subgroup and mask < parts
    value = {{combine}}(value, subgroupShuffleXor(value, {{mask}}u));
    #endfor
    workgroupBarrier();
    return value;
}
  #endfor
#endmacro
