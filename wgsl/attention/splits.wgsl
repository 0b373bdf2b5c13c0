// Up to SHALLOW entries, one workgroup takes all of a head. Beyond, they are cut into chunks, chunk c goes to split
// c % SPLITS, and the heads of a key head share each read of the cache.
// The order of every sum thus depends on the token's position alone.
const SPLITS = {{splits}}u;
const SHALLOW = {{shallow}}u;

fn is_deep(position: u32) -> bool { return entry_count(position) > SHALLOW; }
