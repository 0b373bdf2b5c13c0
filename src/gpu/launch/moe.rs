use serde_json::{Value as Json, json};

use super::route::Routing;
use super::tensors::Tensors;
use super::values::layout;
use super::{Planner, bindings, per_token};
use crate::Result;
use crate::gpu::plan::{Bindings, Resource, Work};
use crate::gpu::tiles::{Site, Stage, Tile};
use crate::graph::{Activation, Matrix, Moe};

/// Threads, and rows, in a workgroup that only combines.
const COMBINE_THREADS: usize = 64;

/// One of the layer's two products.
struct Product {
    site: Site,
    tile: Tile,
    tensors: Tensors,
    parameters: Json,
}

impl Planner<'_> {
    pub(super) fn moe(&mut self, op: &Moe) -> Result<()> {
        let (experts, top_k) = (op.scores.width, op.top_k);
        let x = self.operand(op.x)?;
        let gate_up = self.product(Stage::GateUp, op, x.streams());
        let mut down = self.product(Stage::Down, op, 1);
        // Both products walk the same groups.
        let group_size = if down.tile.fused { gate_up.tile.group } else { gate_up.tile.group.min(down.tile.group) };
        down.parameters["group_size"] = group_size.into();

        let routing = Routing { scores: self.read(op.scores)?, experts, top_k, residency: None };
        let groups = if gate_up.tile.fused {
            self.groups(top_k)
        } else {
            self.route(&routing, group_size, Some(gate_up.site.clone()))
        };
        let width = op.down.matrix.columns();
        let hidden = self.scratch(top_k * width);

        let (input, mut bindings) = x.as_input(op.x.width);
        let (mut parameters, routing_bindings) = routing.describe(self.capacity);
        bindings.extend(routing_bindings);
        bindings.extend(bindings![
            "groups" => groups.clone(),
            "hidden" => hidden.clone(),
            "gate_bias" => op.gate.bias.as_ref().map(Resource::from),
            "up_bias" => op.up.bias.as_ref().map(Resource::from),
        ]);
        let own = json!({
            "x": input,
            "hidden": layout(width, true),
            "group_size": group_size,
            "gate_biased": op.gate.bias.is_some(),
            "up_biased": op.up.bias.is_some(),
            "clamped": op.activation == Activation::ClampedSwiGlu,
        });
        merge(&mut parameters, own);
        let across = width.div_ceil(gate_up.rows());
        let bytes = width * (op.gate.matrix.row_bytes() + op.up.matrix.row_bytes());
        let site = gate_up.declare(self, &mut parameters, &mut bindings);
        self.launch("gate/up", "moe/gate_up.wgsl", parameters, bindings, move |extent| Work {
            grid: [across, extent.tokens * top_k, 1],
            bytes: bytes * distinct(experts, top_k, extent.tokens),
        })
        .site = Some(site);

        self.down(op, down, group_size, groups, hidden)
    }

    fn down(&mut self, op: &Moe, down: Product, group_size: usize, groups: Resource, hidden: Resource) -> Result<()> {
        let (experts, top_k, shared) = (op.scores.width, op.top_k, op.shared.as_ref());
        let width = op.down.matrix.rows / experts;
        let (fused, slots, rows) = (down.tile.fused, down.site.experts, down.rows());
        let shared_hidden = shared.map(|shared| self.operand(shared.hidden)).transpose()?;
        let products = (!fused).then(|| self.scratch(slots * width));

        let (add, mut bindings) = self.residual("mixed", &op.residual, width, op.out)?;
        bindings.extend(bindings![
            "groups" => groups.clone(),
            "products" => products.clone(),
            "down_bias" => op.down.bias.as_ref().map(Resource::from),
            "shared_gate" => self.read_if(shared.and_then(|shared| shared.gate))?,
        ]);
        let mut combine = json!({
            "tokens": self.capacity,
            "top_k": top_k,
            "width": width,
            "add": add,
            "down_biased": op.down.bias.is_some(),
            "tile": { "fused": false },
            "shared": down.parameters["shared"],
            "threads": if fused { slots * down.tile.threads } else { COMBINE_THREADS },
            "rows": if fused { rows } else { COMBINE_THREADS },
        });

        let shared_groups = if shared.is_some() && !fused { self.capacity / group_size } else { 0 };
        let mut parameters =
            json!({ "tokens": self.capacity, "top_k": top_k, "width": width, "shared_groups": shared_groups });
        let mut inputs = bindings!["hidden" => hidden, "shared_hidden" => shared_hidden.map(|stored| stored.resource)];
        let site = down.declare(self, &mut parameters, &mut inputs);
        let expert_bytes = width * op.down.matrix.row_bytes();
        let shared_bytes = shared.map_or(0, |shared| width * shared.down.row_bytes());
        let groups_per_token = if fused { 1 } else { top_k };
        let work = move |extent: crate::gpu::plan::Extent| Work {
            grid: [width.div_ceil(rows), shared_groups + extent.tokens * groups_per_token, 1],
            bytes: shared_bytes + expert_bytes * distinct(experts, top_k, extent.tokens),
        };

        if fused {
            merge(&mut combine, parameters);
            bindings.extend(inputs);
            self.launch("down", "moe/combine.wgsl", combine, bindings, work).site = Some(site);
        } else {
            inputs.extend(bindings!["groups" => groups, "products" => products]);
            self.launch("down", "moe/down.wgsl", parameters, inputs, work).site = Some(site.clone());
            self.launch("combine", "moe/combine.wgsl", combine, bindings, per_token(width.div_ceil(COMBINE_THREADS)))
                .site = Some(site);
        }
        Ok(())
    }

    fn product(&self, stage: Stage, op: &Moe, streams: usize) -> Product {
        let mut tensors = Tensors::default();
        let shared = op.shared.as_ref().filter(|_| stage == Stage::Down);
        let (matrix, mut parameters): (&Matrix, _) = if stage == Stage::GateUp {
            (&op.gate.matrix, json!({ "gate": tensors.view(&op.gate.matrix), "up": tensors.view(&op.up.matrix) }))
        } else {
            (&op.down.matrix, json!({ "down": tensors.view(&op.down.matrix), "columns": op.down.matrix.columns() }))
        };
        parameters["shared"] = shared
            .map(|shared| json!({ "down": tensors.view(&shared.down), "columns": shared.hidden.width, "gated": shared.gate.is_some() }))
            .into();
        let experts = op.top_k + usize::from(shared.is_some());
        let site = Site {
            stage,
            formats: tensors.formats(),
            columns: matrix.columns(),
            streams,
            rows: matrix.rows / op.scores.width * experts,
            matrices: if stage == Stage::GateUp { 2 } else { 1 },
            experts,
        };
        let tile = self.tile(&site);
        Product { site, tile: Tile { staged: tile.staged && tensors.can_stage(), ..tile }, tensors, parameters }
    }
}

impl Product {
    /// Of one expert, in a workgroup.
    fn rows(&self) -> usize {
        self.tile.teams(self.site.streams) * self.tile.rows
    }

    fn declare(self, planner: &Planner, parameters: &mut Json, bindings: &mut Bindings) -> Site {
        merge(parameters, self.parameters);
        merge(parameters, json!({ "tile": self.tile, "teams": self.tile.teams(self.site.streams) }));
        self.tensors.declare(planner.target, parameters, bindings);
        self.site
    }
}

fn merge(parameters: &mut Json, more: Json) {
    if let (Json::Object(parameters), Json::Object(more)) = (parameters, more) {
        parameters.extend(more);
    }
}

/// The experts that `tokens` tokens reach if they are routed at random.
fn distinct(experts: usize, top_k: usize, tokens: usize) -> usize {
    let missed = (1.0 - top_k as f64 / experts as f64).powi(tokens as i32);
    (experts as f64 * (1.0 - missed)).round() as usize
}
