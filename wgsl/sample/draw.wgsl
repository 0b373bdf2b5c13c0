// Draws by the Gumbel trick: the winner has the highest noise less distance, where a token's distance is how far
// its logit lies below the highest, over the temperature.
#from "lib/reduce.wgsl" import across_workgroup
#include "lib/math.wgsl"
#include "lib/window.wgsl"

const VOCABULARY = {{vocabulary}}u;
const BLOCK = 1024u;
const BLOCKS = (VOCABULARY + BLOCK - 1) / BLOCK;
// No noise makes up for this distance.
const FAR = 32.0;

// `mass` and `best` are relative to `top`, the block's highest logit.
struct Block { top: f32, mass: f32, best: Draw, faults: f32 }
struct Draw { score: f32, id: u32 }

var<storage, read> logits: array<f32>; // [tokens][VOCABULARY]

{{ across_workgroup(256) }}

fn distance_to(top: f32, logit: f32, token: Token) -> f32 {
    let temperature = select(1.0, token.temperature, token.temperature > 0.0);
    return select(FAR, (top - logit) / temperature, top - logit < FAR * temperature);
}

fn hash(seed: u32) -> u32 {
    var x = (seed ^ (seed >> 16)) * 0x7feb352d;
    x = (x ^ (x >> 15)) * 0x846ca68b;
    return x ^ (x >> 16);
}

fn draw(id: u32, distance: f32, token: Token) -> Draw {
    let random = hash(hash(id ^ token.random_keys.x) + token.random_keys.y);
    // Whichever of v and 1 - v is small is exact.
    let small = (f32(min(random, ~random)) + 0.5) / 4294967296.0;
    let exponential = -select(log(small), log_one_plus(-small), random < 0x80000000);
    return Draw(select(0.0, -log(exponential), token.temperature > 0.0) - distance, id);
}

fn better(a: Draw, b: Draw) -> Draw {
    if b.score > a.score || (b.score == a.score && b.id < a.id) { return b; }
    return a;
}

fn all_best(thread: u32, own: Draw) -> Draw {
    let score = all_max(thread, vec4(own.score)).x;
    let id = -all_max(thread, vec4(select(LOWEST, -f32(own.id), own.score == score))).x;
    return Draw(score, u32(clamp(id, 0.0, f32(VOCABULARY - 1))));
}
