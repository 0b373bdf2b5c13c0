use serde_json::{Value as Json, json};

use super::{PAGE, Planner, bindings, merge};
use crate::Result;
use crate::executor::MAX_WINDOW;
use crate::gpu::plan::{Bindings, Extent, Per, Resource, Work};
use crate::gpu::tiles::{Class, WIDE_CORES};
use crate::graph::{Attention, HeadNorm, Pairing, Reach};

/// Entries that a workgroup attends to at a time: see `wgsl/attention/attend.wgsl`.
const SHALLOW_CHUNK: usize = 128;
const DEEP_CHUNK: usize = 64;
const MOST_SPLITS: usize = 128;
/// Workgroup memory for the queries and scores of heads that go together, so that two workgroups share 48 KiB.
const TOGETHER_BYTES: usize = 20 << 10;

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
        let (shallow, workgroups, most_together) = match self.target.class {
            Class::Apple => (256, 128, 4),
            // A merge costs as much as one workgroup's reading 256 KiB.
            Class::Wide => (((1 << 16) / size).min(512), 2 * WIDE_CORES, 8),
        };
        let most_together = most_together.min(TOGETHER_BYTES / (32 * DEEP_CHUNK + 4 * size));
        let together = (1..=most_together).rfind(|&count| (heads / key_heads).is_multiple_of(count)).unwrap_or(1);
        let splits = (workgroups * together / heads).clamp(1, MOST_SPLITS).min(most_entries.div_ceil(DEEP_CHUNK));
        let entries = move |extent: Extent| extent.depth.min(most_entries);
        let is_deep = move |extent: Extent| entries(extent) > shallow;
        let entry_bytes = 2 * (op.k.width + op.v.width);

        let (written, out) = self.write(op.out);
        let mut bindings = bindings![
            "selection" => selection,
            "sinks" => op.sinks.as_ref().map(Resource::from),
            "gate" => self.read_if(op.gate)?,
            "keys" => keys,
            "values" => values,
            "out" => out,
        ];
        bindings.extend(self.projections(op)?);
        let mut parameters = json!({
            "heads": heads, "key_heads": key_heads, "size": size, "reach": reach, "page": page, "tokens": self.capacity,
            "splits": splits, "shallow": shallow, "deep": false, "together": 1, "chunk_entries": SHALLOW_CHUNK,
            "scale": op.scale, "q_norm": norm(op.q_norm.as_ref()), "k_norm": norm(op.k_norm.as_ref()), "rope": rope(op),
            "has_sinks": op.sinks.is_some(), "has_gate": op.gate.is_some(), "out": written,
        });
        self.launch("attention", "attention/attend.wgsl", parameters.clone(), bindings.clone(), move |extent| Work {
            // Of several tokens, only the deepest is known.
            grid: [heads, usize::from(!is_deep(extent) || extent.tokens > 1), extent.tokens],
            bytes: if is_deep(extent) { 0 } else { entry_bytes * entries(extent) },
        });
        if most_entries <= shallow {
            return Ok(());
        }

        bindings.extend(bindings![
            "partial_sums" => self.scratch(heads * splits * size),
            "partial_weights" => self.scratch(heads * splits * 2),
        ]);
        merge(&mut parameters, json!({ "deep": true, "together": together, "chunk_entries": DEEP_CHUNK }));
        self.launch("attention", "attention/attend.wgsl", parameters.clone(), bindings.clone(), move |extent| {
            let used = if is_deep(extent) { entries(extent).div_ceil(DEEP_CHUNK).min(splits) } else { 0 };
            Work { grid: [heads / together, used, extent.tokens], bytes: entry_bytes * entries(extent) }
        });
        self.launch("attention merge", "attention/merge.wgsl", parameters, bindings, move |extent| Work {
            grid: [heads, usize::from(is_deep(extent)) * extent.tokens, 1],
            bytes: 0,
        });
        Ok(())
    }
}
