const MAX_WINDOW = 8u;
const MAX_SEQUENCES = 8u;
const KNOWN = 0xffffffffu;

struct Token {
    id: u32,
    // The previous window's token whose sample stands in for `id`, or KNOWN.
    source: u32,
    sequence: u32,
    position: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    random_keys: vec2<u32>,
    // The window's tokens of this sequence, as a range.
    first: u32,
    end: u32,
}

#if chunk is defined
struct Chunk { count: u32, serial: u32, tokens: array<Token> }

var<storage, read> window: Chunk;
#else
// Kernels are built for `tokens` tokens, of which the first `count` are real.
struct Window { tokens: array<Token, MAX_WINDOW>, count: u32, serial: u32 }

var<uniform> window: Window;
#endif

// A sample is NOT_FINITE if its logits were. `serial` shows the host that the window ran.
struct Results { samples: array<u32, MAX_WINDOW>, serial: u32 }
const NOT_FINITE = 0xffffffffu;
