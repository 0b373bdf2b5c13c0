use serde_json::{Value as Json, json};

use super::{Planner, bindings};
use crate::gpu::plan::{Bindings, ExpertResource, Resource, Work};
use crate::gpu::tiles::Site;

/// Four-byte words in `Group` of `wgsl/moe/group.wgsl`.
pub const GROUP_WORDS: usize = 6;

#[derive(Clone)]
pub struct Routing {
    pub scores: Resource,
    pub experts: usize,
    pub top_k: usize,
    /// Without it, an expert's slot is its id.
    pub residency: Option<Residency>,
}

#[derive(Clone)]
pub struct Residency {
    /// Per expert, its slot or `u32::MAX`.
    pub slots: Resource,
    /// Added to the scores of resident experts after the first three ranks.
    pub bonus: Option<f32>,
}

impl Routing {
    /// What `wgsl/moe/choose.wgsl` needs.
    pub(super) fn describe(&self, capacity: usize) -> (Json, Bindings) {
        let residency = self.residency.as_ref();
        let parameters = json!({
            "tokens": capacity,
            "experts": self.experts,
            "top_k": self.top_k,
            "slot_map": residency.is_some(),
            "bonus": residency.and_then(|residency| residency.bonus),
        });
        (parameters, bindings!["scores" => self.scores.clone(), "slots" => residency.map(|known| known.slots.clone())])
    }
}

impl Planner<'_> {
    pub(super) fn groups(&mut self, top_k: usize) -> Resource {
        // A layer's stay where the host can find them.
        self.layer().map_or_else(|| self.scratch(top_k * GROUP_WORDS), |layer| ExpertResource::Routes(layer).into())
    }

    /// Routes in a dispatch of its own, and returns the groups, of at most `group_size` pairs each.
    pub fn route(&mut self, routing: &Routing, group_size: usize, site: Option<Site>) -> Resource {
        let groups = self.groups(routing.top_k);
        let bonus = self.target.streams.and_then(|streams| streams.bonus);
        let aware = self.layer().filter(|_| bonus.is_some());
        let residency = aware.map(|layer| Residency { slots: ExpertResource::Row(layer).into(), bonus });
        let routing = Routing { residency: residency.or(routing.residency.clone()), ..routing.clone() };
        let (mut parameters, mut bindings) = routing.describe(self.capacity);
        parameters["group_size"] = group_size.into();
        bindings.push(("groups".into(), groups.clone()));
        self.launch("route", "moe/route.wgsl", parameters, bindings, |_| Work { grid: [1, 1, 1], bytes: 0 }).site =
            site;
        groups
    }
}
