//! The gated delta net, from a layer's normed input to the residual.

use super::{Net, Products};
use crate::Result;
use crate::graph::{Delta, Finish, Op, Residual, Value};

/// What an architecture fixes about its delta net; see [`Delta`].
#[derive(Clone, Copy)]
pub struct DeltaStyle {
    pub grouped_heads: bool,
    pub sigmoid_gate: bool,
}

impl Net<'_> {
    /// Per layer, whether it mixes with the delta net rather than with attention.
    pub fn recurrent_layers(&self) -> Result<Vec<bool>> {
        let interval = self.file.size_or("full_attention_interval", 4)?;
        let listed = self.file.list("attention.recurrent_layers", self.layers)?;
        Ok(listed.unwrap_or_else(|| (1..=self.layers).map(|number| number % interval != 0).collect()))
    }

    pub fn delta(&mut self, style: DeltaStyle, x: Value, residual: Residual) -> Result<Value> {
        const HEADS: &str = "ssm.time_step_rank";
        const WIDTH: &str = "ssm.inner_size";
        let file = &self.file;
        let (size, key_heads, heads) = (file.size("ssm.state_size")?, file.size("ssm.group_count")?, file.size(HEADS)?);
        let (key_width, width, group) = (key_heads * size, heads * size, heads / key_heads);
        if !heads.is_multiple_of(key_heads) {
            return Err(file.key_error(HEADS, format!("is {heads}, not a multiple of the {key_heads} key heads")));
        }
        if file.size_or(WIDTH, width)? != width {
            return Err(file.key_error(WIDTH, format!("must be {width}: value heads are as wide as key heads")));
        }
        let channels = 2 * key_width + width;

        // `ssm_in` and `ssm_ba` hold all the rows of one key head, then those of the next.
        let [q, k, v, z] = if style.grouped_heads && file.has("ssm_in") {
            file.linear("ssm_in", &[x.width, channels + width])?.split([size, size, group * size, group * size])
        } else {
            let [qkv, z] = file.stacked("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", width)], x.width, 1)?;
            let [q, k, v] = qkv.split([key_width, key_width, width]);
            [q, k, v, z]
        };
        let [beta, alpha] = if style.grouped_heads {
            file.linear("ssm_ba", &[x.width, 2 * heads])?.split([group, group])
        } else {
            file.stacked("ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], x.width, 1)?
        };
        let mut products = Products::new("delta in", x);
        let [q, k, v, z, beta, alpha] = [q, k, v, z, beta, alpha].map(|part| products.add(self, part));
        products.push(self);

        let out = self.graph.value(width);
        self.graph.push(Op::Delta(Delta {
            q,
            k,
            v,
            z,
            beta,
            alpha,
            alpha_bias: self.file.vector("ssm_dt.bias", heads)?,
            decay_rate: self.file.vector("ssm_a", heads)?,
            convolution: self.file.taps("ssm_conv1d", self.file.size("ssm.conv_kernel")?, channels)?,
            head_size: size,
            grouped_heads: style.grouped_heads,
            norm: self.head_norm("ssm_norm", size)?,
            sigmoid_gate: style.sigmoid_gate,
            out,
        }));
        let output = self.file.linear("ssm_out", &[width, self.width])?;
        Ok(self.project("delta out", out, output, Finish::Residual(residual)))
    }
}
