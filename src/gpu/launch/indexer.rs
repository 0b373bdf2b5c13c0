use serde_json::json;

use super::attention::{norm, rope};
use super::prompt::{Ring, SCORED_BLOCKS};
use super::{PAGE, Planner, bindings};
use crate::Result;
use crate::executor::MAX_WINDOW;
use crate::gpu::plan::{Extent, Per, Resource, State, Work};
use crate::graph::{Attention, Indexer};

impl Planner<'_> {
    /// Caches the window's block keys, and returns the blocks that each token attends to.
    pub(super) fn select(&mut self, op: &Attention, indexer: &Indexer) -> Result<Resource> {
        let (size, block, blocks) = (indexer.k.width, indexer.block, indexer.blocks);
        let ring = block + MAX_WINDOW;
        let parameters = json!({
            "size": size, "heads": indexer.q.width / size, "block": block, "blocks": blocks, "page": PAGE, "ring": ring,
            "rope": rope(op), "q_norm": norm(Some(&indexer.q_norm)), "k_norm": norm(Some(&indexer.k_norm)),
        });
        let block_keys = self.state("block keys", 2 * size * PAGE / block, Per::Page);
        let scores = if self.is_chunk() {
            self.scratch(SCORED_BLOCKS)
        } else {
            // Scratch that grows with the cache. All layers share it.
            Resource::State(State { op: 0, name: "block scores", bytes: 4 * MAX_WINDOW * PAGE / block, per: Per::Page })
        };
        let recent = self.state("recent keys", 4 * size * ring, Per::Sequence);
        let selection = self.scratch(blocks);

        let bindings = bindings![
            "k" => self.read(indexer.k)?,
            "angles" => self.read(indexer.block_angles)?,
            "key_gain" => Resource::from(&indexer.k_norm.gain),
            "recent" => recent.clone(),
            "block_keys" => block_keys.clone(),
        ];
        self.launch("index keys", "attention/index_keys.wgsl", parameters.clone(), bindings, |extent| Work {
            grid: [extent.tokens, 1, 1],
            bytes: 0,
        });
        if self.is_chunk() {
            self.keep(self.read(indexer.k)?, size, &Ring { state: recent, length: ring, width: size }, 0);
        }

        // While every block fits the budget, there is nothing to choose.
        let competing = move |extent: Extent| Some(extent.depth / block).filter(|&count| count > blocks).unwrap_or(0);
        let bindings = bindings![
            "q" => self.read(indexer.q)?,
            "angles" => self.read(op.angles)?,
            "query_gain" => Resource::from(&indexer.q_norm.gain),
            "block_keys" => block_keys,
            "scores" => scores.clone(),
        ];
        self.launch("index scores", "attention/index_scores.wgsl", parameters.clone(), bindings, move |extent| Work {
            grid: [competing(extent).div_ceil(256), extent.tokens, 1],
            bytes: 2 * size * competing(extent),
        });
        let bindings = bindings!["scores" => scores, "selection" => selection.clone()];
        self.launch("index select", "attention/index_select.wgsl", parameters, bindings, move |extent| Work {
            grid: [extent.tokens, competing(extent).min(1), 1],
            bytes: 0,
        });
        Ok(selection)
    }
}
