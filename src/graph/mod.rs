//! A model as plain data: a list of coarse ops over per-token vectors. Both executors run it.

mod check;
mod feed;
mod matrix;
mod ops;
#[cfg(test)]
mod tests;
mod uses;

use std::sync::Arc;

pub use check::{MAX_EXPERTS, MAX_HEAD_SIZE, MAX_HEADS, MAX_STREAMS, MAX_TAPS, MAX_TOP_K};
pub use matrix::Matrix;
pub use ops::*;

/// Weights that a kernel decodes at a time. Every matrix's row length is a multiple of it.
pub const UNIT: usize = 32;

/// A vector of numbers per token, written by exactly one op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Value {
    pub id: usize,
    pub width: usize,
}

/// A small tensor (norm gains, biases, taps), decoded.
pub type Vector = Arc<[f32]>;

/// Ops in the order that they run.
#[derive(Clone, Debug)]
pub struct Graph {
    pub ops: Vec<Op>,
    /// The logits, or whatever else the graph computes.
    pub output: Value,
    /// Ops from this index on serve only `output`, and are skipped when nobody wants it.
    pub head: usize,
    /// The residual that the head starts from.
    pub hidden: Option<Value>,
    /// A value that is handed to the host beside the output.
    pub tap: Option<Value>,
}

/// Collects ops and numbers their values.
#[derive(Default)]
pub struct Builder {
    ops: Vec<Op>,
    values: usize,
    head: Option<(usize, Value)>,
}

impl Builder {
    pub fn value(&mut self, width: usize) -> Value {
        self.values += 1;
        Value { id: self.values - 1, width }
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Marks the ops that follow as [`Graph::head`], which starts from `hidden`.
    pub fn begin_head(&mut self, hidden: Value) {
        self.head = Some((self.ops.len(), hidden));
    }

    pub fn finish(self, output: Value) -> Graph {
        let (head, hidden) = self.head.unzip();
        Graph { head: head.unwrap_or(self.ops.len()), ops: self.ops, output, hidden, tap: None }
    }
}
