//! Qwen3.5, Qwen3.6 and Qwen3-Next: the gated delta net in most layers, and gated attention in the rest.

use super::Family;
use super::layers::{AttentionStyle, DeltaStyle, ExpertStyle, Net, Scales, Span};
use crate::Result;
use crate::graph::Value;

pub const EXPERTS: ExpertStyle = ExpertStyle { gated_shared: true, ..ExpertStyle::PLAIN };
pub const ATTENTION: AttentionStyle = AttentionStyle { head_norms: true, gated: true, ..AttentionStyle::PLAIN };
pub const DELTA: DeltaStyle = DeltaStyle { grouped_heads: false, sigmoid_gate: false };

pub const FAMILY: Family = Family { name: "qwen35moe", experts: EXPERTS, build: |net| build(net, DELTA) };
pub const NEXT: Family = Family {
    name: "qwen3next",
    experts: EXPERTS,
    build: |net| build(net, DeltaStyle { grouped_heads: true, ..DELTA }),
};

fn build(net: &mut Net, delta: DeltaStyle) -> Result<Value> {
    let recurrent = net.recurrent_layers()?;
    let heads = net.heads(ATTENTION)?;
    net.decoder(Scales::NONE, "post_attention_norm", |net, layer, x, residual| {
        if recurrent[layer] { net.delta(delta, x, residual) } else { net.attention(&heads, Span::All, x, residual) }
    })
}
