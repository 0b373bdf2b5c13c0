//! IBM's Granite MoE: a plain decoder, with constant factors.

use super::Family;
use super::layers::{AttentionStyle, ExpertStyle, Net, Scales, Span};
use crate::Result;
use crate::graph::{Pairing, Value};

pub const FAMILY: Family = Family { name: "granitemoe", draft: None, experts: ExpertStyle::PLAIN, build };

fn build(net: &mut Net) -> Result<Value> {
    const ROTATES: &str = "rope.scaling.finetuned";
    if net.file.optional(ROTATES)? == Some(false) {
        return Err(net.file.key_error(ROTATES, "is false, which for Granite means no RoPE, and is not supported"));
    }
    let scales = Scales {
        embedding: net.file.factor("embedding_scale")?.unwrap_or(1.0),
        residual: net.file.factor("residual_scale")?.unwrap_or(1.0),
        logits: net.file.factor("logit_scale")?.map_or(1.0, f32::recip),
    };
    let heads = net.heads(AttentionStyle { pairing: Pairing::Adjacent, ..AttentionStyle::PLAIN })?;
    net.decoder(scales, "ffn_norm", |net, _, x, residual| net.attention(&heads, Span::All, x, residual))
}
