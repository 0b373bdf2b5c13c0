//! A model on a device.

use std::sync::{Arc, mpsc};

use super::draft::Predictor;
use super::prefixes::Prefixes;
use super::scheduler::Parts;
use super::store::{Folder, Origin};
use super::worker::Worker;
use super::{Activity, Device, DeviceChoice, LoadOptions, ModelFile, ModelInfo, Mtp};
use crate::gguf::Gguf;
use crate::gpu::Memory;
use crate::models::{Architecture, DraftBlock};
use crate::{Error, Progress, Result, models};

/// A model's weights on a device. Clones share them, and any thread may use them.
///
/// It has one thread, which generates all its replies. That ends when the last clone, chat and reply are dropped.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    file: Arc<ModelFile>,
    info: ModelInfo,
    context: usize,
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

    /// Puts a file's weights on a device.
    ///
    /// # Errors
    /// If the model is inconsistent or not supported, does not fit the device, or has no such context.
    pub fn load(
        file: ModelFile,
        device: &Device,
        options: &LoadOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let mut architecture = models::build(&file.gguf)?;
        let info = file.describe(&architecture);
        let context = options.context.unwrap_or(info.context);
        if !(1..=info.context).contains(&context) {
            return Err(Error::Input(format!("the context must be 1 to {} tokens, but is {context}", info.context)));
        }
        let weights: u64 = info.formats.iter().map(|share| share.bytes).sum();
        let budget = options.chat_memory.unwrap_or((weights / 4).max(256 << 20));
        let prefixes = Prefixes::new(architecture.graph.can_rewind(), budget);
        let block = draft_block(&file, &architecture, &options.mtp)?;
        architecture.graph.tap = architecture.graph.hidden.filter(|_| block.is_some());
        let executor = device.load(architecture.graph, options, progress)?;
        let load = |DraftBlock { graph, joiner }| Ok(Predictor::new(device.load(graph, options, progress)?, joiner));
        let predictor = unless_optional(block.map(load).transpose(), &options.mtp)?;
        let open = |cache| Folder::open(cache, Origin::new(&file.gguf, &executor.layout()), prefixes.can_rewind);
        let folder = options.prompt_cache.as_ref().map(open).transpose()?;
        let file = Arc::new(file);
        let worker = Worker::spawn(file.clone(), Parts { executor, prefixes, context, folder, predictor })?;
        Ok(Self(Arc::new(Loaded { file, info, device: device.clone(), context, worker })))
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

    /// The GPU memory now in use. `None` on the CPU. This waits for the window that is running.
    pub fn memory(&self) -> Option<Memory> {
        self.worker().call(|scheduler| Ok(scheduler.memory())).ok().flatten()
    }

    /// What the model was doing before its latest window. This never waits.
    pub fn activity(&self) -> Activity {
        self.worker().activity()
    }

    /// Frees the states that are kept for later prompts, those of open chats too. Replies under way go on; if there
    /// are none, only the weights stay on the device.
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
fn unless_optional<T>(result: Result<Option<T>>, mtp: &Mtp) -> Result<Option<T>> {
    result.or_else(|error| match mtp {
        Mtp::File(_) => Err(error),
        _ => {
            log::warn!("the model's draft block is not used: {error}");
            Ok(None)
        }
    })
}
