// A product for a whole group, with one body per size. Groups of 5 to 7 take the body for 8.
#from "linear/dot.wgsl" import dot, strands

// A member's input row is its pair divided by `pairs_per_input`.
#macro grouped(name, tile, matrices, x, columns, streams, largest, pairs_per_input)
  #set sizes = [1, 2, 3, 4, 8] | select("le", largest) | list
  #for size in sizes
{{ dot(name ~ size, "sums", tile, matrices, x, columns, streams, size) }}
  #endfor
{{ strands(name ~ "_strands", tile, matrices) }}

fn {{name}}(thread: u32, first: u32, last: u32, group: Group) {
    let places = {{name}}_strands(first, last);
  #for size in sizes
    {{"" if loop.first else "else "}}{{"" if loop.last else "if group.count == " ~ size}} {
        {{name}}{{size}}(thread, places, array({% for i in range(size) %}member(group, {{i}}) / {{pairs_per_input}}, {% endfor %}));
    }
  #endfor
}
#endmacro
