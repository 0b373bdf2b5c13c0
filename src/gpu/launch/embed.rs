use serde_json::json;

use super::tensors::Tensors;
use super::{Planner, per_token};
use crate::graph::Embed;

impl Planner<'_> {
    pub(super) fn embed(&mut self, op: &Embed) {
        let mut tensors = Tensors::default();
        let (out, mut bindings) = self.write_stream("stream", op.out);
        let columns = op.table.columns();
        let mut parameters = json!({
            "table": tensors.view(&op.table), "rows": op.table.rows, "columns": columns, "scale": op.scale, "out": out,
        });
        tensors.declare(self.target, &mut parameters, &mut bindings);
        self.launch("embed", "linear/embed.wgsl", parameters, bindings, per_token(columns.div_ceil(4 * 128)));
    }
}
