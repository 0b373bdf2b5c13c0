//! A model on a device.

use std::sync::{Arc, mpsc};
use std::thread;

use super::draft::Predictor;
use super::layout::{self, Layout, unless_optional};
use super::prefixes::Prefixes;
use super::scheduler::{Limits, Parts};
use super::store::{Folder, Origin};
use super::worker::Worker;
use super::{Activity, Device, DeviceChoice, LoadOptions, MemoryPlan, ModelFile, ModelInfo};
use crate::gpu::Memory;
use crate::models::DraftBlock;
use crate::{Error, ExpertCounts, ExpertMap, Progress, Result};

/// A model's weights on a device. Clones share them, and any thread may use them.
///
/// It has one thread, which generates all its replies. That ends when the last clone, chat and reply are dropped.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    file: Arc<ModelFile>,
    info: ModelInfo,
    context: usize,
    plan: Option<MemoryPlan>,
    /// Dropped before the device: a thread that has used a driver must end while that is still loaded.
    worker: Worker,
    device: Device,
}

/// Keeps a model from submitting work until it is dropped. [`Model::pause`] makes one.
#[must_use]
pub struct Pause {
    _gate: mpsc::Sender<()>,
    /// Dropped after the gate, since the last handle waits for the model's thread.
    _model: Model,
}

impl Model {
    /// Opens a model, named as for [`ModelFile::open`], on the best device and with default options.
    ///
    /// # Errors
    /// As for [`ModelFile::open`] and [`load`](Self::load).
    pub fn open(name: &str) -> Result<Self> {
        let options = LoadOptions::default();
        let file = ModelFile::open(Some(name), &options, &mut |_| {})?;
        Self::load(file, &Device::open(&DeviceChoice::Auto, &options)?, &options, &mut |_| {})
    }

    /// Puts a file's weights on a device. Experts that do not fit a GPU are read from the file as they are needed.
    ///
    /// # Errors
    /// If the model is inconsistent or not supported, or has no such context. If the budget is too small even for
    /// streaming, or for the context that was asked for, the error names the least that works.
    pub fn load(
        file: ModelFile,
        device: &Device,
        options: &LoadOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let Layout { graph, info, block, context, plan, state } = Layout::new(&file, device, options)?;
        let weights: u64 = info.formats.iter().map(|share| share.bytes).sum();
        let usual = (weights / 4).min(plan.as_ref().map_or(u64::MAX, |plan| plan.budget / 8)).max(256 << 20);
        let prefixes = Prefixes::new(graph.can_rewind(), options.chat_memory.unwrap_or(usual));
        let executor = thread::scope(|scope| {
            // A large vocabulary takes about as long as the weights. If it fails, it does so again when it is needed.
            _ = thread::Builder::new().spawn_scoped(scope, || _ = file.tokenizer());
            device.load(graph, layout::settings(plan.as_ref(), &file, options), options, progress)
        })?;
        let load = |DraftBlock { graph, joiner }| {
            Ok(Predictor::new(device.load(graph, Default::default(), options, progress)?, joiner))
        };
        let predictor = unless_optional(block.map(load).transpose(), &options.mtp)?;
        let limits = device.gpu.clone().zip(plan.as_ref()).map(|(gpu, plan)| Limits::new(gpu, state, plan.state_room));
        let open = |cache| Folder::open(cache, Origin::new(&file.gguf, &executor.layout()), prefixes.can_rewind);
        let folder = options.prompt_cache.as_ref().map(open).transpose()?;
        let file = Arc::new(file);
        let worker = Worker::spawn(file.clone(), Parts { executor, prefixes, context, folder, predictor, limits })?;
        Ok(Self(Arc::new(Loaded { file, info, device: device.clone(), context, plan, worker })))
    }

    /// The file, with its tokenizer and chat template.
    pub fn file(&self) -> &ModelFile {
        &self.0.file
    }

    /// What the model is made of.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// Where the model runs.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The most tokens in a chat.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// How the GPU's memory was divided at the load. `None` on the CPU.
    pub fn plan(&self) -> Option<&MemoryPlan> {
        self.0.plan.as_ref()
    }

    /// The work of streaming experts since the load, if they stream. This waits for the window that is running.
    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        self.worker().call(|scheduler| Ok(scheduler.expert_counts())).ok().flatten()
    }

    /// Which experts are resident, and which the latest window chose. This waits for the windows in flight, so ask a
    /// few times a second, not for every token.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn expert_map(&self) -> Result<ExpertMap> {
        self.worker().call(|scheduler| scheduler.expert_map())
    }

    /// Shrinks the cache of streamed experts now to at most `bytes`, or to the least that runs. `None` lets it have
    /// its planned size again. Replies go on, with the same output. A resident model is not changed.
    ///
    /// # Errors
    /// If the device has failed, or has no memory for the cache to grow.
    pub fn limit_expert_cache(&self, bytes: Option<u64>) -> Result<()> {
        self.worker().call(move |scheduler| scheduler.limit_expert_cache(bytes.unwrap_or(u64::MAX)))
    }

    /// The GPU memory now in use. `None` on the CPU. This waits for the window that is running.
    pub fn memory(&self) -> Option<Memory> {
        self.worker().call(|scheduler| Ok(scheduler.memory())).ok().flatten()
    }

    /// What the model was doing before its latest window. This never waits.
    pub fn activity(&self) -> Activity {
        self.worker().activity()
    }

    /// Frees the states that are kept for later prompts, those of open chats too. Replies under way go on; if there
    /// are none, only the weights stay on the device, and the cache of streamed experts is at its least until the next.
    pub fn forget(&self) {
        self.worker().post(|scheduler| scheduler.forget());
    }

    /// Waits for the window that is running, and holds back all others. On a [lent](Device::lent) device, pause
    /// while a surface is configured: wgpu fails if anything is submitted meanwhile.
    ///
    /// Calls that wait for the model, a second pause among them, wait until this one is dropped.
    pub fn pause(&self) -> Pause {
        let ((gate, opened), (arrival, arrived)) = (mpsc::channel(), mpsc::channel::<()>());
        self.worker().post(move |_| {
            drop(arrival);
            _ = opened.recv();
        });
        _ = arrived.recv();
        Pause { _gate: gate, _model: self.clone() }
    }

    pub(super) fn worker(&self) -> &Worker {
        &self.0.worker
    }

    pub(super) fn check_fits(&self, tokens: usize) -> Result<()> {
        if tokens > self.context() {
            return Err(Error::ContextOverflow { tokens, context: self.context() });
        }
        Ok(())
    }

    pub(super) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        if ids.is_empty() {
            return Err(Error::Input("the prompt is empty".into()));
        }
        self.check_range(ids.iter().copied())?;
        self.check_fits(ids.len())
    }

    pub(super) fn check_range(&self, mut ids: impl Iterator<Item = u32>) -> Result<()> {
        let vocabulary = self.info().vocabulary;
        match ids.find(|&id| id as usize >= vocabulary) {
            Some(id) => Err(Error::Input(format!("token id {id} is out of range: the model has {vocabulary} tokens"))),
            None => Ok(()),
        }
    }
}
