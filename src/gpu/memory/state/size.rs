//! What states will take, before any is allocated.

use std::collections::HashSet;

use super::grown;
use crate::Result;
use crate::gpu::launch::{self, PAGE};
use crate::gpu::memory::PADDING;
use crate::gpu::plan::{Per, Resource};
use crate::gpu::{Gpu, Tiles};
use crate::graph::Graph;

/// The bytes of a graph's state.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateSize {
    pub page: u64,
    pub sequence: u64,
    /// The most pages for which each layer's part fits a binding.
    pub most_pages: usize,
}

impl StateSize {
    pub fn of(gpu: &Gpu, graph: &Graph) -> Result<Self> {
        graph.check().map_err(crate::Error::Input)?;
        let plan = launch::plan(graph, gpu.target, &Tiles::default(), 1)?;
        let states = plan.resources().filter_map(|it| if let Resource::State(state) = it { Some(state) } else { None });
        let states: HashSet<_> = states.collect();
        let bytes = |per| states.iter().filter(|state| state.per == per).map(|state| state.bytes as u64).sum();
        let paged = states.iter().filter(|state| state.per == Per::Page);
        let most_pages = (gpu.target.binding_limit - PADDING) / paged.map(|state| state.bytes).fold(1, usize::max);
        Ok(Self { page: bytes(Per::Page), sequence: bytes(Per::Sequence), most_pages })
    }

    /// For sequences of these lengths, each with one snapshot. `u64::MAX` if no amount of memory will do.
    pub fn bytes(self, lengths: impl IntoIterator<Item = usize>) -> u64 {
        let (sequences, pages) =
            lengths.into_iter().fold((0, 0), |(n, sum), length| (n + 1, sum + length.div_ceil(PAGE)));
        let Some(pool) = pools().take_while(|&pool| pool <= self.most_pages).find(|&pool| pool >= pages) else {
            return u64::MAX;
        };
        (pool as u64).saturating_mul(self.page).saturating_add(2 * sequences * self.sequence)
    }

    /// The longest sequence, up to `most`, that fits in `room` by itself.
    pub fn longest(self, room: u64, most: usize) -> usize {
        let lengths = pools().map(|pool| pool * PAGE).take_while(|&length| length < most).chain([most]);
        lengths.take_while(|&length| self.bytes([length]) <= room.min(u64::MAX - 1)).last().unwrap_or(0)
    }
}

/// The sizes that the pool of pages takes, as it grows.
fn pools() -> impl Iterator<Item = usize> {
    std::iter::successors(Some(0), |&pages| Some(grown(pages)))
}
