use serde_json::{Value as Json, json};

use super::{PAGE, Planner, bindings, merge};
use crate::Result;
use crate::executor::MAX_WINDOW;
use crate::gpu::plan::{Bindings, Extent, Per, Resource, Work};
use crate::gpu::tiles::Class;
use crate::graph::{Attention, HeadNorm, Pairing, Reach};

/// Entries that a workgroup attends to at a time: see `wgsl/attention/splits.wgsl`.
const SHALLOW_CHUNK: usize = 128;
const DEEP_CHUNK: usize = 256;

pub fn norm(norm: Option<&HeadNorm>) -> Json {
    norm.map(|norm| json!({ "epsilon": norm.epsilon })).into()
}

pub fn rope(op: &Attention) -> Json {
    json!({ "dimensions": op.angles.width / 2, "adjacent": op.pairing == Pairing::Adjacent })
}

/// A layer's keys and values, as `wgsl/attention/cells.wgsl` lays them out.
pub struct Cache {
    pub keys: Resource,
    pub values: Resource,
    /// Positions in a page.
    pub page: usize,
}

impl Planner<'_> {
    /// What `wgsl/attention/reach.wgsl` needs, the most entries that a token sees, and any selection.
    pub(super) fn reach(&mut self, op: &Attention) -> Result<(Json, usize, Option<Resource>)> {
        Ok(match &op.reach {
            Reach::All => (json!({ "kind": "all" }), usize::MAX, None),
            Reach::Sliding(size) => (json!({ "kind": "sliding", "size": size }), *size, None),
            Reach::Selected(indexer) => (
                json!({ "kind": "selected", "block": indexer.block, "blocks": indexer.blocks }),
                (indexer.blocks + 1) * indexer.block - 1,
                Some(self.select(op, indexer)?),
            ),
        })
    }

    pub(super) fn cache(&self, op: &Attention) -> Cache {
        // A ring must keep what the window's first token sees while its last is written.
        let (page, per) = match op.reach {
            Reach::Sliding(size) => (size + MAX_WINDOW, Per::Sequence),
            _ => (PAGE, Per::Page),
        };
        let keys = self.state("keys", 2 * page * op.k.width, per);
        Cache { keys, values: self.state("values", 2 * page * op.v.width, per), page }
    }

    /// The heads as they were projected, and what norms and rotates them.
    pub(super) fn projections(&self, op: &Attention) -> Result<Bindings> {
        Ok(bindings![
            "q" => self.read(op.q)?,
            "k" => self.read(op.k)?,
            "v" => self.read(op.v)?,
            "angles" => self.read(op.angles)?,
            "query_gain" => op.q_norm.as_ref().map(|norm| Resource::from(&norm.gain)),
            "key_gain" => op.k_norm.as_ref().map(|norm| Resource::from(&norm.gain)),
        ])
    }

    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        let size = op.head_size;
        let (heads, key_heads) = (op.q.width / size, op.k.width / size);
        let (reach, most_entries, selection) = self.reach(op)?;
        let Cache { keys, values, page } = self.cache(op);
        // How far heads go apart, the splits that keep the device busy, and the heads whose sums fit registers.
        let (shallow, most_splits, most_together) = match self.target.class {
            Class::Apple => (256, 16, 4),
            // Two waves of shallow workgroups still take less than one deep one.
            Class::Wide => ((512 / heads).clamp(2, 32) * SHALLOW_CHUNK, 128, 8),
        };
        let deep_splits = if most_entries > shallow { most_entries.div_ceil(DEEP_CHUNK).min(most_splits) } else { 0 };
        let splits = deep_splits.max(most_entries.min(shallow).div_ceil(SHALLOW_CHUNK));
        let entries = move |extent: Extent| extent.depth.min(most_entries);

        let (written, out) = self.write(op.out);
        let shared = bindings![
            "selection" => selection,
            "sinks" => op.sinks.as_ref().map(Resource::from),
            "gate" => self.read_if(op.gate)?,
            "partial_sums" => self.scratch(heads * splits * size),
            "partial_weights" => self.scratch(heads * splits * 2),
            "out" => out,
        ];
        let parameters = json!({
            "heads": heads, "size": size, "reach": reach, "splits": splits, "out": written,
            "shallow": shallow, "chunks": { "shallow": SHALLOW_CHUNK, "deep": DEEP_CHUNK },
            "has_sinks": op.sinks.is_some(), "has_gate": op.gate.is_some(),
        });

        let mut bindings = shared.clone();
        bindings.extend(self.projections(op)?);
        bindings.extend(bindings!["keys" => keys, "values" => values]);
        let most = (1..=most_together).rfind(|&count| (heads / key_heads).is_multiple_of(count)).unwrap_or(1);
        let entry_bytes = 2 * (op.k.width + op.v.width);
        for (deep, together) in std::iter::once((false, 1)).chain((most_entries > shallow).then_some((true, most))) {
            let mut parameters = parameters.clone();
            let own = json!({
                "key_heads": key_heads, "tokens": self.capacity, "page": page, "together": together, "scale": op.scale,
                "q_norm": norm(op.q_norm.as_ref()), "k_norm": norm(op.k_norm.as_ref()), "rope": rope(op),
            });
            merge(&mut parameters, own);
            let kernel = if deep { "attention/deep.wgsl" } else { "attention/shallow.wgsl" };
            self.launch("attention", kernel, parameters, bindings.clone(), move |extent| {
                let deepest = entries(extent);
                // Of several tokens, only the deepest is known.
                let used = match (deep, deepest > shallow) {
                    (true, true) => deepest.div_ceil(DEEP_CHUNK).min(splits),
                    (false, too_deep) if !too_deep || extent.tokens > 1 => deepest.min(shallow).div_ceil(SHALLOW_CHUNK),
                    _ => 0,
                };
                let bytes = if deep == (deepest > shallow) { entry_bytes * deepest } else { 0 };
                Work { grid: [heads / together, used, extent.tokens], bytes }
            });
        }
        if splits > 1 {
            self.launch("attention merge", "attention/merge.wgsl", parameters, shared, move |extent| Work {
                grid: [if entries(extent) > SHALLOW_CHUNK { heads } else { 0 }, extent.tokens, 1],
                bytes: 0,
            });
        }
        Ok(())
    }
}
