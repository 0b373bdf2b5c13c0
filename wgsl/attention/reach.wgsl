// What a token sees is a list of entries, each a position.
#if reach.kind == "selected"
const BLOCK = {{reach.block}}u;
const SELECTED = {{reach.blocks}}u * BLOCK;
var<storage, read> selection: array<u32>; // [tokens][blocks], ascending

fn entry_count(position: u32) -> u32 { return min(position + 1, SELECTED + (position + 1) % BLOCK); }

fn entry_position(token: u32, position: u32, entry: u32) -> u32 {
    let skipped = position + 1 - entry_count(position);
    if skipped == 0 || entry >= SELECTED { return entry + skipped; }
    return selection[(token * SELECTED + entry) / BLOCK] * BLOCK + entry % BLOCK;
}
#else
fn entry_count(position: u32) -> u32 { return {{"min(position + 1, " ~ reach.size ~ ")" if reach.kind == "sliding" else "position + 1"}}; }
fn entry_position(token: u32, position: u32, entry: u32) -> u32 { return position + 1 - entry_count(position) + entry; }
#endif
