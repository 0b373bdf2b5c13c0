use serde_json::json;

use super::{Planner, bindings};
use crate::Result;
use crate::gpu::launch::{merge, per_token};
use crate::gpu::plan::Work;
use crate::graph::Delta;

/// Tokens that a thread convolves.
const RUN: usize = 8;
/// Tokens that the recurrence holds in workgroup memory.
const BATCH: usize = 16;

impl Planner<'_> {
    pub(in crate::gpu::launch) fn chunk_delta(&mut self, op: &Delta) -> Result<()> {
        let (size, heads) = (op.head_size, op.v.width / op.head_size);
        let (mut parameters, mut bindings, history) = self.describe_delta(op)?;
        let lanes = self.target.subgroup.min(size / 4);
        // Fewer lanes shuffle less, but leave too few threads unless there are many heads.
        let row_lanes = lanes.min(if heads * size > 4096 { 4 } else { 8 });
        let rows = size.min(2 * 128 / row_lanes);
        merge(
            &mut parameters,
            json!({ "lanes": lanes, "row_lanes": row_lanes, "rows": rows, "run": RUN, "batch": BATCH }),
        );
        bindings.extend(bindings![
            "mixed" => self.scratch(history.width),
            "squares" => self.scratch(2 * op.k.width / 4 / lanes),
            "raw" => self.scratch(op.v.width),
        ]);

        let across = history.width.div_ceil(4 * 128);
        self.launch("convolve", "prompt/convolve.wgsl", parameters.clone(), bindings.clone(), move |extent| Work {
            grid: [across, extent.tokens.div_ceil(RUN), 1],
            bytes: 0,
        });
        for (value, offset) in [(op.q, 0), (op.k, op.q.width), (op.v, op.q.width + op.k.width)] {
            self.keep(self.read(value)?, value.width, &history, offset);
        }
        self.launch("delta", "prompt/recur.wgsl", parameters.clone(), bindings.clone(), move |_| Work {
            grid: [size / rows, heads, 1],
            bytes: 4 * heads * size * size,
        });
        self.launch("delta gate", "prompt/gate.wgsl", parameters, bindings, per_token((heads * lanes).div_ceil(128)));
        Ok(())
    }
}
