// Where element `i` of a value's `row` lies.
//
// Inputs of matrix products are interleaved, as [vec4 of the unit][unit], so that lanes on neighbouring units
// read neighbouring memory.
#macro place(value, row, i)
  #if value.interleaved
(({{row}}) * {{value.width}} + (({{i}}) / 4 % 8 * {{value.width // 32}} + ({{i}}) / 32) * 4 + ({{i}}) % 4)
  #else
(({{row}}) * {{value.width}} + ({{i}}))
  #endif
#endmacro
