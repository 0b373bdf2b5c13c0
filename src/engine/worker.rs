//! The thread that owns a model's executor.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::ModelFile;
use super::scheduler::{Parts, Scheduler};
use crate::{Error, Result};

type Task = Box<dyn FnOnce(&mut Scheduler) + Send>;

/// What a model is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// Replies that are being generated, at most eight.
    pub running: usize,
    /// Replies that wait for their turn.
    pub queued: usize,
    /// Bytes of state kept for later prompts.
    pub cached_bytes: u64,
    /// Why the device stopped working, if it has. The model must then be loaded again, on a new [`Device`].
    ///
    /// [`Device`]: crate::Device
    pub failure: Option<String>,
}

pub(super) struct Worker {
    /// `None` only while it is dropped.
    running: Option<(Sender<Task>, JoinHandle<()>)>,
    activity: Arc<Mutex<Activity>>,
}

impl Worker {
    pub fn spawn(file: Arc<ModelFile>, parts: Parts) -> Result<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        let activity = Arc::new(Mutex::new(Activity::default()));
        let published = activity.clone();
        let run = move || {
            let mut scheduler = Scheduler::new(&file, parts);
            loop {
                *published.lock().unwrap_or_else(PoisonError::into_inner) = scheduler.activity();
                if scheduler.is_idle() {
                    match tasks.recv_timeout(scheduler.patience().unwrap_or(Duration::MAX)) {
                        Ok(task) => task(&mut scheduler),
                        Err(RecvTimeoutError::Timeout) => {}
                        Err(RecvTimeoutError::Disconnected) => return,
                    }
                }
                tasks.try_iter().for_each(|task| task(&mut scheduler));
                scheduler.step();
            }
        };
        let thread = thread::Builder::new().name("moebius".into()).stack_size(8 << 20).spawn(run);
        let thread = thread.map_err(|cause| Error::Device(format!("its thread did not start: {cause}")))?;
        Ok(Self { running: Some((sender, thread)), activity })
    }

    /// Runs `task` between two windows. If the thread is gone, the task is dropped.
    pub fn post(&self, task: impl FnOnce(&mut Scheduler) + Send + 'static) {
        self.running.iter().zip([task]).for_each(|((tasks, _), task)| _ = tasks.send(Box::new(task)));
    }

    /// As [`post`](Self::post), and waits for the result.
    pub fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Scheduler) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = mpsc::channel();
        self.post(move |scheduler| _ = sender.send(task(scheduler)));
        result.recv().map_err(|_| gone())?
    }

    pub fn activity(&self) -> Activity {
        let mut activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if self.running.as_ref().is_some_and(|(_, thread)| thread.is_finished()) {
            activity.failure = Some(gone().to_string());
        }
        activity
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some((tasks, thread)) = self.running.take() else { return };
        drop(tasks);
        // A wake-up callback may hold the last handle to the model.
        if thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}

pub(super) fn gone() -> Error {
    Error::Device("the model's thread has stopped".into())
}
