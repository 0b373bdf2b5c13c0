//! Qwen3-MoE: a plain decoder, with a norm on each head of q and k.

use super::Family;
use super::layers::{AttentionStyle, ExpertStyle, Net, Scales, Span};
use crate::Result;
use crate::graph::Value;

pub const FAMILY: Family = Family { name: "qwen3moe", draft: None, experts: ExpertStyle::PLAIN, build };

fn build(net: &mut Net) -> Result<Value> {
    let heads = net.heads(AttentionStyle { head_norms: true, ..AttentionStyle::PLAIN })?;
    net.decoder(Scales::NONE, "ffn_norm", |net, _, x, residual| net.attention(&heads, Span::All, x, residual))
}
