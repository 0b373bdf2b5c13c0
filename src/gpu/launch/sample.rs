use serde_json::json;

use super::{Planner, bindings, per_token};
use crate::gpu::plan::{Phase, Resource, Work};

/// Logits in a `Block` of `wgsl/sample/draw.wgsl`, and its four-byte words.
const BLOCK: usize = 1024;
const BLOCK_WORDS: usize = 5;

impl Planner<'_> {
    /// Ends the window: with samples from the scratch `logits` if they are wanted, or else with a stamp.
    pub fn sample(&mut self, logits: usize, vocabulary: usize) {
        let blocks = vocabulary.div_ceil(BLOCK);
        let parameters = json!({ "vocabulary": vocabulary });
        let bindings = bindings!["logits" => Resource::Scratch(logits), "blocks" => self.scratch(blocks * BLOCK_WORDS)];
        self.phase = Phase::Sample;
        self.launch("sample scan", "sample/scan.wgsl", parameters.clone(), bindings.clone(), per_token(blocks));
        self.launch("sample pick", "sample/pick.wgsl", parameters, bindings, |extent| Work {
            grid: [extent.tokens, 1, 1],
            bytes: 0,
        });
        self.stamp();
    }

    pub(super) fn stamp(&mut self) {
        self.phase = Phase::Stamp;
        self.launch("stamp", "device/stamp.wgsl", json!({}), Vec::new(), |_| Work { grid: [1, 1, 1], bytes: 0 });
    }
}
