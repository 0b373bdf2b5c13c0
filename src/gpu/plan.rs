//! A graph lowered to kernel launches over named resources, as plain data.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::tiles::{Class, Site};
use crate::executor::Want;
use crate::gguf::Tensor;
use crate::graph::Vector;
use crate::quant::Format;

/// What a plan must know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub class: Class,
    /// A lower bound on the subgroup size: 4, 8, 16 or 32.
    pub subgroup: usize,
    pub binding_limit: usize,
    pub matrices: MatrixUnit,
    /// Without it, all experts are resident.
    pub streams: Option<Streams>,
}

/// What a plan must know of how experts are streamed.
#[derive(Clone, Copy, Debug)]
pub struct Streams {
    pub bonus: Option<f32>,
    pub prefetch: bool,
}

/// How a device multiplies fragments of matrices; see `wgsl/prompt/fragments.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct MatrixUnit {
    /// Whether they are cooperative matrices.
    pub native: bool,
    pub side: usize,
    /// The threads that hold one.
    pub team: usize,
    /// Whether they load only from arrays of scalars.
    pub scalars: bool,
}

impl MatrixUnit {
    /// Plain arithmetic, which any device can do.
    pub const EMULATED: Self = Self { native: false, side: 8, team: 16, scalars: false };
    pub const METAL: Self = Self { native: true, side: 8, team: 32, scalars: true };
    /// Its tiles need 48 KiB of workgroup memory.
    pub const LARGE: Self = Self { native: true, side: 16, team: 32, scalars: false };

    pub fn is_large(self) -> bool {
        self.side == Self::LARGE.side
    }
}

pub struct Plan {
    pub launches: Vec<Launch>,
    /// The size of each [`Resource::Scratch`].
    pub scratch: Vec<usize>,
    /// The scratch that holds the graph's output.
    pub output: usize,
    /// The scratch that holds the graph's tap.
    pub tap: Option<usize>,
    /// The first launch that reads a feed which depends on token ids. The host may have to wait for those.
    pub pause: Option<usize>,
    /// Per layer, in a window's plan that streams.
    pub stops: Vec<Stop>,
    /// Per layer, in a chunk's plan that streams.
    pub sweeps: Vec<Sweep>,
}

/// The launches at which a window may have to wait for experts.
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    /// Routes and admits at once, in place of all from the next launch up to `rejoin`. It may be a fused gate/up.
    pub joined: usize,
    /// Follows the route. From here up to `admit`, launches only guess the next layer's choice.
    pub guess: usize,
    /// Where a submission can begin with a fresh slot map, as one must after a miss.
    pub admit: usize,
    /// The launch that follows `joined`.
    pub rejoin: usize,
    /// The first that needs all of the layer's experts.
    pub combine: usize,
}

/// Where a chunk needs a layer's experts.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The launch after the route.
    pub routed: usize,
    /// The scratch that holds the route's result.
    pub pairs: usize,
    /// Each launch that selects spans for the product after it, with the parts of the experts that this reads.
    pub products: Vec<(usize, Vec<usize>)>,
}

pub struct Launch {
    pub name: &'static str,
    pub kernel: &'static str,
    pub parameters: serde_json::Value,
    pub bindings: Bindings,
    /// The index of the op that it belongs to.
    pub op: usize,
    pub phase: Phase,
    pub work: Box<dyn Fn(Extent) -> Work + Send + Sync>,
    /// The product that it computes, or that it could be fused into.
    pub site: Option<Site>,
}

/// Resources by their names in the shader. A variant need not use them all.
pub type Bindings = Vec<(String, Resource)>;

/// What the host knows of a window when it encodes it.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub tokens: usize,
    /// The highest position, plus one.
    pub depth: usize,
}

pub struct Work {
    /// Workgroups; none skips the launch.
    pub grid: [usize; 3],
    /// Weights and state read, for profiles.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Body,
    Head,
    Sample,
    /// Stands in for sampling as the end of a window.
    Stamp,
}

impl Phase {
    pub fn serves(self, want: Want) -> bool {
        match self {
            Self::Body => true,
            Self::Head => want != Want::Nothing,
            Self::Sample => want == Want::Samples,
            Self::Stamp => want != Want::Samples,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Resource {
    Fixed(Fixed),
    /// Lives within a window.
    Scratch(usize),
    State(State),
    /// A part of the buffer that the host writes for each window.
    Input(Range<usize>),
    Pages,
    Results,
    Experts(ExpertResource),
}

/// Layers count the graph's MoE ops. Only `Routes` exists without streaming.
#[derive(Clone, Copy, Debug)]
pub enum ExpertResource {
    /// A layer's groups.
    Routes(usize),
    /// The scores that a layer guesses for the next.
    Guesses,
    /// A layer's row of the slot map.
    Row(usize),
    /// The slots of a chunk's current wave.
    Wave,
    /// `Halt` in `wgsl/streaming/slots.wgsl`.
    Halt,
    /// One of its first two words.
    Halted { earlier: bool },
    /// The pool that holds a part of a layer's experts.
    Weights { layer: usize, part: usize },
}

/// Uploaded once.
#[derive(Clone, Debug)]
pub enum Fixed {
    Weights(Tensor, Range<usize>),
    Constant(Vector),
    Codebook(Format),
}

/// Outlives a window, and grows with use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    /// The index of the op that owns it.
    pub op: usize,
    pub name: &'static str,
    pub bytes: usize,
    pub per: Per,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Per {
    Page,
    Sequence,
}

impl From<&Vector> for Resource {
    fn from(vector: &Vector) -> Self {
        Self::Fixed(Fixed::Constant(vector.clone()))
    }
}

impl From<ExpertResource> for Resource {
    fn from(resource: ExpertResource) -> Self {
        Self::Experts(resource)
    }
}

impl Plan {
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.launches.iter().flat_map(|launch| &launch.bindings).map(|(_, resource)| resource)
    }

    /// Packs the scratch into as few buffers as lifetimes allow: each scratch's buffer, and each buffer's size.
    pub fn pack_scratch(&self) -> (Vec<usize>, Vec<usize>) {
        let mut lives = vec![(usize::MAX, 0); self.scratch.len()];
        for (index, launch) in self.launches.iter().enumerate() {
            for (_, resource) in &launch.bindings {
                if let &Resource::Scratch(id) = resource {
                    lives[id] = (lives[id].0.min(index), index);
                }
            }
        }
        self.tap.into_iter().chain([self.output]).for_each(|kept| lives[kept].1 = usize::MAX);

        // The largest first, so that a buffer's first tenant sets its size.
        let mut order: Vec<_> = (0..lives.len()).collect();
        order.sort_by_key(|&id| Reverse(self.scratch[id]));
        let mut homes = vec![0; lives.len()];
        // Each buffer's size, and its tenants' last launches by their first.
        let mut buffers: Vec<(usize, BTreeMap<usize, usize>)> = Vec::new();
        for id in order {
            let (first, last) = lives[id];
            let is_free =
                |tenants: &BTreeMap<_, _>| tenants.range(..=last).next_back().is_none_or(|(_, &end)| end < first);
            homes[id] = buffers.iter().rposition(|(_, tenants)| is_free(tenants)).unwrap_or_else(|| {
                buffers.push((self.scratch[id], BTreeMap::new()));
                buffers.len() - 1
            });
            if first <= last {
                buffers[homes[id]].1.insert(first, last);
            }
        }
        (homes, buffers.into_iter().map(|(size, _)| size).collect())
    }
}
