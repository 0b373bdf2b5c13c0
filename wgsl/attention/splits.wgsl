// A token's entries are cut into chunks, and chunk c goes to split c % SPLITS. Up to SHALLOW entries, a workgroup
// takes one head, which is quickest; beyond, several heads share each read of the cache.
// The order of every sum thus depends on the token's position alone.
const SPLITS = {{splits}}u;
const SHALLOW = {{shallow}}u;

fn is_deep(position: u32) -> bool { return entry_count(position) > SHALLOW; }

fn split_count(position: u32) -> u32 {
    let last = entry_count(position) - 1;
    return select(last / {{chunks.shallow}} + 1, min(last / {{chunks.deep}} + 1, SPLITS), is_deep(position));
}
