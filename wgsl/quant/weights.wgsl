// Binds tensors and gives each the decoder of its format. For a tensor W, the format's file defines
//   W_open(row: Place, unit: u32) -> W_Unit   loads a unit of 32 consecutive weights
//   W_four0 … W_four7(W_Unit) -> vec4<f32>    decode four of them
//   W_Unit.scale: vec2<f32>                   multiplies the first and the last 16
//   decoder.scaled                            (optional) is false where the scale is always 1
//   decoder.halves                            (optional) says that those two may differ
//   decoder.gain                              (optional) multiplies them first, where the scale lacks the range
//   decoder.folds                             (optional) says that W_times0 … (W_Unit, factor) stand for the fours
// W_scaled0 … W_scaled7(W_Unit) are four whole weights, and W_row(row: u32) -> Place finds a row.
// The whole workgroup calls `stage_codebooks` first.

// The Place of a row of a matrix, which is a view of a tensor.
#macro row_place(view, row)
{{view.tensor}}_row({{view.first}} + {{row if view.run == view.stride else row ~ " / " ~ view.run ~ " * " ~ view.stride ~ " + " ~ row ~ " % " ~ view.run}})
#endmacro

#macro declare(tensors, codebooks, staged, threads)
#include "quant/fields.wgsl"

// A tensor larger than a binding is cut into banks of whole rows.
// `ahead` is a further, aligned number of bytes. A loop that moves only that works out each alignment once.
struct Place { bank: u32, byte: u32, ahead: u32 }

fn skip(at: Place, bytes: u32) -> Place { return Place(at.bank, at.byte + bytes, at.ahead); }

#for book in codebooks
  #if book.compact and chunk is defined and not staged
var<storage, read> codebook_{{book.format}}: array<u32>; // [{{book.entries}}][2], then [{{book.entries}}]
fn entry_{{book.format}}(i: u32) -> vec2<u32> { return unfold_octet(codebook_{{book.format}}[{{2 * book.entries}} + i]); }
  #else
var<storage, read> codebook_{{book.format}}: array<{{book.element}}>; // [{{book.entries}}]
    #if staged
var<workgroup> staged_{{book.format}}: array<{{book.element}}, {{book.entries}}>;
    #endif
fn entry_{{book.format}}(i: u32) -> {{book.element}} { return {{"staged" if staged else "codebook"}}_{{book.format}}[i]; }
  #endif
#endfor

fn stage_codebooks(thread: u32) {
    copy_codebooks(thread);
    {{"workgroupBarrier();" if staged and codebooks else ""}}
}

fn copy_codebooks(thread: u32) {
#for book in codebooks if staged
  #for first in range(0, book.entries, threads)
    if {{first}} + thread < {{book.entries}} { staged_{{book.format}}[{{first}} + thread] = codebook_{{book.format}}[{{first}} + thread]; }
  #endfor
#endfor
}

#for tensor in tensors
  #set W = tensor.name
fn {{W}}_row(row: u32) -> Place {
  #if tensor.banks == 1
    return Place(0, row * {{tensor.row_bytes}}, 0);
  #else
    return Place(row / {{tensor.bank_rows}}, row % {{tensor.bank_rows}} * {{tensor.row_bytes}}, 0);
  #endif
}
  #set decoder = namespace(gain=1, folds=false, halves=false, scaled=true)
  #include "quant/" ~ tensor.format ~ ".wgsl"
  #for j in range(8)
    #if decoder.folds
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> { return {{W}}_times{{j}}(u, 1.0); }
fn {{W}}_scaled{{j}}(u: {{W}}_Unit) -> vec4<f32> { return {{W}}_times{{j}}(u, u.scale[{{j // 4}}]); }
    #else
fn {{W}}_scaled{{j}}(u: {{W}}_Unit) -> vec4<f32> { return {{W}}_four{{j}}(u) * (u.scale[{{j // 4}}] * {{W}}_GAIN); }
    #endif
  #endfor
const {{W}}_GAIN = {{decoder.gain}};
const {{W}}_SCALED = {{"true" if decoder.scaled else "false"}};
const {{W}}_HALVES = {{"true" if decoder.halves else "false"}};
#endfor
#endmacro
