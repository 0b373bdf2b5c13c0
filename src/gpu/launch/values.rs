//! Where values live, how they are laid out, and how norms and residuals fold into their neighbours.

use std::collections::HashSet;

use serde_json::{Value as Json, json};

use super::{Planner, bindings, per_token, unreadable};
use crate::Result;
use crate::gpu::plan::{Bindings, Resource};
use crate::graph::{Gain, Graph, Norm, Op, Residual, Value, Vector};

/// A value interleaved for matrix products.
#[derive(Clone)]
pub struct Stored {
    pub resource: Resource,
    pub norm: Option<PendingNorm>,
}

/// A norm whose gain has been applied, and whose 1/RMS its readers apply.
#[derive(Clone)]
pub struct PendingNorm {
    raw: Resource,
    pub scales: Resource,
    pub streams: usize,
    epsilon: f32,
    /// Whether a reader has filled `scales`.
    pub published: bool,
}

impl Stored {
    pub fn streams(&self) -> usize {
        self.norm.as_ref().map_or(1, |norm| norm.streams)
    }

    /// What `wgsl/linear/input.wgsl` needs.
    pub fn as_input(&self, width: usize) -> (Json, Bindings) {
        let norm = self.norm.as_ref();
        let mode = norm.map(|norm| if norm.published { "published" } else { "measure" });
        (
            json!({ "width": width, "streams": self.streams(), "norm": mode, "epsilon": norm.map(|norm| norm.epsilon) }),
            bindings![
                "x" => self.resource.clone(),
                "x_raw" => norm.filter(|norm| !norm.published).map(|norm| norm.raw.clone()),
                "x_scales" => norm.map(|norm| norm.scales.clone()),
            ],
        )
    }
}

/// The values that matrix products read, which their writers interleave where they can.
pub fn multiplied(graph: &Graph) -> HashSet<Value> {
    let inputs = graph.ops.iter().flat_map(|op| match op {
        Op::Project(project) => [Some(project.x), None],
        Op::Moe(moe) => [Some(moe.x), moe.shared.as_ref().map(|shared| shared.hidden)],
        _ => [None, None],
    });
    inputs.flatten().filter(|&value| value != graph.output).collect()
}

pub fn layout(width: usize, interleaved: bool) -> Json {
    json!({ "width": width, "interleaved": interleaved })
}

impl Planner<'_> {
    pub(super) fn read(&self, value: Value) -> Result<Resource> {
        self.plain.get(&value).cloned().ok_or_else(|| unreadable(value))
    }

    pub(super) fn read_if(&self, value: Option<Value>) -> Result<Option<Resource>> {
        value.map(|value| self.read(value)).transpose()
    }

    pub(super) fn operand(&mut self, value: Value) -> Result<Stored> {
        if !self.operands.contains_key(&value) {
            let resource = self.prepare(value, None)?;
            self.operands.insert(value, Stored { resource, norm: None });
        }
        Ok(self.operands[&value].clone())
    }

    /// Makes room for an op's output, in the layout that its readers want.
    pub(super) fn write(&mut self, value: Value) -> (Json, Resource) {
        let resource = self.scratch(value.width);
        let interleaved = !self.is_chunk() && self.multiplied.contains(&value);
        if interleaved {
            self.operands.insert(value, Stored { resource: resource.clone(), norm: None });
        } else {
            self.plain.insert(value, resource.clone());
        }
        (layout(value.width, interleaved), resource)
    }

    /// What `writer` in `wgsl/lib/stream.wgsl` needs. It takes over the norm that reads `value`, if one does.
    pub(super) fn write_stream(&mut self, name: &str, value: Value) -> (Json, Bindings) {
        let out = self.scratch(value.width);
        self.plain.insert(value, out.clone());
        let norm = self.graph.ops[self.op..].iter().find_map(|op| match op {
            Op::Norm(norm) if norm.x == value && !self.is_chunk() => Some(norm),
            _ => None,
        });
        let normed = norm.map(|norm| {
            let normed = self.scratch(value.width);
            self.store_normed(norm, out.clone(), normed.clone());
            normed
        });
        let mut parameters = layout(value.width, false);
        parameters["normed"] = norm.map(|_| layout(value.width, true)).into();
        let bindings = bindings![
            format!("{name}_out") => out,
            format!("{name}_normed") => normed,
            format!("{name}_norm_gain") => norm.map(|norm| Resource::from(&norm.gain)),
        ];
        (parameters, bindings)
    }

    /// What `residual` in `wgsl/lib/stream.wgsl` needs, to add a sublayer's output of `rows` numbers.
    pub(super) fn residual(&mut self, name: &str, add: &Residual, rows: usize, out: Value) -> Result<(Json, Bindings)> {
        let (gain, gates) = match add.gain {
            Gain::Constant(gain) => (Some(gain), None),
            Gain::Gated(gates) => (None, Some(gates)),
        };
        let (written, mut bindings) = self.write_stream(name, out);
        bindings.extend(bindings![
            format!("{name}_stream") => self.read(add.stream)?,
            format!("{name}_gates") => self.read_if(gates)?,
        ]);
        Ok((json!({ "out": written, "streams": out.width / rows, "gain": gain, "gated": gates.is_some() }), bindings))
    }

    pub(super) fn norm(&mut self, norm: &Norm) -> Result<()> {
        if !self.operands.contains_key(&norm.out) {
            let normed = self.prepare(norm.x, Some(&norm.gain))?;
            self.store_normed(norm, self.read(norm.x)?, normed);
        }
        Ok(())
    }

    fn store_normed(&mut self, norm: &Norm, raw: Resource, resource: Resource) {
        let scales = self.scratch(norm.streams);
        let pending = PendingNorm { raw, scales, streams: norm.streams, epsilon: norm.epsilon, published: false };
        self.operands.insert(norm.out, Stored { resource, norm: Some(pending) });
    }

    fn prepare(&mut self, value: Value, gain: Option<&Vector>) -> Result<Resource> {
        let out = self.scratch(value.width);
        let parameters = json!({ "out": layout(value.width, true), "has_gain": gain.is_some() });
        let bindings = bindings!["x" => self.read(value)?, "gain" => gain.map(Resource::from), "out" => out.clone()];
        self.launch("prepare", "linear/prepare.wgsl", parameters, bindings, per_token(value.width.div_ceil(4 * 128)));
        Ok(out)
    }
}
