use std::cmp::Reverse;

use serde_json::{Value as Json, json};

use super::prompt::Packed;
use super::tensors::Tensors;
use super::values::{Stored, layout};
use super::{Planner, bindings, per_token, unreadable};
use crate::Result;
use crate::gpu::plan::{Bindings, Resource, Work};
use crate::gpu::tiles::{Site, Stage};
use crate::graph::{Finish, Matrix, Project, Projection, Value};

/// A vocabulary has more rows than a dispatch has workgroups in one dimension.
const GRID_WIDTH: usize = 1 << 15;

impl Planner<'_> {
    pub(super) fn project(&mut self, op: &Project) -> Result<()> {
        let x = self.operand(op.x)?;
        let mut bindings = Bindings::new();
        let mut tensors = Tensors::default();
        let mut jobs: Vec<Json> = Vec::new();
        let (mut bytes, mut most_matrices) = (0, 1);
        // The longest rows start first, or the dispatch would end waiting for them.
        let mut parts: Vec<_> = op.parts.iter().collect();
        parts.sort_by_key(|part| Reverse(part.matrix.row_bytes() * matrices(part).len()));
        for (index, part) in parts.iter().enumerate() {
            let mut job = self.job(&format!("job{index}"), part, &mut bindings)?;
            let views: Vec<_> = matrices(part).iter().map(|matrix| tensors.view(matrix)).collect();
            bytes += matrices(part).iter().map(|matrix| rows(part) * matrix.row_bytes()).sum::<usize>();
            most_matrices = most_matrices.max(views.len());
            job["tensors"] = views.iter().map(|view| view["tensor"].clone()).collect();
            let alike = jobs.last().filter(|previous| previous["tensors"] == job["tensors"]);
            job["leader"] = alike.map_or(&job["name"], |previous| &previous["leader"]).clone();
            job["matrices"] = views.into();
            jobs.push(job);
        }

        let site = Site {
            stage: Stage::Dense,
            formats: tensors.formats(),
            columns: op.x.width,
            streams: x.streams(),
            rows: op.parts.iter().map(rows).sum(),
            matrices: most_matrices,
            experts: 1,
            normed: x.norm.as_ref().is_some_and(|norm| !norm.published),
        };
        let tile = self.tile(&site);
        let (input, more) = if tile.fused { x } else { self.measured(op.x, Some(&site))? }.as_input(op.x.width);
        bindings.extend(more);
        let mut groups = 0;
        for (job, part) in jobs.iter_mut().zip(parts) {
            let start = groups;
            groups += rows(part).div_ceil(tile.teams * tile.rows);
            job["groups"] = json!(start..groups);
        }
        groups *= self.capacity / tile.group;
        let grid = [groups.div_ceil(groups.div_ceil(GRID_WIDTH)), groups.div_ceil(GRID_WIDTH), 1];

        let mut parameters = json!({
            "tokens": self.capacity, "x": input, "tile": tensors.tile(self.target, tile), "jobs": jobs, "grid_width": grid[0],
        });
        tensors.declare(self.target, &mut parameters, &mut bindings);
        self.launch(op.name, "linear/project.wgsl", parameters, bindings, move |_| Work { grid, bytes }).site =
            Some(site);
        self.mark_published(op.x);
        Ok(())
    }

    /// A product's input, with the 1/RMS of any norm published.
    pub(super) fn measured(&mut self, value: Value, site: Option<&Site>) -> Result<Stored> {
        let x = self.operand(value)?;
        if x.norm.as_ref().is_some_and(|norm| !norm.published) {
            let (input, bindings) = x.as_input(value.width);
            self.launch("norm", "linear/measure.wgsl", json!({ "x": input }), bindings, per_token(x.streams())).site =
                site.cloned();
            self.mark_published(value);
        }
        self.operand(value)
    }

    fn mark_published(&mut self, value: Value) {
        if let Some(norm) = self.operands.get_mut(&value).and_then(|x| x.norm.as_mut()) {
            norm.published = true;
        }
    }

    /// Describes what becomes of a part's product.
    pub(super) fn job(&mut self, name: &str, part: &Projection, bindings: &mut Bindings) -> Result<Json> {
        let mut job = json!({ "name": name, "rows": rows(part), "bias": part.bias.is_some() });
        bindings.extend(bindings![format!("{name}_bias") => part.bias.as_ref().map(Resource::from)]);
        let (finish, factor) = match &part.finish {
            Finish::Scale(factor) => ("scale", Some(factor)),
            Finish::Silu(factor) => ("silu", Some(factor)),
            Finish::SwiGlu { .. } => ("swiglu", None),
            Finish::Mix { normed } if self.is_chunk() => {
                let Packed { halves, scales } = self.packed(*normed)?;
                bindings.extend(bindings![format!("{name}_normed") => halves, format!("{name}_scales") => scales]);
                ("mix", None)
            }
            Finish::Mix { normed } => {
                let stored = self.measured(*normed, None)?;
                let norm = stored.norm.ok_or_else(|| unreadable(*normed))?;
                bindings.extend(
                    bindings![format!("{name}_normed") => stored.resource, format!("{name}_scales") => norm.scales],
                );
                job["normed"] = layout(normed.width, true);
                ("mix", None)
            }
            Finish::Residual(add) => {
                let (residual, more) = self.residual(name, add, rows(part), part.out)?;
                bindings.extend(more);
                job["residual"] = residual;
                ("residual", None)
            }
        };
        if !matches!(part.finish, Finish::Residual(_)) {
            let (written, out) = self.write(part.out);
            bindings.push((format!("{name}_out"), out));
            job["out"] = written;
        }
        job["finish"] = finish.into();
        job["factor"] = json!(factor);
        Ok(job)
    }
}

/// The results that a part computes.
pub fn rows(part: &Projection) -> usize {
    if matches!(part.finish, Finish::Mix { .. }) { part.out.width } else { part.matrix.rows }
}

/// The matrices whose i-th rows together make the i-th result.
pub fn matrices(part: &Projection) -> Vec<Matrix> {
    let whole = &part.matrix;
    match &part.finish {
        Finish::SwiGlu { up } => vec![whole.clone(), up.clone()],
        Finish::Mix { .. } => {
            let rows = part.out.width;
            (0..whole.rows)
                .step_by(rows)
                .map(|row| Matrix { first: whole.tensor_row(row), rows, ..whole.clone() })
                .collect()
        }
        _ => vec![whole.clone()],
    }
}
