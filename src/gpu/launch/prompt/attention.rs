use serde_json::json;

use super::tiles::AttentionTile;
use super::{MAX_CHUNK, Planner, bindings};
use crate::Result;
use crate::gpu::launch::attention::{Cache, norm, rope};
use crate::gpu::launch::{merge, per_token};
use crate::gpu::plan::{Extent, Resource, Work};
use crate::graph::{Attention, Reach};

/// Tiles in one dimension of a dispatch.
const GRID_HEIGHT: usize = 1 << 15;

impl Planner<'_> {
    pub(in crate::gpu::launch) fn chunk_attention(&mut self, op: &Attention) -> Result<()> {
        let size = op.head_size;
        let (heads, key_heads) = (op.q.width / size, op.k.width / size);
        let (reach, most_entries, selection) = self.reach(op)?;
        let lasting = self.cache(op);
        let long_ring = matches!(op.reach, Reach::Sliding(_)).then(|| {
            let page = most_entries + MAX_CHUNK;
            let [keys, values] = [op.k, op.v].map(|value| self.scratch_bytes(2 * page * value.width));
            Cache { keys, values, page }
        });
        if let Some(long_ring) = &long_ring {
            self.slide(op, &lasting, long_ring, false);
        }
        let cache = long_ring.as_ref().unwrap_or(&lasting);

        let shared =
            json!({ "heads": heads, "key_heads": key_heads, "size": size, "reach": reach, "page": cache.page });
        let prepared = bindings![
            "queries" => self.scratch(op.q.width / 2),
            "keys" => cache.keys.clone(),
            "values" => cache.values.clone(),
        ];
        let mut parameters = json!({
            "q_norm": norm(op.q_norm.as_ref()), "k_norm": norm(op.k_norm.as_ref()), "rope": rope(op), "scale": op.scale,
        });
        merge(&mut parameters, shared.clone());
        let bindings = [prepared.clone(), self.projections(op)?].concat();
        let threads = (heads + key_heads) * (size / 8).next_multiple_of(4);
        self.launch("heads", "prompt/heads.wgsl", parameters, bindings, per_token(threads.div_ceil(128)));

        let (written, out) = self.write(op.out);
        let results = bindings![
            "selection" => selection.clone(),
            "sinks" => op.sinks.as_ref().map(Resource::from),
            "gate" => self.read_if(op.gate)?,
            "out" => out,
        ];
        // Until the selection leaves something out, tokens share their entries.
        let plain_depth = if selection.is_some() { most_entries } else { usize::MAX };
        let plain = move |extent: Extent| extent.tokens.min(plain_depth.saturating_sub(extent.depth - extent.tokens));
        let (group, unit, entry_bytes) = (heads / key_heads, self.target.matrices, 2 * (op.k.width + op.v.width));
        for gathers in [false, true].into_iter().filter(|&gathers| !gathers || selection.is_some()) {
            let tile = AttentionTile::new(self.target, size, gathers);
            let mut parameters = json!({
                "unit": unit, "tile": tile, "teams": tile.teams(unit), "gathers": gathers, "splits": 1, "out": written,
                "has_sinks": op.sinks.is_some(), "has_gate": op.gate.is_some(),
            });
            merge(&mut parameters, shared.clone());
            let name = if gathers { "sparse attention" } else { "attention" };
            let bindings = [prepared.clone(), results.clone()].concat();
            self.launch(name, "prompt/attend.wgsl", parameters, bindings, move |extent| {
                let tiles = match gathers {
                    true => (extent.tokens - plain(extent)) * group.div_ceil(tile.rows),
                    false => (plain(extent) * group).div_ceil(tile.rows),
                };
                Work {
                    grid: [key_heads, tiles.min(GRID_HEIGHT), tiles.div_ceil(GRID_HEIGHT)],
                    bytes: entry_bytes * extent.depth.min(most_entries),
                }
            });
        }
        if let Some(long_ring) = &long_ring {
            self.slide(op, &lasting, long_ring, true);
        }
        Ok(())
    }

    /// Copies what a sliding layer's ring holds into the chunk's longer one, or the chunk's end `back`.
    fn slide(&mut self, op: &Attention, ring: &Cache, long_ring: &Cache, back: bool) {
        let parameters = json!({
            "key_heads": op.k.width / op.head_size, "size": op.head_size, "ring": ring.page, "page": long_ring.page, "back": back,
        });
        let bindings = bindings![
            "ring_keys" => ring.keys.clone(),
            "ring_values" => ring.values.clone(),
            "keys" => long_ring.keys.clone(),
            "values" => long_ring.values.clone(),
        ];
        let (across, length) = (op.k.width.div_ceil(8 * 128), ring.page);
        let seen = long_ring.page - MAX_CHUNK;
        self.launch("slide", "prompt/slide.wgsl", parameters, bindings, move |extent| Work {
            grid: [across, if back { length.min(extent.tokens) } else { seen.min(extent.depth - extent.tokens) }, 1],
            bytes: 0,
        });
    }
}
