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
