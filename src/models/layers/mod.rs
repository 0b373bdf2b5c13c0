//! The layers that architectures are made of.

mod attention;
mod delta;
mod moe;
mod products;
mod rope;

pub use attention::{AttentionStyle, Heads, Span};
pub use delta::DeltaStyle;
pub use moe::ExpertStyle;
pub use products::Products;

use super::reader::{Linear, Reader};
use crate::Result;
use crate::graph::{
    Builder, Embed, Feed, Finish, Gain, Graph, HeadNorm, MAX_EXPERTS, MAX_TOP_K, Matrix, Norm, Op, Residual, Source,
    Value, Vector,
};

const MAX_LAYERS: usize = 1024;

/// A graph in the making, and the file that it is read from. Layers take their tensors from the file's current block.
pub struct Net<'a> {
    pub file: Reader<'a>,
    pub graph: Builder,
    /// Of one stream of the residual.
    pub width: usize,
    pub epsilon: f32,
    pub layers: usize,
    pub experts: usize,
    pub top_k: usize,
    expert_style: ExpertStyle,
}

impl<'a> Net<'a> {
    pub fn new(file: Reader<'a>, expert_style: ExpertStyle) -> Result<Self> {
        const EPSILON: &str = "attention.layer_norm_rms_epsilon";
        const DRAFTS: &str = "nextn_predict_layers";
        let layers = file.size_up_to("block_count", MAX_LAYERS)?.saturating_sub(file.optional(DRAFTS)?.unwrap_or(0));
        if layers == 0 {
            return Err(file.key_error(DRAFTS, "leaves no layers for the model itself"));
        }
        Ok(Self {
            graph: Builder::default(),
            width: file.size("embedding_length")?,
            epsilon: file.factor(EPSILON)?.ok_or_else(|| file.key_error(EPSILON, "is missing or 0"))?,
            layers,
            experts: file.size_up_to("expert_count", MAX_EXPERTS)?,
            top_k: file.size_up_to("expert_used_count", MAX_TOP_K)?,
            expert_style,
            file,
        })
    }

    pub fn finish(self, output: Value) -> Result<Graph> {
        let graph = self.graph.finish(output);
        graph.check().map_err(|cause| self.file.gguf.error(cause))?;
        Ok(graph)
    }

    /// Adds an op, given its output.
    pub fn op(&mut self, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = self.graph.value(width);
        self.graph.push(op(out));
        out
    }

    pub fn feed(&mut self, source: Source, width: usize) -> Value {
        self.op(width, |out| Op::Feed(Feed { source, out }))
    }

    pub fn embed(&mut self, streams: usize, scale: f32) -> Result<Value> {
        let table = self.embeddings()?;
        Ok(self.op(streams * self.width, |out| Op::Embed(Embed { table, scale, out })))
    }

    fn embeddings(&self) -> Result<Matrix> {
        self.file.matrix("token_embd", &[self.width, self.file.shape("token_embd")?[1]])
    }

    pub fn gain(&self, name: &str, length: usize) -> Result<Vector> {
        self.file.vector(&format!("{name}.weight"), length)
    }

    pub fn norm(&mut self, x: Value, name: &str) -> Result<Value> {
        Ok(self.norm_with(x, self.gain(name, x.width)?))
    }

    pub fn norm_with(&mut self, x: Value, gain: Vector) -> Value {
        let (streams, epsilon) = (x.width / self.width, self.epsilon);
        self.op(x.width, |out| Op::Norm(Norm { x, gain, streams, epsilon, out }))
    }

    fn head_norm(&self, name: &str, size: usize) -> Result<HeadNorm> {
        Ok(HeadNorm { gain: self.gain(name, size)?, epsilon: self.epsilon })
    }

    /// One matrix product on its own.
    pub fn project(&mut self, name: &'static str, x: Value, linear: Linear, finish: Finish) -> Value {
        let mut products = Products::new(name, x);
        let out = products.add_with(self, linear, finish);
        products.push(self);
        out
    }

    /// Leaves the blocks. The ops that follow serve only the logits.
    pub fn begin_head(&mut self, hidden: Value) {
        self.file.leave();
        self.graph.begin_head(hidden);
    }

    /// A file without an output matrix ties it to the embeddings.
    pub fn logits(&mut self, x: Value, scale: f32) -> Result<Value> {
        let table = self.embeddings()?;
        let output =
            if self.file.has("output") { self.file.linear("output", &[self.width, table.rows])? } else { table.into() };
        Ok(self.project("head", x, output, Finish::Scale(scale)))
    }

    /// The usual model: a mixer and the experts in each layer, each after a norm. Returns the logits.
    ///
    /// `mixer` takes the layer's number, its normed input and the residual to add to.
    pub fn decoder(
        &mut self,
        scales: Scales,
        experts_norm: &str,
        mixer: impl Fn(&mut Self, usize, Value, Residual) -> Result<Value>,
    ) -> Result<Value> {
        let onto = |stream| Residual { stream, gain: Gain::Constant(scales.residual) };
        let mut x = self.embed(1, scales.embedding)?;
        for layer in 0..self.layers {
            self.file.enter(layer);
            let normed = self.norm(x, "attn_norm")?;
            x = mixer(self, layer, normed, onto(x))?;
            let normed = self.norm(x, experts_norm)?;
            x = self.moe(normed, onto(x))?;
        }
        self.begin_head(x);
        let normed = self.norm(x, "output_norm")?;
        self.logits(normed, scales.logits)
    }
}

/// Factors on the embedding, on each sublayer's output, and on the logits.
#[derive(Clone, Copy)]
pub struct Scales {
    pub embedding: f32,
    pub residual: f32,
    pub logits: f32,
}

impl Scales {
    pub const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits: 1.0 };
}
