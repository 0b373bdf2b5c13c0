//! OpenAI's gpt-oss: attention with sinks, sliding in every other layer, and a clamped activation.

use super::Family;
use super::layers::{AttentionStyle, ExpertStyle, Net, Scales, Span};
use crate::Result;
use crate::graph::{Activation, Value};

pub const FAMILY: Family = Family {
    name: "gpt-oss",
    draft: None,
    experts: ExpertStyle { activation: Activation::ClampedSwiGlu, ..ExpertStyle::PLAIN },
    build,
};

fn build(net: &mut Net) -> Result<Value> {
    let window = Span::Sliding(net.file.size("attention.sliding_window")?);
    let slides = sliding_layers(net)?;
    let heads = net.heads(AttentionStyle { sinks: true, ..AttentionStyle::PLAIN })?;
    net.decoder(Scales::NONE, "post_attention_norm", |net, layer, x, residual| {
        net.attention(&heads, if slides[layer] { window } else { Span::All }, x, residual)
    })
}

/// The key lists a flag per layer, or gives the period of the layers that see everything (0 for none).
fn sliding_layers(net: &Net) -> Result<Vec<bool>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    if net.file.is_list(PATTERN) {
        return Ok(net.file.list(PATTERN, net.layers)?.unwrap_or_default());
    }
    let period = net.file.optional(PATTERN)?.unwrap_or(2);
    Ok((1..=net.layers).map(|number| !number.is_multiple_of(period)).collect())
}
