//! Recorded commands on their way to the queue.
//!
//! wgpu does most of its encoding when an encoder is finished, so a spare core may do that while the next is recorded.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

pub struct Commands(Arc<Mutex<Stages>>);

#[derive(Default)]
struct Stages {
    recorded: Option<wgpu::CommandEncoder>,
    finished: Option<wgpu::CommandBuffer>,
}

impl From<wgpu::CommandEncoder> for Commands {
    fn from(encoder: wgpu::CommandEncoder) -> Self {
        Self(Arc::new(Mutex::new(Stages { recorded: Some(encoder), finished: None })))
    }
}

impl Commands {
    /// Offers the work to another thread. Nothing waits for one that has not begun, so a busy pool delays nothing.
    pub fn finish_ahead(&self) {
        let stages = self.0.clone();
        // A lent device's handler of errors may panic, which in a pool would end the process.
        rayon::spawn(move || _ = catch_unwind(AssertUnwindSafe(|| lock(&stages).finish())));
    }

    pub fn finish(self) -> Result<wgpu::CommandBuffer> {
        let mut stages = lock(&self.0);
        stages.finish();
        stages.finished.take().ok_or_else(|| Error::Device("it could not encode a submission".into()))
    }
}

/// Once this returns, no thread uses the buffers that the commands name.
impl Drop for Commands {
    fn drop(&mut self) {
        *lock(&self.0) = Stages::default();
    }
}

impl Stages {
    fn finish(&mut self) {
        if let Some(encoder) = self.recorded.take() {
            self.finished = Some(encoder.finish());
        }
    }
}

fn lock(stages: &Mutex<Stages>) -> MutexGuard<'_, Stages> {
    stages.lock().unwrap_or_else(PoisonError::into_inner)
}
