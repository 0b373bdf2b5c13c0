//! Qwen3.5, Qwen3.6 and Qwen3-Next: the gated delta net in most layers, and gated attention in the rest.

use super::Family;
use super::layers::{AttentionStyle, DeltaStyle, ExpertStyle, Net, Scales, Span};
use crate::Result;
use crate::graph::{Gain, Residual, Value, Vector};

pub const EXPERTS: ExpertStyle = ExpertStyle { gated_shared: true, ..ExpertStyle::PLAIN };
pub const ATTENTION: AttentionStyle = AttentionStyle { head_norms: true, gated: true, ..AttentionStyle::PLAIN };
pub const DELTA: DeltaStyle = DeltaStyle { grouped_heads: false, sigmoid_gate: false };

pub const FAMILY: Family =
    Family { name: "qwen35moe", draft: Some(draft), experts: EXPERTS, build: |net| build(net, DELTA) };
pub const NEXT: Family = Family {
    name: "qwen3next",
    draft: Some(draft),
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

fn draft(net: &mut Net, mut x: Value) -> Result<(Value, Option<Vector>)> {
    let onto = |stream| Residual { stream, gain: Gain::Constant(1.0) };
    let heads = net.heads(ATTENTION)?;
    let normed = net.norm(x, "attn_norm")?;
    x = net.attention(&heads, Span::All, normed, onto(x))?;
    let normed = net.norm(x, "post_attention_norm")?;
    x = net.moe(normed, onto(x))?;
    let own = net.file.optional_vector("nextn.shared_head_norm.weight", x.width)?;
    net.begin_head(x);
    let gain = own.map_or_else(|| net.gain("output_norm", x.width), Ok)?;
    Ok((net.norm_with(x, gain.clone()), Some(gain)))
}
