// The order of a packed input's columns. They come in groups of four units, the last one filled up with zeros.
// A group has the first *piece* (eight columns) of each unit, then the second of each, and so on. So four threads can
// each load a unit, from neighbouring bytes, and still decode only a quarter of it at a time.

// Where a piece of a row lies, and the reverse.
fn packed_piece(piece: u32) -> u32 { return piece / 16 * 16 + piece % 4 * 4 + piece / 4 % 4; }

fn packed_quad(quad: u32) -> u32 { return 2 * packed_piece(quad / 2) + quad % 2; }
