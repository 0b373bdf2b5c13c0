//! What a load will put on a device, settled before anything is allocated.

use super::budget::Needs;
use super::store::hash_keys;
use super::{Device, LoadOptions, MemoryPlan, ModelFile, ModelInfo, Mtp};
use crate::experts::{Footprint, Streaming};
use crate::gguf::Gguf;
use crate::gpu::{Settings, StateSize};
use crate::graph::Graph;
use crate::models::{Architecture, DraftBlock};
use crate::{Error, Result, models};

/// For a draft block's states and scratch.
const BLOCK_MARGIN: u64 = 64 << 20;

pub(super) struct Layout {
    pub graph: Graph,
    pub info: ModelInfo,
    pub block: Option<DraftBlock>,
    pub context: usize,
    /// `None` on the CPU.
    pub plan: Option<MemoryPlan>,
    pub state: StateSize,
}

impl Layout {
    pub fn new(file: &ModelFile, device: &Device, options: &LoadOptions) -> Result<Self> {
        let architecture = models::build(&file.gguf)?;
        let info = file.describe(&architecture);
        let context = options.context.unwrap_or(info.context);
        if !(1..=info.context).contains(&context) {
            return Err(Error::Input(format!("the context must be 1 to {} tokens, but is {context}", info.context)));
        }
        let (mut block, mut graph) = (draft_block(file, &architecture, &options.mtp)?, architecture.graph);
        let state = device.gpu.as_ref().map_or(Ok(StateSize::default()), |gpu| StateSize::of(gpu, &graph))?;
        let needs = Needs { footprint: Footprint::of(&graph), state, draft_block: 0, context };
        let mut plan = plan_for(device, needs, options)?;
        if let Some(Footprint { experts, others, .. }) = block.as_ref().map(|block| Footprint::of(&block.graph)) {
            let with_block = plan_for(device, Needs { draft_block: experts + others + BLOCK_MARGIN, ..needs }, options);
            match unless_optional(with_block.map(Some), &options.mtp)? {
                Some(with_block) => plan = with_block,
                None => block = None,
            }
        }
        graph.tap = graph.hidden.filter(|_| block.is_some());
        let context = plan.as_ref().map_or(context, |plan| plan.context);
        Ok(Self { graph, info, block, context, plan, state })
    }
}

pub(super) fn plan_for(device: &Device, needs: Needs, options: &LoadOptions) -> Result<Option<MemoryPlan>> {
    if let Some(bonus) = options.moce.filter(|bonus| !(0.0..=f32::MAX).contains(bonus)) {
        return Err(Error::Input(format!("the routing bonus must be a finite number, 0 or more, but is {bonus}")));
    }
    device.gpu.as_ref().map(|gpu| MemoryPlan::new(gpu.room(), needs, options)).transpose()
}

/// For the model's own executor.
pub(super) fn settings(plan: Option<&MemoryPlan>, file: &ModelFile, options: &LoadOptions) -> Settings {
    let memory = plan.map(|plan| plan.budget - plan.draft_block);
    let streaming = plan.and_then(|plan| plan.expert_cache).map(|bytes| Streaming {
        bonus: options.moce,
        profile: Some(options.cache.join("usage").join(format!("{:016x}", hash_keys(&file.gguf).digest()))),
        ..Streaming::new(bytes)
    });
    Settings { memory, streaming, ..Settings::default() }
}

fn draft_block(file: &ModelFile, model: &Architecture, mtp: &Mtp) -> Result<Option<DraftBlock>> {
    match mtp {
        Mtp::Off => Ok(None),
        Mtp::Own => unless_optional(models::draft_block(&file.gguf, &file.gguf, model), mtp),
        Mtp::File(path) => {
            let block = models::draft_block(&Gguf::open(path)?, &file.gguf, model)?;
            block.map(Some).ok_or_else(|| Error::model(path, "has no MTP block"))
        }
    }
}

/// A model runs without its own draft block if it must, but not without one that was asked for.
pub(super) fn unless_optional<T>(result: Result<Option<T>>, mtp: &Mtp) -> Result<Option<T>> {
    result.or_else(|error| match mtp {
        Mtp::File(_) => Err(error),
        _ => {
            log::warn!("the model's draft block is not used: {error}");
            Ok(None)
        }
    })
}
