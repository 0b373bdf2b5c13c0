//! Gathers the matrix products of one input into one op, which is one dispatch on a GPU.

use super::{Linear, Net};
use crate::graph::{Finish, Op, Project, Projection, Value};

#[must_use]
pub struct Products(Project);

impl Products {
    pub fn new(name: &'static str, x: Value) -> Self {
        Self(Project { name, x, parts: Vec::new() })
    }

    pub fn add(&mut self, net: &mut Net, linear: Linear) -> Value {
        self.add_with(net, linear, Finish::Scale(1.0))
    }

    pub fn add_with(&mut self, net: &mut Net, Linear { matrix, bias }: Linear, finish: Finish) -> Value {
        let out = net.graph.value(match &finish {
            Finish::Scale(_) | Finish::Silu(_) | Finish::SwiGlu { .. } => matrix.rows,
            Finish::Mix { .. } => net.width,
            Finish::Residual(residual) => residual.stream.width,
        });
        self.0.parts.push(Projection { matrix, bias, finish, out });
        out
    }

    pub fn push(self, net: &mut Net) {
        net.graph.push(Op::Project(self.0));
    }
}
