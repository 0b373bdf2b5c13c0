// 32 weights in 17 bytes: an exponent biased by 127, and E2M1 nibbles, the low ones first.
#from "quant/loads.wgsl" import words
// The scale is halved, so that every exponent gives a finite one. The gain makes up for that and for f16's bias.
#set decoder.gain = 32768
{{ words(tensor, 1, [4]) }}

struct {{W}}_Unit { scale: vec2<f32>, codes: array<u32, 4> }

fn {{W}}_open(row: Place, unit: u32) -> {{W}}_Unit {
    let at = skip(row, unit * 17);
    let exponent = {{W}}_byte(at);
    let scale = bitcast<f32>(select((exponent - 1) << 23, 0x200000u << exponent, exponent < 2));
    return {{W}}_Unit(vec2(scale), {{W}}_words4(skip(at, 1)));
}

#for j in range(8)
fn {{W}}_four{{j}}(u: {{W}}_Unit) -> vec4<f32> {
    // Each nibble becomes the top byte of an f16.
    let word = u.codes[{{j % 4}}];
  #if j < 4
    let tops = ((word << 1) & 0x0e0e0e0e) | ((word << 4) & 0x80808080);
  #else
    let tops = ((word >> 3) & 0x0e0e0e0e) | (word & 0x80808080);
  #endif
    return interleave((tops << 8) & 0xff00ff00, tops & 0xff00ff00);
}
#endfor
