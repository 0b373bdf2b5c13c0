// One of a token's experts. Pairs are numbered token · top-k + rank.
struct Pair { expert: u32, weight: f32 }
