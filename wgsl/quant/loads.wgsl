// Loads from a tensor. Its buffers are padded, so a load may pass the last byte.

// W_load(at, i): the i-th element from the one that holds `at`.
#macro elements(tensor, element, size, name="load")
  #set W = tensor.name
  #for bank in range(tensor.banks)
var<storage, read> {{W}}_bank{{bank}}: array<{{element}}>; // [rows][row bytes]
  #endfor

fn {{W}}_{{name}}(at: Place, i: u32) -> {{element}} {
    // The bound never binds. It keeps compilers from rounding the address anew for every `i`.
    let first = min(at.byte / {{size}}, {{2 ** 31 // size}}) + at.ahead / {{size}};
  #for bank in range(1, tensor.banks)
    if at.bank == {{bank}} { return {{W}}_bank{{bank}}[first + i]; }
  #endfor
    return {{W}}_bank0[first + i];
}
#endmacro

// For blocks aligned to 16 bytes.
#macro quads(tensor)
{{ elements(tensor, "vec4<u32>", 16) }}
#endmacro

// For blocks aligned to 1, 2 or 4 bytes. W_wordsN loads N words, for each N in `counts`.
// A tensor that is `wide` is loaded 16 bytes at a time, which pays where neighbouring threads are on different rows.
#macro words(tensor, alignment, counts)
  #set W = tensor.name
  #if tensor.wide is defined
{{ elements(tensor, "vec4<u32>", 16, "quad") }}

// With constant indices, compilers share the loads and most selects between words.
fn {{W}}_word(at: Place, i: u32) -> u32 {
    let quad = {{W}}_quad(at, i / 4);
    let pair = select(quad.xy, quad.zw, i % 4 >= 2);
    return select(pair.x, pair.y, i % 2 == 1);
}

fn {{W}}_load(at: Place, i: u32) -> u32 {
    let near = vec2({{W}}_word(at, i), {{W}}_word(at, i + 1));
    let pair = select(near, vec2({{W}}_word(at, i + 2), {{W}}_word(at, i + 3)), (at.byte & 8) != 0);
    return select(pair.x, pair.y, (at.byte & 4) != 0);
}
  #else
{{ elements(tensor, "u32", 4) }}
  #endif

fn {{W}}_byte(at: Place) -> u32 { return ({{W}}_load(at, 0) >> (at.byte % 4 * 8)) & 0xff; }
fn {{W}}_short(at: Place) -> u32 { return ({{W}}_load(at, 0) >> ((at.byte & 2) * 8)) & 0xffff; }
fn {{W}}_half(at: Place) -> f32 { return unpack2x16float({{W}}_short(at)).x; }

  #for count in counts
fn {{W}}_words{{count}}(at: Place) -> array<u32, {{count}}> {
    #for i in range(count + (alignment < 4))
    let word{{i}} = {{W}}_load(at, {{i}});
    #endfor
    let shift = {{"16u" if alignment == 2 else "at.byte % 4 * 8"}};
    return array(
    #for i in range(count)
      #if alignment == 4
        word{{i}},
      #else
        select(word{{i}}, (word{{i}} >> shift) | (word{{i + 1}} << ((32 - shift) % 32)), at.byte % 4 != 0),
      #endif
    #endfor
    );
}
  #endfor
#endmacro
