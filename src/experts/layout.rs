//! The sizes of a graph's experts, and how an arena is divided among them.

use std::collections::HashMap;

use crate::executor::MAX_WINDOW;
use crate::gguf::Tensor;
use crate::graph::{Finish, Graph, Moe, Op};

/// The bytes of a graph's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The routed experts, which can be streamed.
    pub experts: u64,
    /// The rest, which is always on the device. A table that the host reads is not counted.
    pub others: u64,
    /// The least arena that runs.
    pub least: u64,
}

impl Footprint {
    pub fn of(graph: &Graph) -> Self {
        let layers = layers(graph);
        let others = graph.ops.iter().flat_map(|op| match op {
            Op::Embed(op) => vec![&op.table],
            Op::Project(op) => Vec::from_iter(op.parts.iter().flat_map(|part| match &part.finish {
                Finish::SwiGlu { up } => vec![&part.matrix, up],
                _ => vec![&part.matrix],
            })),
            Op::Moe(op) => op.shared.iter().map(|shared| &shared.down).collect(),
            _ => Vec::new(),
        });
        let others: HashMap<_, _> =
            others.map(|matrix| (matrix.tensor.bytes().as_ptr(), matrix.tensor.bytes().len() as u64)).collect();
        let mut least = HashMap::new();
        for layer in &layers {
            let bytes = least.entry(layer.part_bytes()).or_insert(0);
            *bytes = (layer.least_slots() * layer.expert_bytes()).max(*bytes);
        }
        Self {
            experts: layers.iter().map(|layer| (layer.experts * layer.expert_bytes()) as u64).sum(),
            others: others.values().sum(),
            least: least.values().sum::<usize>() as u64,
        }
    }
}

/// The experts of one [`Moe`].
#[derive(Clone, Debug)]
pub struct Layer {
    pub experts: usize,
    pub top_k: usize,
    /// Its tensors, each of which holds a *part* of every expert: gate, up and down, or two if the first are merged.
    pub parts: Vec<Tensor>,
}

pub fn layers(graph: &Graph) -> Vec<Layer> {
    graph.ops.iter().filter_map(|op| if let Op::Moe(moe) = op { Some(Layer::of(moe)) } else { None }).collect()
}

impl Layer {
    pub fn of(op: &Moe) -> Self {
        let mut parts = Vec::from([&op.gate, &op.up, &op.down].map(|experts| experts.matrix.tensor.clone()));
        parts.dedup_by(|a, b| std::ptr::eq(a.bytes(), b.bytes()));
        Self { experts: op.scores.width, top_k: op.top_k, parts }
    }

    /// Layers for which this is equal can share slots.
    pub fn part_bytes(&self) -> Vec<usize> {
        self.parts.iter().map(|tensor| tensor.bytes().len() / self.experts).collect()
    }

    pub fn expert_bytes(&self) -> usize {
        self.part_bytes().iter().sum()
    }

    /// All that one window can choose.
    pub fn least_slots(&self) -> usize {
        self.experts.min(MAX_WINDOW * self.top_k)
    }
}
