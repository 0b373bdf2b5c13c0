//! The route kernel on its own, with or without a slot map, for tests and benches.

use std::sync::Arc;

use super::inputs::Inputs;
use super::launch::{GROUP_WORDS, Planner, Residency, Routing};
use super::plan::Resource;
use super::{Gpu, GpuExecutor, Kernels, Settings, Tiles};
use crate::executor::MAX_WINDOW;
use crate::graph::{Builder, Feed, Graph, Op, Source, Vector};
use crate::{Error, Result};

pub struct Router {
    pub experts: usize,
    pub top_k: usize,
    /// The most pairs in a group.
    pub group_size: usize,
    /// Per expert, its slot or `u32::MAX`; and the bonus for those that have one.
    pub residency: Option<(Vec<u32>, Option<f32>)>,
    /// Dispatches in a window.
    pub repeats: usize,
}

impl Router {
    /// A window's input is its tokens' scores, and its values are the bits of their groups.
    pub fn load(&self, gpu: &Gpu, settings: &Settings) -> Result<(GpuExecutor, Arc<Graph>)> {
        let mut builder = Builder::default();
        let (scores, output) = (builder.value(self.experts), builder.value(self.top_k * GROUP_WORDS));
        builder.push(Op::Feed(Feed { source: Source::Caller, out: scores }));
        let graph = Arc::new(builder.finish(output));
        let routing = Routing {
            scores: Resource::Input(Inputs::new(&graph, MAX_WINDOW).range(scores).expect("it is the only feed")),
            experts: self.experts,
            top_k: self.top_k,
            residency: self.residency.as_ref().map(|(slots, bonus)| Residency {
                slots: Resource::from(&Vector::from(bytemuck::cast_slice(slots))),
                bonus: *bonus,
            }),
        };
        let tiles = Tiles::default();
        let plan = |capacity: usize| {
            let mut planner = Planner::new(&graph, gpu.target, &tiles, capacity);
            let routes = (0..self.repeats).map(|_| planner.route(&routing, self.group_size.min(capacity), None));
            let Some(&Resource::Scratch(groups)) = routes.collect::<Vec<_>>().last() else {
                return Err(Error::Input("there is nothing to route".into()));
            };
            planner.sample(groups, output.width);
            Ok(planner.finish(groups))
        };
        let mut kernels = Kernels::new(settings.shaders.clone(), Tiles::default());
        for capacity in [1, 2, 4, 8] {
            kernels.install(gpu, plan(capacity)?, capacity, settings.guarded)?;
        }
        let executor = GpuExecutor::for_plan(gpu, graph.clone(), &plan(1)?, kernels, settings.guarded, &mut |_| {})?;
        Ok((executor, graph))
    }
}
