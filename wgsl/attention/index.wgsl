// What the indexer's kernels share. A page of the cache holds PAGE_BLOCKS block keys.
const BLOCK = {{block}}u;
const PAGE_BLOCKS = {{page // block}}u;

var<storage, read> pages: array<u32>; // [block / PAGE_BLOCKS][MAX_SEQUENCES]

// Block keys lie as [page][pieces][PAGE_BLOCKS].
fn block_key_at(sequence: u32, block: u32, piece: u32) -> u32 {
    let page = pages[block / PAGE_BLOCKS * MAX_SEQUENCES + sequence];
    return (page * {{size // 8}} + piece) * PAGE_BLOCKS + block % PAGE_BLOCKS;
}

#if chunk is defined
// Scores lie as [token][the last token's blocks].
fn score_at(token: u32, block: u32) -> u32 { return token * complete_blocks(window.count - 1) + block; }
#else
// Scores lie as [block / PAGE_BLOCKS][MAX_WINDOW][PAGE_BLOCKS], so that they grow with the cache.
fn score_at(token: u32, block: u32) -> u32 {
    return (block / PAGE_BLOCKS * MAX_WINDOW + token) * PAGE_BLOCKS + block % PAGE_BLOCKS;
}
#endif

fn complete_blocks(token: u32) -> u32 { return (window.tokens[token].position + 1) / BLOCK; }
