//! The ops. `N(x, gain)` stands for `gain ⊙ x / √(mean(x²) + epsilon)`, and `σ` for the sigmoid.

use super::{Matrix, Value, Vector};

#[allow(clippy::large_enum_variant, reason = "a graph has a few hundred ops")]
#[derive(Clone, Debug)]
pub enum Op {
    Feed(Feed),
    Embed(Embed),
    Norm(Norm),
    Project(Project),
    Attention(Attention),
    Delta(Delta),
    Moe(Moe),
    NgramMix(NgramMix),
}

/// A value that the host supplies.
#[derive(Clone, Debug)]
pub struct Feed {
    pub source: Source,
    pub out: Value,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// Part of the window's `input`: each token's row holds all such feeds, in graph order.
    Caller,
    /// The rotation for the token's position, rounded down to a multiple of `block`.
    ///
    /// `[cos; sin]`, each `rope.dimensions` long and given per component with magnitude and sign,
    /// so that `rotated[i] = x[i]·cos[i] + x[partner(i)]·sin[i]`.
    Angles { rope: Rope, block: usize },
    /// The table rows that the latest token ids hash to. The only source that depends on ids.
    Ngram(Ngram),
}

/// Rotary position embedding over a head's first `dimensions` components (a multiple of 8).
#[derive(Clone, Debug)]
pub struct Rope {
    pub dimensions: usize,
    pub pairing: Pairing,
    /// Radians per position for each pair, with any scaling applied.
    pub frequencies: Vec<f64>,
    /// Multiplies cos and sin.
    pub magnitude: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// (2i, 2i + 1)
    Adjacent,
    /// (i, i + dimensions / 2)
    Halves,
}

/// A hashed n-gram table, which stays on disk.
#[derive(Clone, Debug)]
pub struct Ngram {
    pub table: Matrix,
    pub scale: f32,
    /// One per token of the longest n-gram.
    pub multipliers: Vec<u64>,
    /// Each head's (first row, row count): the heads of the 2-grams, then of the 3-grams, and so on.
    pub heads: Vec<(u64, u64)>,
    pub end_token: u32,
}

/// `scale · table[token]`, repeated to fill `out`.
#[derive(Clone, Debug)]
pub struct Embed {
    pub table: Matrix,
    pub scale: f32,
    pub out: Value,
}

/// `N(x, gain)` on each of `streams` equal parts. Only matrix products and [`Finish::Mix`] read `out`,
/// and a [`Project`] reads it first.
#[derive(Clone, Debug)]
pub struct Norm {
    pub x: Value,
    pub gain: Vector,
    pub streams: usize,
    pub epsilon: f32,
    pub out: Value,
}

/// Matrix products that share an input. The GPU runs them in one dispatch.
#[derive(Clone, Debug)]
pub struct Project {
    /// What profiles call it, the same in every layer.
    pub name: &'static str,
    pub x: Value,
    pub parts: Vec<Projection>,
}

/// `out = finish(y)`, where `y = matrix·x + bias`.
#[derive(Clone, Debug)]
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
    pub finish: Finish,
    pub out: Value,
}

#[derive(Clone, Debug)]
pub enum Finish {
    /// `factor · y`
    Scale(f32),
    /// `silu(factor · y)`
    Silu(f32),
    /// `silu(y) ⊙ (up·x)`
    SwiGlu {
        up: Matrix,
    },
    /// The mean over streams of `normed ⊙ σ(y)`. `normed` is a [`Norm`]'s output, as wide as `y`, and the
    /// projection has no bias.
    Mix {
        normed: Value,
    },
    Residual(Residual),
}

/// Adds a sublayer's output `y` to each stream of the residual: `out_s = stream_s + gain_s · y`.
#[derive(Clone, Debug)]
pub struct Residual {
    pub stream: Value,
    pub gain: Gain,
}

#[derive(Clone, Debug)]
pub enum Gain {
    Constant(f32),
    /// `2σ(value_s)`, with one number per stream.
    Gated(Value),
}

/// `N` on each head.
#[derive(Clone, Debug)]
pub struct HeadNorm {
    pub gain: Vector,
    pub epsilon: f32,
}

