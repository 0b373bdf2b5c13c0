//! The experts, from a layer's normed input to the residual.

use super::{Linear, Net, Products};
use crate::Result;
use crate::graph::{Activation, Experts, Finish, Moe, Op, Residual, SharedExpert, Value};

/// What an architecture fixes about its experts.
#[derive(Clone, Copy)]
pub struct ExpertStyle {
    pub activation: Activation,
    /// There is always a shared expert, and it has a gate. Otherwise a file may declare one without a gate.
    pub gated_shared: bool,
}

impl ExpertStyle {
    pub const PLAIN: Self = Self { activation: Activation::SwiGlu, gated_shared: false };
}

impl Net<'_> {
    pub fn moe(&mut self, x: Value, residual: Residual) -> Result<Value> {
        let (width, experts, top_k, activation) = (self.width, self.experts, self.top_k, self.expert_style.activation);
        let mut products = Products::new("router", x);
        let router = self.file.linear("ffn_gate_inp", &[width, experts])?;
        let scores = products.add(self, router);
        let shared = self.shared_expert(&mut products)?;
        products.push(self);

        let [hidden, ..] = self.file.shape("ffn_down_exps")?;
        let down = self.file.linear("ffn_down_exps", &[hidden, width, experts])?;
        let parts = [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)];
        let [gate, up] = self.file.stacked("ffn_gate_up_exps", parts, width, experts)?;
        let [gate, up, down] = [gate, up, down].map(|Linear { matrix, bias }| Experts { matrix, bias });
        Ok(self.op(residual.stream.width, |out| {
            Op::Moe(Moe { x, scores, top_k, gate, up, down, activation, shared, residual, out })
        }))
    }

    fn shared_expert(&mut self, products: &mut Products) -> Result<Option<SharedExpert>> {
        let (file, width, gated) = (&self.file, self.width, self.expert_style.gated_shared);
        if !gated && file.optional::<usize>("expert_shared_feed_forward_length")?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let [hidden, ..] = file.shape("ffn_down_shexp")?;
        let down = file.matrix("ffn_down_shexp", &[hidden, width])?;
        let up = file.matrix("ffn_up_shexp", &[width, hidden])?;
        let inner_gate = file.matrix("ffn_gate_shexp", &[width, hidden])?;
        let gate = gated.then(|| file.linear("ffn_gate_inp_shexp", &[width, 1])).transpose()?;
        Ok(Some(SharedExpert {
            hidden: products.add_with(self, inner_gate.into(), Finish::SwiGlu { up }),
            down,
            gate: gate.map(|gate| products.add(self, gate)),
        }))
    }
}
