//! Changes the launches of a [`Moe`] so that they find its experts in the arena. The products themselves stay as they are.

use serde_json::json;

use super::{GROUP_WORDS, Planner, bindings, merge, one_workgroup};
use crate::experts::Layer;
use crate::gpu::plan::{ExpertResource, Fixed, Launch, Resource, Stop, Sweep, Work};
use crate::graph::{Finish, Moe, Op, Project, Projection, Value};
use crate::{Error, Result};

impl Planner<'_> {
    /// The index of the current op among the graph's [`Moe`]s, if it is one.
    pub(super) fn layer(&self) -> Option<usize> {
        let is_moe = |op: &&Op| matches!(op, Op::Moe(_));
        self.graph.ops.get(self.op).filter(is_moe).map(|_| self.graph.ops[..self.op].iter().filter(is_moe).count())
    }

    /// Call once the op has been lowered as for a resident model.
    pub(super) fn stream(&mut self, op: &Moe) -> Result<()> {
        let route = self.launches.iter().rposition(|launch| launch.name == "route" && launch.op == self.op);
        let (Some(layer), Some(route), true) = (self.layer(), route, self.op < self.graph.head) else {
            return Err(Error::Input("this graph's experts cannot be streamed".into()));
        };
        let rest = self.launches.split_off(route + 1);
        if self.is_chunk() { self.sweep(op, layer, rest) } else { self.admit(op, layer, rest) }
    }

    fn admit(&mut self, op: &Moe, layer: usize, mut rest: Vec<Launch>) -> Result<()> {
        let groups = self.scratch(op.top_k * GROUP_WORDS);
        rest.iter_mut().for_each(|launch| _ = redirect(launch, &Layer::of(op), layer));
        let fused = (rest[0].parameters["tile"]["fused"] == true).then(|| rest.remove(0));
        for (_, resource) in rest.iter_mut().flat_map(|launch| &mut launch.bindings) {
            if let Resource::Experts(ExpertResource::Routes(_)) = resource {
                *resource = groups.clone();
            }
        }
        // The products may run twice, so none may take the scratch of another's input.
        let scratch =
            rest.iter().flat_map(|launch| &launch.bindings).filter(|(_, it)| matches!(it, Resource::Scratch(_)));
        let kept: Vec<_> = scratch.map(|(_, resource)| ("kept".to_owned(), resource.clone())).collect();
        let mut bindings = bindings![
            "groups" => Resource::from(ExpertResource::Routes(layer)),
            "row" => Resource::from(ExpertResource::Row(layer)),
            "halt" => Resource::from(ExpertResource::Halt),
            "admitted" => groups,
        ];
        bindings.extend(kept.clone());

        let joined = self.launches.len() - 1;
        let route = &self.launches[joined];
        let (mut parameters, both) = (route.parameters.clone(), [&route.bindings[..], &bindings].concat());
        parameters["admits"] = true.into();
        let replaced = 1 + usize::from(fused.is_some());
        if let Some(mut fused) = fused {
            merge(&mut fused.parameters, parameters);
            fused.bindings.extend(both);
            self.launches.push(fused);
        } else {
            self.launch("route", route.kernel, parameters, both, one_workgroup);
        }
        self.launches.swap(joined, joined + 1);
        let guess = self.launches.len();
        if self.target.streams.is_some_and(|streams| streams.prefetch) {
            self.guess(op)?;
        }
        let (admit, parameters) = (self.launches.len(), json!({ "experts": op.scores.width, "top_k": op.top_k }));
        self.launch("admit", "streaming/admit.wgsl", parameters, bindings, one_workgroup);
        self.launches.append(&mut rest);
        let combine = self.launches.len() - 1;
        self.launches[combine].bindings.extend(kept);
        self.stops.push(Stop { joined, guess, admit, rejoin: admit + replaced, combine });
        Ok(())
    }

    /// Applies the next layer's router to this layer's input.
    fn guess(&mut self, op: &Moe) -> Result<()> {
        let later = &self.graph.ops[self.op + 1..];
        let Some(next) = later.iter().find_map(|op| if let Op::Moe(next) = op { Some(next) } else { None }) else {
            return Ok(());
        };
        let mut parts =
            later.iter().flat_map(|op| if let Op::Project(project) = op { &project.parts[..] } else { &[] });
        let suits = |part: &&Projection| matches!(part.finish, Finish::Scale(_)) && part.matrix.columns() == op.x.width;
        let Some(router) = parts.find(|part| part.out == next.scores).filter(suits) else { return Ok(()) };
        let out = Value { id: usize::MAX, ..router.out };
        self.project(&Project { name: "guess", x: op.x, parts: vec![Projection { out, ..router.clone() }] })?;
        let (Some(Resource::Scratch(written)), Some(launch)) = (self.plain.remove(&out), self.launches.last_mut())
        else {
            return Err(super::unreadable(next.scores));
        };
        launch.site = None;
        for (_, resource) in
            launch.bindings.iter_mut().filter(|(_, it)| matches!(it, &Resource::Scratch(id) if id == written))
        {
            *resource = ExpertResource::Guesses.into();
        }
        Ok(())
    }

    /// Makes every launch of a window but those that admit do nothing after a miss.
    pub(super) fn add_halts(&mut self) {
        for (index, launch) in self.launches.iter_mut().enumerate() {
            let stop = self.stops.iter().find(|stop| (stop.admit..stop.combine).contains(&index));
            if stop.is_none_or(|stop| stop.admit != index) {
                launch.parameters["halts"] = true.into();
                launch.bindings.push(("halted".into(), ExpertResource::Halted { earlier: stop.is_some() }.into()));
            }
        }
    }

    /// Puts a launch before each product that selects the spans of one wave.
    fn sweep(&mut self, op: &Moe, layer: usize, rest: Vec<Launch>) -> Result<()> {
        let scratch = |launch: &Launch, name: &str| match launch.bindings.iter().find(|(bound, _)| bound == name) {
            Some(&(_, Resource::Scratch(id))) => Ok(id),
            _ => Err(Error::Device(format!("the launch {} has no {name} to stream by", launch.name))),
        };
        let routed = self.launches.len();
        let mut sweep = Sweep { routed, pairs: scratch(&self.launches[routed - 1], "pairs")?, products: Vec::new() };
        for mut launch in rest {
            let parts = redirect(&mut launch, &Layer::of(op), layer);
            if !parts.is_empty() {
                let spans = scratch(&launch, "spans")?;
                let selected = self.scratch_bytes(self.scratch[spans]);
                launch.bindings.retain(|(name, _)| name != "spans");
                launch.bindings.push(("spans".into(), selected.clone()));
                let bindings = bindings![
                    "spans" => Resource::Scratch(spans),
                    "slots" => Resource::from(ExpertResource::Wave),
                    "selected" => selected,
                ];
                let work = std::sync::Arc::new(launch.work);
                let product = work.clone();
                launch.work = Box::new(move |extent| product(extent));
                sweep.products.push((self.launches.len(), parts));
                self.launch("select", "streaming/select.wgsl", json!({}), bindings, move |extent| {
                    let [groups, spans, _] = work(extent).grid;
                    Work { grid: [spans * groups.min(1), 1, 1], bytes: 0 }
                });
            }
            self.launches.push(launch);
        }
        self.sweeps.push(sweep);
        Ok(())
    }
}

/// Binds the layer's pool in place of its tensors, and returns the parts that the launch reads.
fn redirect(launch: &mut Launch, experts: &Layer, layer: usize) -> Vec<usize> {
    let mut parts = Vec::new();
    launch.bindings.retain_mut(|(name, resource)| {
        let Resource::Fixed(Fixed::Weights(tensor, bank)) = resource else { return true };
        let Some(part) = experts.parts.iter().position(|part| std::ptr::eq(part.bytes(), tensor.bytes())) else {
            return true;
        };
        if bank.start > 0 {
            return false;
        }
        let declared = launch.parameters["tensors"].as_array_mut().into_iter().flatten();
        declared.filter(|it| it["name"].as_str() == name.strip_suffix("_bank0")).for_each(|it| it["banks"] = 1.into());
        *resource = ExpertResource::Weights { layer, part }.into();
        parts.push(part);
        true
    });
    parts
}
