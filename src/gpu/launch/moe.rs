use serde_json::{Value as Json, json};

use super::route::Routing;
use super::tensors::Tensors;
use super::values::layout;
use super::{Planner, bindings, merge, per_token};
use crate::Result;
use crate::gpu::plan::{Extent, Resource, Work};
use crate::gpu::tiles::{Site, Stage, Tile, lanes_for};
use crate::graph::{Activation, Matrix, Moe, SharedExpert, UNIT};

/// Threads, and rows, in a workgroup that only combines.
const COMBINE_THREADS: usize = 64;

/// What gate/up hands on to the down product.
struct Activated {
    groups: Resource,
    group_size: usize,
    hidden: Resource,
    shared_out: Option<Resource>,
}

impl Planner<'_> {
    pub(super) fn moe(&mut self, op: &Moe) -> Result<()> {
        let streams = self.operand(op.x)?.streams();
        let sites = [
            site(Stage::GateUp, op, &[&op.gate.matrix, &op.up.matrix], streams),
            site(Stage::Down, op, &[&op.down.matrix], 1),
        ];
        let [gate_up, down] = sites.map(|site| (self.tile(&site), site));
        // Both products walk the same groups.
        let group_size = if down.0.fused { gate_up.0.group } else { gate_up.0.group.min(down.0.group) };
        let ((tile, site), top_k) = (gate_up, op.top_k);
        // Gate/up never measures a norm itself.
        self.measured(op.x, None)?;
        let routing = Routing { scores: self.read(op.scores)?, experts: op.scores.width, top_k, residency: None };
        // A layer that streams must be able to stop after its route, so it has both forms.
        let is_apart = !tile.fused || self.target.streams.is_some();
        let activated = Activated {
            groups: if is_apart { self.route(&routing, group_size, Some(site.clone())) } else { self.groups(top_k) },
            group_size,
            hidden: self.scratch(top_k * op.down.matrix.columns()),
            shared_out: op.shared.as_ref().map(|shared| self.scratch(shared.down.rows)),
        };
        if tile.fused {
            self.gate_up(op, (tile, site.clone()), &routing, &activated)?;
        }
        if is_apart {
            self.gate_up(op, (Tile { fused: false, ..tile }, site), &routing, &activated)?;
        }
        self.down(op, down, activated)
    }

    fn gate_up(&mut self, op: &Moe, (tile, site): (Tile, Site), routing: &Routing, out: &Activated) -> Result<()> {
        let &Activated { ref groups, group_size, ref hidden, ref shared_out } = out;
        let (top_k, width) = (op.top_k, op.down.matrix.columns());
        let (input, mut bindings) = self.operand(op.x)?.as_input(op.x.width);
        let shared_hidden = op.shared.as_ref().map(|shared| self.operand(shared.hidden)).transpose()?;

        let mut tensors = Tensors::default();
        let across = width.div_ceil(tile.teams * tile.rows) + usize::from(tile.fused);
        let (shared, shared_rows) = op.shared.as_ref().map_or((Json::Null, 0), |shared| {
            self.shared_down(shared, &mut tensors, tile.teams * tile.lanes * site.streams, group_size, across)
        });
        let (mut parameters, routing_bindings) = routing.describe(self.capacity);
        let own = json!({
            "x": input,
            "across": across,
            "gate": tensors.view(&op.gate.matrix),
            "up": tensors.view(&op.up.matrix),
            "tile": tensors.tile(self.target, tile),
            "hidden": layout(width, true),
            "group_size": group_size,
            "gate_biased": op.gate.bias.is_some(),
            "up_biased": op.up.bias.is_some(),
            "clamped": op.activation == Activation::ClampedSwiGlu,
            "shared": shared,
        });
        merge(&mut parameters, own);
        bindings.extend(routing_bindings);
        bindings.extend(bindings![
            "groups" => groups.clone(),
            "hidden" => hidden.clone(),
            "gate_bias" => op.gate.bias.as_ref().map(Resource::from),
            "up_bias" => op.up.bias.as_ref().map(Resource::from),
            "shared_hidden" => shared_hidden.map(|stored| stored.resource),
            "shared_out" => shared_out.clone(),
        ]);
        tensors.declare(self.target, &mut parameters, &mut bindings);

        let routed_bytes = bytes_read(op, &[&op.gate.matrix, &op.up.matrix]);
        let shared_bytes = op.shared.as_ref().map_or(0, |shared| shared.down.rows * shared.down.row_bytes());
        let work = move |extent: Extent| Work {
            grid: [across, shared_rows + extent.tokens * top_k, 1],
            bytes: shared_bytes + routed_bytes(extent),
        };
        self.launch("gate/up", "moe/gate_up.wgsl", parameters, bindings, work).site = Some(site);
        Ok(())
    }

    /// What `wgsl/moe/shared.wgsl` needs, in workgroups of `threads`, and the rows it takes of a grid `across` wide.
    fn shared_down(
        &self,
        shared: &SharedExpert,
        tensors: &mut Tensors,
        threads: usize,
        group: usize,
        across: usize,
    ) -> (Json, usize) {
        let (units, width) = (shared.hidden.width / UNIT, shared.down.rows);
        let lanes = lanes_for(units.div_ceil(units.div_ceil(64))).next_multiple_of(4);
        let tile = Tile { lanes, rows: 2, teams: threads / lanes, group, ..Tile::PLAIN };
        let grid_rows = (width.div_ceil(tile.teams * tile.rows) * self.capacity / group).div_ceil(across);
        let described = json!({
            "down": tensors.view(&shared.down),
            "tile": tensors.tile(self.target, tile),
            "columns": shared.hidden.width,
            "width": width,
            "grid_rows": grid_rows,
        });
        (described, grid_rows)
    }

    fn down(&mut self, op: &Moe, (tile, site): (Tile, Site), activated: Activated) -> Result<()> {
        let Activated { groups, group_size, hidden, shared_out } = activated;
        let (top_k, width, rows) = (op.top_k, op.down.matrix.rows / op.scores.width, tile.teams * tile.rows);
        let products = (!tile.fused).then(|| self.scratch(top_k * width));

        let mut tensors = Tensors::default();
        let mut product = json!({
            "down": tensors.view(&op.down.matrix),
            "tile": tensors.tile(self.target, tile),
            "columns": op.down.matrix.columns(),
            "top_k": top_k,
            "width": width,
        });
        let mut product_bindings =
            bindings!["hidden" => hidden, "groups" => groups.clone(), "products" => products.clone()];
        tensors.declare(self.target, &mut product, &mut product_bindings);
        let (bytes, groups_per_token) = (bytes_read(op, &[&op.down.matrix]), if tile.fused { 1 } else { top_k });
        let work = move |extent: Extent| Work {
            grid: [width.div_ceil(rows), extent.tokens * groups_per_token, 1],
            bytes: bytes(extent),
        };

        let shared_gate = self.read_if(op.shared.as_ref().and_then(|shared| shared.gate))?;
        let (add, mut bindings) = self.residual("mixed", &op.residual, width, op.out)?;
        let mut combine = json!({
            "top_k": top_k,
            "width": width,
            "add": add,
            "down_biased": op.down.bias.is_some(),
            "has_shared": shared_out.is_some(),
            "has_shared_gate": shared_gate.is_some(),
            "tile": { "fused": false },
            "threads": if tile.fused { top_k * tile.teams * tile.lanes } else { COMBINE_THREADS },
            "rows": if tile.fused { rows } else { COMBINE_THREADS },
        });
        bindings.extend(bindings![
            "groups" => groups,
            "products" => products,
            "down_bias" => op.down.bias.as_ref().map(Resource::from),
            "shared_out" => shared_out,
            "shared_gate" => shared_gate,
        ]);

        if tile.fused {
            merge(&mut combine, product);
            bindings.extend(product_bindings);
            self.launch("down", "moe/combine.wgsl", combine, bindings, work).site = Some(site);
        } else {
            product["group_size"] = group_size.into();
            self.launch("down", "moe/down.wgsl", product, product_bindings, work).site = Some(site.clone());
            self.launch("combine", "moe/combine.wgsl", combine, bindings, per_token(width.div_ceil(COMBINE_THREADS)))
                .site = Some(site);
        }
        Ok(())
    }
}

fn site(stage: Stage, op: &Moe, matrices: &[&Matrix], streams: usize) -> Site {
    let mut formats: Vec<_> = matrices.iter().map(|matrix| matrix.tensor.format).collect();
    formats.dedup();
    Site {
        stage,
        formats,
        columns: matrices[0].columns(),
        streams,
        rows: matrices[0].rows / op.scores.width * op.top_k,
        matrices: matrices.len(),
        experts: op.top_k,
        normed: false,
    }
}

/// What a window reads of these expert matrices, if its tokens are routed at random.
fn bytes_read(op: &Moe, matrices: &[&Matrix]) -> impl Fn(Extent) -> usize + use<> {
    let all: usize = matrices.iter().map(|matrix| matrix.rows * matrix.row_bytes()).sum();
    let passed_over = 1.0 - op.top_k as f64 / op.scores.width as f64;
    move |extent| (all as f64 * (1.0 - passed_over.powi(extent.tokens as i32))) as usize
}
