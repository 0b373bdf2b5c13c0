use serde_json::json;

use super::prompt::Ring;
use super::{Planner, bindings, per_token};
use crate::Result;
use crate::gpu::plan::{Per, Resource};
use crate::graph::NgramMix;

impl Planner<'_> {
    pub(super) fn ngram_mix(&mut self, op: &NgramMix) -> Result<()> {
        let taps = op.convolution.len() / op.out.width;
        let ring = (taps - 1) * op.dilation + 1;
        let history = self.state("n-gram history", 4 * ring * op.out.width, Per::Sequence);
        let fresh = self.is_chunk().then(|| self.scratch(op.out.width));
        let (out, mut bindings) = self.write_stream("mixed", op.out);
        let parameters = json!({
            "width": op.value.width, "out": out, "taps": taps, "dilation": op.dilation, "ring": ring, "epsilon": op.epsilon,
        });
        bindings.extend(bindings![
            "stream" => self.read(op.stream)?,
            "key" => self.read(op.key)?,
            "value" => self.read(op.value)?,
            "key_gain" => Resource::from(&op.key_gain),
            "query_gain" => Resource::from(&op.query_gain),
            "convolution_gain" => Resource::from(&op.convolution_gain),
            "convolution" => Resource::from(&op.convolution),
            "history" => history.clone(),
            "fresh" => fresh.clone(),
        ]);
        let streams = op.out.width / op.value.width;
        if fresh.is_some() {
            let mut parameters = parameters.clone();
            parameters["fills"] = true.into();
            self.launch("ngram mix", "linear/ngram_mix.wgsl", parameters, bindings.clone(), per_token(streams));
        }
        self.launch("ngram mix", "linear/ngram_mix.wgsl", parameters, bindings, per_token(streams));
        if let Some(fresh) = fresh {
            self.keep(fresh, op.out.width, &Ring { state: history, length: ring, width: op.out.width }, 0);
        }
        Ok(())
    }
}