/// Causal attention. Keys (normed, then rotated) and values are cached as f16, clamped to its range.
#[derive(Clone, Debug)]
pub struct Attention {
    pub q: Value,
    pub k: Value,
    pub v: Value,
    /// A multiple of 8, at most 256.
    pub head_size: usize,
    pub q_norm: Option<HeadNorm>,
    pub k_norm: Option<HeadNorm>,
    /// From [`Source::Angles`] with a block of 1.
    pub angles: Value,
    pub pairing: Pairing,
    /// Multiplies q·k.
    pub scale: f32,
    /// Per head, a score that joins the softmax and has no value.
    pub sinks: Option<Vector>,
    pub reach: Reach,
    /// The result is multiplied by `σ(gate)`.
    pub gate: Option<Value>,
    pub out: Value,
}

/// Which earlier positions a token sees.
#[derive(Clone, Debug)]
pub enum Reach {
    All,
    /// This many, its own included.
    Sliding(usize),
    Selected(Box<Indexer>),
}

/// Picks the `blocks` best complete blocks, ties going to the lower one, plus the incomplete last one.
///
/// A block's key is the mean of its `k`, normed, rotated and cached as f16. Its score is the sum over
/// the heads of `q` (normed and rotated) of `max(0, q·key)`.
#[derive(Clone, Debug)]
pub struct Indexer {
    /// At most 8 heads, each as wide as `k`.
    pub q: Value,
    /// A multiple of 8 wide, at most 256.
    pub k: Value,
    pub q_norm: HeadNorm,
    pub k_norm: HeadNorm,
    /// From [`Source::Angles`] with this `block`.
    pub block_angles: Value,
    /// Positions per block: a power of two, at most 64.
    pub block: usize,
    pub blocks: usize,
}

/// The gated delta net, from its projections to its gated, normed heads.
#[derive(Clone, Debug)]
pub struct Delta {
    pub q: Value,
    pub k: Value,
    pub v: Value,
    pub z: Value,
    /// One per value head, before the sigmoid.
    pub beta: Value,
    /// One per value head; the decay is `exp(decay_rate · softplus(alpha + alpha_bias))`.
    pub alpha: Value,
    pub alpha_bias: Vector,
    pub decay_rate: Vector,
    /// `[channel of [q;k;v]][tap]`, oldest tap first; at most 8 taps.
    pub convolution: Vector,
    /// 16, 32, 64 or 128.
    pub head_size: usize,
    /// Value head j uses key head `j / (value heads / key heads)` if set, else `j % key heads`.
    pub grouped_heads: bool,
    /// On the output. Its epsilon also serves the L2 norms of q and k.
    pub norm: HeadNorm,
    /// The output is multiplied by `σ(z)` if set, else by `silu(z)`.
    pub sigmoid_gate: bool,
    pub out: Value,
}

/// Routes each token to `top_k` experts (at most 16, of at most 1,024), and adds their mix to the residual.
///
/// Ties go to the lower id and NaN ranks last. The weights are the softmax of the chosen scores, with
/// scores clamped to ±1e38; a chosen NaN makes them all NaN, which fails the request.
#[derive(Clone, Debug)]
pub struct Moe {
    pub x: Value,
    /// One per expert.
    pub scores: Value,
    pub top_k: usize,
    pub gate: Experts,
    pub up: Experts,
    pub down: Experts,
    pub activation: Activation,
    pub shared: Option<SharedExpert>,
    pub residual: Residual,
    pub out: Value,
}

#[derive(Clone, Debug)]
pub struct Experts {
    pub matrix: Matrix,
    /// One per row of `matrix`.
    pub bias: Option<Vector>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) · up`
    SwiGlu,
    /// `g · σ(1.702 g) · (clamp(up, -7, 7) + 1)`, where `g = min(gate, 7)`.
    ClampedSwiGlu,
}

/// Adds `σ(gate) · down·hidden` to the mix. `hidden` is projected beside the router.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    pub hidden: Value,
    pub down: Matrix,
    /// One number; without it the weight is 1.
    pub gate: Option<Value>,
}

/// Gates the n-gram `value` into each stream, and adds it and its dilated convolution to the residual.
#[derive(Clone, Debug)]
pub struct NgramMix {
    pub stream: Value,
    /// As wide as `stream`.
    pub key: Value,
    /// As wide as one stream.
    pub value: Value,
    pub key_gain: Vector,
    pub query_gain: Vector,
    pub convolution_gain: Vector,
    pub epsilon: f32,
    /// `[channel][tap]`, oldest tap first; at most 8 taps.
    pub convolution: Vector,
    /// At most 8.
    pub dilation: usize,
    pub out: Value,
}
