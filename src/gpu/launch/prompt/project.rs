use serde_json::json;

use super::multiply::Product;
use super::{Planner, bindings};
use crate::Result;
use crate::gpu::launch::per_token;
use crate::gpu::launch::project::{matrices, rows};
use crate::graph::Project;

/// Results that a workgroup finishes.
const ROWS: usize = 512;

impl Planner<'_> {
    pub(in crate::gpu::launch) fn chunk_project(&mut self, op: &Project) -> Result<()> {
        let x = self.packed(op.x)?;
        let mut product = Product::new(1);
        let mut bindings = bindings!["scales" => x.scales.clone()];
        let (mut jobs, mut groups) = (Vec::new(), 0);
        for (index, part) in op.parts.iter().enumerate() {
            let mut job = self.job(&format!("job{index}"), part, &mut bindings)?;
            job["matrices"] = matrices(part).iter().map(|matrix| product.view(matrix)).collect();
            let start = groups;
            groups += rows(part).div_ceil(ROWS);
            job["groups"] = json!(start..groups);
            jobs.push(job);
        }
        product.split();
        bindings.push(("products".into(), self.multiply_dense(op.name, &product, &x)));
        let parameters = json!({ "jobs": jobs, "rows": ROWS, "width": product.width, "splits": product.splits });
        self.launch("finish", "prompt/finish.wgsl", parameters, bindings, per_token(groups));
        Ok(())
    }
}
