use serde_json::json;

use super::multiply::{Product, Sorted, most_spans, packing_threads};
use super::tiles::ProductTile;
use super::{Planner, bindings};
use crate::Result;
use crate::gpu::launch::per_token;
use crate::gpu::launch::route::Routing;
use crate::gpu::plan::{Resource, Work};
use crate::graph::{Activation, Moe};

/// Tokens that a workgroup routes.
const ROUTED: usize = 4;
/// Workgroups that share the sorting.
const SORTERS: usize = 32;
/// Rows that a workgroup combines.
const COMBINED: usize = 512;
/// `Span` in `wgsl/prompt/span.wgsl`.
const SPAN_BYTES: usize = 12;

impl Planner<'_> {
    pub(in crate::gpu::launch) fn chunk_moe(&mut self, op: &Moe) -> Result<()> {
        let (experts, top_k, unit) = (op.scores.width, op.top_k, self.target.matrices);
        let x = self.packed(op.x)?;
        let pairs = self.route_chunk(op)?;

        // Each expert's places start at a whole fragment.
        let most_pairs = self.capacity * top_k;
        let most_places = most_pairs + most_pairs.min(experts) * (unit.side - 1);
        let (places, members) = (self.scratch(top_k), self.scratch_bytes(4 * most_places));
        let spans = self.scratch_bytes(SPAN_BYTES * most_spans(most_pairs, experts, unit.side));
        let sorted = Sorted { spans, members, top_k, pairs_per_input: top_k };
        let tiles = self.by_length(|tokens| ProductTile::experts(unit, tokens * top_k / experts));
        for (tile, lengths) in tiles.clone() {
            let parameters = json!({ "experts": experts, "top_k": top_k, "side": unit.side, "inputs": tile.inputs, "shares": SORTERS });
            let bindings = bindings![
                "pairs" => pairs.clone(),
                "places" => places.clone(),
                "members" => sorted.members.clone(),
                "spans" => sorted.spans.clone(),
            ];
            self.launch("sort", "prompt/sort.wgsl", parameters, bindings, move |extent| Work {
                grid: [if lengths.contains(&extent.tokens) { SORTERS } else { 0 }, 1, 1],
                bytes: 0,
            });
        }

        let mut gate_up = Product::new(experts);
        let [gate, up] = [&op.gate, &op.up].map(|part| gate_up.view(&part.matrix));
        let products = self.scratch_bytes(4 * most_places * gate_up.width);
        for (tile, lengths) in tiles.clone() {
            let bindings = bindings!["x" => x.halves.clone(), "products" => products.clone()];
            self.multiply("gate/up", &gate_up, tile, lengths, Some(&sorted), bindings);
        }

        let width = op.down.matrix.columns();
        let hidden = self.packed_scratch(top_k, width);
        let parameters = json!({
            "gate": gate, "up": up, "width": gate_up.width, "hidden": width, "top_k": top_k,
            "gate_biased": op.gate.bias.is_some(), "up_biased": op.up.bias.is_some(),
            "clamped": op.activation == Activation::ClampedSwiGlu, "threads": packing_threads(width),
        });
        let bindings = bindings![
            "pairs" => pairs.clone(),
            "places" => places.clone(),
            "products" => products,
            "x_scales" => x.scales,
            "gate_bias" => op.gate.bias.as_ref().map(Resource::from),
            "up_bias" => op.up.bias.as_ref().map(Resource::from),
            "packed" => hidden.halves.clone(),
            "scales" => hidden.scales.clone(),
        ];
        self.launch("activate", "prompt/activate.wgsl", parameters, bindings, per_token(top_k));

        let mut down = Product::new(experts);
        down.view(&op.down.matrix);
        let products = self.scratch_bytes(4 * most_places * down.width);
        let sorted = Sorted { pairs_per_input: 1, ..sorted };
        for (tile, lengths) in tiles {
            let bindings = bindings!["x" => hidden.halves.clone(), "products" => products.clone()];
            self.multiply("down", &down, tile, lengths, Some(&sorted), bindings);
        }

        let rows = op.down.matrix.rows / experts;
        let (add, mut bindings) = self.residual("mixed", &op.residual, rows, op.out)?;
        bindings
            .extend(bindings!["pairs" => pairs, "places" => places, "products" => products, "scales" => hidden.scales]);
        bindings.extend(bindings!["down_bias" => op.down.bias.as_ref().map(Resource::from)]);
        if let Some(shared) = &op.shared {
            let (hidden, mut product) = (self.packed(shared.hidden)?, Product::new(1));
            product.view(&shared.down);
            bindings.extend(bindings![
                "shared_products" => self.multiply_dense("shared down", &product, &hidden),
                "shared_scales" => hidden.scales,
                "shared_gate" => self.read_if(shared.gate)?,
            ]);
        }
        let parameters = json!({
            "rows": rows, "width": down.width, "tile": COMBINED, "top_k": top_k, "add": add,
            "down_biased": op.down.bias.is_some(), "has_shared": op.shared.is_some(),
            "has_shared_gate": op.shared.as_ref().is_some_and(|shared| shared.gate.is_some()),
        });
        self.launch("combine", "prompt/combine.wgsl", parameters, bindings, per_token(rows.div_ceil(COMBINED)));
        Ok(())
    }

    /// Returns the pairs of `wgsl/prompt/pair.wgsl`.
    fn route_chunk(&mut self, op: &Moe) -> Result<Resource> {
        let routing =
            Routing { scores: self.read(op.scores)?, experts: op.scores.width, top_k: op.top_k, residency: None };
        let pairs = self.scratch(2 * op.top_k);
        let (parameters, mut bindings) = routing.describe(ROUTED);
        bindings.push(("pairs".into(), pairs.clone()));
        self.launch("route", "prompt/route.wgsl", parameters, bindings, |extent| Work {
            grid: [extent.tokens.div_ceil(ROUTED), 1, 1],
            bytes: 0,
        });
        Ok(pairs)
    }
}
