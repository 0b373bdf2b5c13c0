//! A model on a device.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::queue::Queue;
use super::{Device, DeviceChoice, LoadOptions, ModelFile, ModelInfo};
use crate::gpu::Memory;
use crate::{Error, Progress, Result, models};

/// A model's weights on a device. Clones share them, and any thread may use them.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    file: ModelFile,
    info: ModelInfo,
    device: Device,
    context: usize,
    can_rewind: bool,
    queue: Mutex<Queue>,
}

impl Model {
    /// Opens a model, named as for [`ModelFile::open`], on the best device and with default options.
    ///
    /// # Errors
    /// As for [`ModelFile::open`] and [`load`](Self::load).
    pub fn open(name: &str) -> Result<Self> {
        let options = LoadOptions::default();
        let file = ModelFile::open(Some(name), &options, &mut |_| {})?;
        Self::load(file, &Device::open(&DeviceChoice::Auto)?, &options, &mut |_| {})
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
        let architecture = models::build(&file.gguf)?;
        let info = file.describe(&architecture);
        let context = options.context.unwrap_or(info.context);
        if !(1..=info.context).contains(&context) {
            return Err(Error::Input(format!("the context must be 1 to {} tokens, but is {context}", info.context)));
        }
        let can_rewind = architecture.graph.can_rewind();
        let queue = Mutex::new(Queue::new(device.load(architecture.graph, options, progress)?));
        Ok(Self(Arc::new(Loaded { file, info, device: device.clone(), context, can_rewind, queue })))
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

    /// The GPU memory now in use. `None` on the CPU.
    pub fn memory(&self) -> Option<Memory> {
        self.queue().memory()
    }

    pub(super) fn can_rewind(&self) -> bool {
        self.0.can_rewind
    }

    pub(super) fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn check_fits(&self, tokens: usize) -> Result<()> {
        if tokens > self.context() {
            return Err(Error::ContextOverflow { tokens, context: self.context() });
        }
        Ok(())
    }

    pub(super) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let vocabulary = self.info().vocabulary;
        if ids.is_empty() {
            return Err(Error::Input("the prompt is empty".into()));
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::Input(format!("token id {id} is out of range: the model has {vocabulary} tokens")));
        }
        self.check_fits(ids.len())
    }
}
