#from "lib/stream.wgsl" import residual

// Declares a job's bias, and where its results go.
#macro ends(job)
  #set J = job.name
var<storage, read> {{J}}_bias: array<f32>; // [rows]
  #if job.finish == "residual"
{{ residual(J, job.residual) }}
  #else
var<storage, read_write> {{J}}_out: array<f32>; // [tokens][rows]
  #endif
#endmacro

// Declares `result`, what a job that adds to no residual makes of its products `y0`, `y1`, … for `token` and `row`.
// For a mix, the kernel defines `NAME_normed_at(token, stream, row)`.
#macro finished(job)
  #if job.finish == "scale"
    let result = y0 * {{job.factor}};
  #elif job.finish == "silu"
    let result = silu(y0 * {{job.factor}});
  #elif job.finish == "swiglu"
    let result = silu(y0) * y1;
  #else
    var sum = 0.0;
    #for stream in range(job.matrices | length)
    sum = fma({{job.name}}_normed_at(token, {{stream}}, row), sigmoid(y{{stream}}), sum);
    #endfor
    let result = sum * {{1 / job.matrices | length}};
  #endif
#endmacro
