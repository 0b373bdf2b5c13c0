use serde_json::{Value as Json, json};

use super::prompt::Ring;
use super::{Planner, bindings};
use crate::Result;
use crate::executor::MAX_WINDOW;
use crate::gpu::plan::{Bindings, Per, Resource, Work};
use crate::graph::Delta;

impl Planner<'_> {
    pub(super) fn delta(&mut self, op: &Delta) -> Result<()> {
        let (parameters, bindings, _) = self.describe_delta(op)?;
        let (heads, bytes) = (op.v.width / op.head_size, 4 * op.v.width * op.head_size);
        self.launch("delta", "delta/delta.wgsl", parameters, bindings, move |extent| Work {
            grid: [heads, extent.tokens, 1],
            bytes,
        });
        Ok(())
    }

    /// What all of the delta net's kernels draw on, and the convolution's history.
    pub(super) fn describe_delta(&mut self, op: &Delta) -> Result<(Json, Bindings, Ring)> {
        let size = op.head_size;
        let (heads, channels) = (op.v.width / size, op.q.width + op.k.width + op.v.width);
        let taps = op.convolution.len() / channels;
        let (ring, bytes) = (taps - 1 + MAX_WINDOW, 4 * heads * size * size);
        let history = self.state("convolution history", 4 * ring * channels, Per::Sequence);
        let (written, out) = self.write(op.out);
        let parameters = json!({
            "size": size, "heads": heads, "key_heads": op.k.width / size, "taps": taps, "ring": ring, "out": written,
            "grouped": op.grouped_heads, "sigmoid_gate": op.sigmoid_gate, "epsilon": op.norm.epsilon,
        });
        let bindings = bindings![
            "q" => self.read(op.q)?,
            "k" => self.read(op.k)?,
            "v" => self.read(op.v)?,
            "z" => self.read(op.z)?,
            "beta" => self.read(op.beta)?,
            "alpha" => self.read(op.alpha)?,
            "alpha_bias" => Resource::from(&op.alpha_bias),
            "decay_rate" => Resource::from(&op.decay_rate),
            "convolution" => Resource::from(&op.convolution),
            "gain" => Resource::from(&op.norm.gain),
            "history" => history.clone(),
            "states" => self.state("recurrent state", bytes, Per::Sequence),
            "out" => out,
        ];
        Ok((parameters, bindings, Ring { state: history, length: ring, width: channels }))
    }
}
