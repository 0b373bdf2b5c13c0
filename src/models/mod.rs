//! The architectures: a file's metadata and tensors in, a graph out.

mod draft;
pub mod fixtures;
mod gpt_oss;
mod granitemoe;
mod layers;
mod qwen35moe;
mod qwen3moe;
mod qwen4exp;
mod reader;
#[cfg(test)]
mod tests;

pub use draft::{DraftBlock, Joiner, Tapped, draft_block};
use layers::{ExpertStyle, Net};
use reader::Reader;

use crate::Result;
use crate::gguf::Gguf;
use crate::graph::{Gain, Graph, Residual, Source, Value, Vector};

/// A model, ready for an executor.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// The file's `general.architecture`.
    pub name: &'static str,
    /// From a token to its logits. It has passed [`Graph::check`].
    pub graph: Graph,
    /// The count of token ids, and of logits.
    pub vocabulary: usize,
    /// The most tokens that the model was trained to see.
    pub context: usize,
    /// Without any draft block.
    pub layers: usize,
    /// Per layer.
    pub experts: usize,
    /// Experts per token and layer.
    pub top_k: usize,
}

struct Family {
    name: &'static str,
    experts: ExpertStyle,
    /// Adds all the ops, and returns the logits.
    build: fn(&mut Net) -> Result<Value>,
    draft: Option<BuildDraft>,
}

/// Adds a draft block's layer after its input. Returns the head's input, and the gain of the norm that makes
/// the block's hidden state of its residual, if one does.
type BuildDraft = fn(&mut Net, Value) -> Result<(Value, Option<Vector>)>;

const FAMILIES: [Family; 6] =
    [granitemoe::FAMILY, qwen3moe::FAMILY, gpt_oss::FAMILY, qwen35moe::NEXT, qwen35moe::FAMILY, qwen4exp::FAMILY];

/// Builds the model that a file holds.
///
/// # Errors
/// Names the architecture, key or tensor that is missing, inconsistent, past a limit or not implemented.
pub fn build(gguf: &Gguf) -> Result<Architecture> {
    let (family, mut net) = open(gguf)?;
    let context = net.file.size_up_to("context_length", u32::MAX as usize)?;
    let logits = (family.build)(&mut net)?;
    net.file.refuse_unread(net.layers..net.file.size("block_count")?)?;
    let Net { layers, experts, top_k, .. } = net;
    let graph = net.finish(logits)?;
    Ok(Architecture { name: family.name, graph, vocabulary: logits.width, context, layers, experts, top_k })
}

/// Every layer's `x += moe(rms_norm(x))` with unit gains, where `x` is the window's input. For timing the experts.
///
/// # Errors
/// As [`build`], but of the tensors only the `ffn_` matrices count.
pub fn moe_stack(gguf: &Gguf) -> Result<Graph> {
    let (_, mut net) = open(gguf)?;
    let mut x = net.feed(Source::Caller, net.width);
    for layer in 0..net.layers {
        net.file.enter(layer);
        let normed = net.norm_with(x, vec![1.0; x.width].into());
        x = net.moe(normed, Residual { stream: x, gain: Gain::Constant(1.0) })?;
    }
    net.finish(x)
}

fn open(gguf: &Gguf) -> Result<(Family, Net<'_>)> {
    let name: &str = gguf.required("general.architecture")?;
    let family = FAMILIES.into_iter().find(|family| family.name == name).ok_or_else(|| {
        let supported = FAMILIES.map(|family| family.name).join(", ");
        gguf.error(format!("architecture {name:?} is not supported; these are: {supported}"))
    })?;
    let net = Net::new(Reader::new(gguf, family.name), family.experts)?;
    Ok((family, net))
}
