//! Attention, from a layer's normed input to the residual.

use super::{Net, Products, rope};
use crate::Result;
use crate::graph::{Attention, Finish, Indexer, MAX_HEAD_SIZE, Op, Pairing, Reach, Residual, Rope, Source, Value};

/// What an architecture fixes about its attention.
#[derive(Clone, Copy)]
pub struct AttentionStyle {
    pub pairing: Pairing,
    /// Each head of q and k is normed.
    pub head_norms: bool,
    /// Each head of q is followed by a gate for its output.
    pub gated: bool,
    pub sinks: bool,
}

impl AttentionStyle {
    pub const PLAIN: Self = Self { pairing: Pairing::Halves, head_norms: false, gated: false, sinks: false };
}

/// What a model's attention layers share.
pub struct Heads {
    style: AttentionStyle,
    count: usize,
    key_count: usize,
    size: usize,
    scale: f32,
    rope: Rope,
    angles: Value,
}

/// Which earlier positions a layer sees.
#[derive(Clone, Copy)]
pub enum Span {
    All,
    Sliding(usize),
    /// The blocks of this many positions that the layer's indexer picks.
    Selected {
        block: usize,
        angles: Value,
    },
}

impl Net<'_> {
    /// Comes first, so that the host feeds the angles once and before anything runs.
    pub fn heads(&mut self, style: AttentionStyle) -> Result<Heads> {
        const SIZE: &str = "attention.key_length";
        const VALUE_SIZE: &str = "attention.value_length";
        let file = &self.file;
        let count = file.size("attention.head_count")?;
        let key_count = file.size_or("attention.head_count_kv", count)?;
        let size = file.bounded(SIZE, file.size_or(SIZE, self.width / count)?, MAX_HEAD_SIZE)?;
        if file.size_or(VALUE_SIZE, size)? != size {
            return Err(file.key_error(VALUE_SIZE, format!("must be the keys' length, {size}")));
        }
        let scale = file.factor("attention.scale")?.unwrap_or((size as f32).sqrt().recip());
        let rope = rope::read(file, size, style.pairing)?;
        let angles = self.angles(&rope, 1);
        Ok(Heads { style, count, key_count, size, scale, rope, angles })
    }

    /// Comes straight after [`heads`](Self::heads), for the same reason.
    pub fn selected_span(&mut self, heads: &Heads, block: usize) -> Span {
        Span::Selected { block, angles: self.angles(&heads.rope, block) }
    }

    fn angles(&mut self, rope: &Rope, block: usize) -> Value {
        self.feed(Source::Angles { rope: rope.clone(), block }, 2 * rope.dimensions)
    }

    pub fn attention(&mut self, heads: &Heads, span: Span, x: Value, residual: Residual) -> Result<Value> {
        let &Heads { style, size, scale, angles, .. } = heads;
        let (width, key_width) = (heads.count * size, heads.key_count * size);
        let q_rows = if style.gated { 2 * width } else { width };
        let parts = [("attn_q", q_rows), ("attn_k", key_width), ("attn_v", key_width)];
        let [q, k, v] = self.file.stacked("attn_qkv", parts, x.width, 1)?;

        let mut products = Products::new("qkv", x);
        let (q, gate) = if style.gated {
            let [q, gate] = q.split([size, size]).map(|part| products.add(self, part));
            (q, Some(gate))
        } else {
            (products.add(self, q), None)
        };
        let [k, v] = [k, v].map(|part| products.add(self, part));
        let reach = match span {
            Span::All => Reach::All,
            Span::Sliding(window) => Reach::Sliding(window),
            Span::Selected { block, angles } => Reach::Selected(self.indexer(&mut products, block, angles)?.into()),
        };
        products.push(self);

        let head_norm = |name| style.head_norms.then(|| self.head_norm(name, size)).transpose();
        let (q_norm, k_norm) = (head_norm("attn_q_norm")?, head_norm("attn_k_norm")?);
        let sinks = style.sinks.then(|| self.gain("attn_sinks", heads.count)).transpose()?;
        let (head_size, pairing) = (size, style.pairing);
        let mixed = self.op(width, |out| {
            Op::Attention(Attention {
                q,
                k,
                v,
                head_size,
                q_norm,
                k_norm,
                angles,
                pairing,
                scale,
                sinks,
                reach,
                gate,
                out,
            })
        });
        let output = self.file.linear("attn_output", &[width, self.width])?;
        Ok(self.project("attention out", mixed, output, Finish::Residual(residual)))
    }

    fn indexer(&mut self, products: &mut Products, block: usize, block_angles: Value) -> Result<Indexer> {
        const BUDGET: &str = "attention.indexer.top_k";
        let heads = self.file.size("attention.indexer.head_count")?;
        let size = self.file.size("attention.indexer.key_length")?;
        let budget = self.file.size(BUDGET)?;
        if !budget.is_multiple_of(block) {
            return Err(self.file.key_error(BUDGET, format!("is {budget}, which is not whole blocks of {block}")));
        }
        let q = self.file.linear("indexer.q_proj", &[self.width, heads * size])?;
        let k = self.file.linear("indexer.k_proj", &[self.width, size])?;
        Ok(Indexer {
            q: products.add(self, q),
            k: products.add(self, k),
            q_norm: self.head_norm("indexer.q_norm", size)?,
            k_norm: self.head_norm("indexer.k_norm", size)?,
            block_angles,
            block,
            blocks: budget / block,
        })
    }

    /// Accepts the indexer's keys and tensors in a layer that sees everything, and so has no use for them.
    pub fn skip_indexer(&self) -> Result<()> {
        for name in ["q_proj", "k_proj", "q_norm", "k_norm"] {
            self.file.find(&format!("indexer.{name}.weight"));
        }
        for key in ["head_count", "key_length", "top_k"] {
            self.file.optional::<usize>(&format!("attention.indexer.{key}"))?;
        }
        Ok(())
    }
}
