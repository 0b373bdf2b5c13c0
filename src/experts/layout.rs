//! The sizes of a graph's experts, and how an arena is divided among them.

use std::collections::{BTreeMap, HashMap};

use crate::executor::MAX_WINDOW;
use crate::gguf::Tensor;
use crate::graph::{Finish, Graph, Moe, Op};

/// A pool is resized by copying it, so part of one exists twice for a moment.
const POOL_BYTES: u64 = 1 << 30;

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
        Self {
            experts: layers.iter().map(|layer| (layer.experts * layer.expert_bytes()) as u64).sum(),
            others: others.values().sum(),
            least: Division::new(&layers, 0, usize::MAX).least_bytes(),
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

    /// Of all parts of one expert.
    pub fn expert_bytes(&self) -> usize {
        self.part_bytes().iter().sum()
    }

    /// All that one window can choose.
    fn least_slots(&self) -> usize {
        self.experts.min(MAX_WINDOW * self.top_k)
    }
}

/// Slots that several layers share. Each part has one buffer, so that kernels are those of a resident model.
#[derive(Clone, Debug)]
pub struct Pool {
    pub layers: Vec<usize>,
    pub part_bytes: Vec<usize>,
    /// Of all its layers.
    experts: usize,
    least: usize,
    most: usize,
}

impl Pool {
    fn bytes(&self, slots: usize) -> u64 {
        (slots * self.part_bytes.iter().sum::<usize>()) as u64
    }
}

/// The pools of an arena.
#[derive(Clone, Debug)]
pub struct Division {
    pub pools: Vec<Pool>,
    /// Per layer.
    pub pool_of: Vec<usize>,
}

impl Division {
    /// For an arena of up to `arena` bytes, in buffers of up to `buffer_limit`.
    pub fn new(layers: &[Layer], arena: u64, buffer_limit: usize) -> Self {
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        layers.iter().enumerate().for_each(|(index, layer)| kinds.entry(layer.part_bytes()).or_default().push(index));
        let pool = |members: Vec<usize>| {
            let part_bytes = layers[members[0]].part_bytes();
            let experts = members.iter().map(|&index| layers[index].experts).sum();
            let least = members.iter().map(|&index| layers[index].least_slots()).max().unwrap_or(0);
            let most = (buffer_limit / part_bytes.iter().max().unwrap_or(&1)).clamp(least, experts);
            Pool { layers: members, part_bytes, experts, least, most }
        };
        let kinds: Vec<_> = kinds.into_values().map(pool).collect();
        let whole: u64 = kinds.iter().map(|kind| kind.bytes(kind.experts)).sum();
        let mut spare = arena.saturating_sub(kinds.iter().map(|kind| kind.bytes(kind.least)).sum());

        let mut pools = Vec::new();
        for kind in kinds {
            let slots = (kind.experts as f64 * (arena as f64 / whole as f64).min(1.0)).ceil() as usize;
            let fitting = kind.most.min((POOL_BYTES / kind.bytes(1)) as usize).max(kind.least);
            let members_each = (kind.layers.len() * fitting / slots.max(1)).clamp(1, kind.layers.len());
            let count = kind.layers.len().div_ceil(members_each).min(1 + (spare / kind.bytes(kind.least)) as usize);
            spare -= kind.bytes(kind.least) * (count as u64 - 1);
            // Early and late layers spread their choices differently, so each pool has some of both.
            pools.extend((0..count).map(|first| pool(kind.layers[first..].iter().step_by(count).copied().collect())));
        }
        let mut pool_of = vec![0; layers.len()];
        for (index, pool) in pools.iter().enumerate() {
            pool.layers.iter().for_each(|&layer| pool_of[layer] = index);
        }
        Self { pools, pool_of }
    }

    pub fn least_bytes(&self) -> u64 {
        self.pools.iter().map(|pool| pool.bytes(pool.least)).sum()
    }

    /// Given each pool's slots.
    pub fn bytes(&self, slots: &[usize]) -> u64 {
        self.pools.iter().zip(slots).map(|(pool, &slots)| pool.bytes(slots)).sum()
    }

    /// Each pool's slots within `limit`, so that all hold the same share of their experts.
    pub fn divide(&self, limit: u64) -> Vec<usize> {
        self.step_to(self.pools.iter().map(|pool| pool.least).collect(), limit, |_| 1)
    }

    /// As [`divide`](Self::divide), but in coarse steps from `slots`, so that a small change moves few pools.
    pub fn adjust(&self, slots: Vec<usize>, limit: u64) -> Vec<usize> {
        let slots = slots.into_iter().zip(&self.pools).map(|(slots, pool)| slots.max(pool.least)).collect();
        self.step_to(slots, limit, |slots| slots.div_ceil(8))
    }

    fn step_to(&self, mut slots: Vec<usize>, limit: u64, step: impl Fn(usize) -> usize) -> Vec<usize> {
        let share = |index: usize, slots: &[usize]| ((slots[index] as u64) << 32) / self.pools[index].experts as u64;
        let must_shrink = self.bytes(&slots) > limit;
        loop {
            let pools = self.pools.iter().enumerate();
            match limit.checked_sub(self.bytes(&slots)) {
                None => {
                    let large = pools.filter(|&(index, pool)| slots[index] > pool.least);
                    let Some((index, pool)) = large.max_by_key(|&(index, _)| share(index, &slots)) else { break };
                    slots[index] = (slots[index] - step(slots[index])).max(pool.least);
                }
                Some(_) if must_shrink => break,
                Some(room) => {
                    let small = pools.filter(|&(index, pool)| slots[index] < pool.most && pool.bytes(1) <= room);
                    let Some((index, pool)) = small.min_by_key(|&(index, _)| share(index, &slots)) else { break };
                    slots[index] =
                        (slots[index] + step(slots[index]).min((room / pool.bytes(1)) as usize)).min(pool.most);
                }
            }
        }
        slots
    }
}
