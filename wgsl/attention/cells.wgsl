// Keys lie as [page][KEY_HEADS][PIECES][position], and values as [page][KEY_HEADS][position][PIECES].

// `name(sequence, key head, position)`: where a position's first piece lies in the keys (x) and the values (y).
// A `ring` is one page for all positions, given as an expression; without it, `pages` lists them.
#macro cells(name, positions, ring)
fn {{name}}(sequence: u32, key_head: u32, position: u32) -> vec2<u32> {
    let page = {{ring or "pages[position / " ~ positions ~ " * MAX_SEQUENCES + sequence]"}};
    return (page * KEY_HEADS + key_head) * PIECES * {{positions}} + position % {{positions}} * vec2(1, PIECES);
}
#endmacro
