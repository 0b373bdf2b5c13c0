//! The scheduler, stepped by hand over an executor that records its windows and has little memory.

use std::sync::{Arc, Mutex};

use super::*;
use crate::cpu::CpuExecutor;
use crate::engine::device::Backend;
use crate::engine::prefixes::Prefixes;
use crate::engine::request::Prompt;
use crate::engine::scheduler::{Limits, Parts, Scheduler};
use crate::executor::{Executor, MAX_SEQUENCES, Output, Snapshot, Snapshots, Timing, Want, Window};
use crate::gpu::StateSize;

struct Spy {
    inner: CpuExecutor,
    /// The most positions of all sequences together.
    room: usize,
    lengths: [usize; MAX_SEQUENCES],
    queued: usize,
    /// Each window's size, and the windows that were queued before it.
    windows: Arc<Mutex<Vec<(usize, usize)>>>,
}

impl Executor for Spy {
    fn submit(&mut self, window: Window) -> Result<()> {
        let mut lengths = self.lengths;
        window.tokens.iter().for_each(|token| lengths[token.sequence] = token.position + 1);
        if lengths.iter().sum::<usize>() > self.room {
            return Err(Error::OutOfMemory("no room".into()));
        }
        self.windows.lock().unwrap().push((window.tokens.len(), self.queued));
        (self.lengths, self.queued) = (lengths, self.queued + 1);
        self.inner.submit(window)
    }

    fn window_size(&mut self, position: usize, waiting: usize, want: Want) -> usize {
        self.inner.window_size(position, waiting, want)
    }

    fn wait(&mut self) -> Result<Output> {
        self.queued -= 1;
        self.inner.wait()
    }

    fn release(&mut self, sequence: usize) {
        self.lengths[sequence] = 0;
        self.inner.release(sequence);
    }

    fn profile(&mut self, window: Window) -> Result<Vec<Timing>> {
        self.inner.profile(window)
    }
}

impl Snapshots for Spy {
    fn save(&mut self, sequence: usize, length: usize) -> Result<Snapshot> {
        self.inner.save(sequence, length)
    }

    fn restore(&mut self, snapshot: &Snapshot, sequence: usize, ids: &[u32]) -> Result<()> {
        self.inner.restore(snapshot, sequence, ids)
    }

    fn forget(&mut self, snapshot: Snapshot) {
        self.inner.forget(snapshot);
    }

    fn saved_bytes(&self) -> u64 {
        self.inner.saved_bytes()
    }

    fn trim(&mut self) {
        self.inner.trim();
    }

    fn layout(&self) -> String {
        self.inner.layout()
    }

    fn export(&mut self, snapshot: &Snapshot) -> Result<Vec<u8>> {
        self.inner.export(snapshot)
    }

    fn import(&mut self, length: usize, bytes: &[u8]) -> Result<Snapshot> {
        self.inner.import(length, bytes)
    }
}

impl Backend for Spy {}

fn plain(max_tokens: usize) -> ReplyOptions {
    ReplyOptions { drafting: Drafting::Off, reuse: false, ..seeded(max_tokens) }
}

/// Generates `tokens` after prompts of these lengths, calling `watch` after each step. Gives the replies and windows.
fn run(
    model: &Model,
    (room, limits): (usize, Option<Limits>),
    (prompts, tokens): (&[usize], usize),
    mut watch: impl FnMut(Activity, &mut [Reply]),
) -> (Vec<Reply>, Vec<(usize, usize)>) {
    let (graph, windows) = (crate::models::build(&model.file().gguf).unwrap().graph, Arc::default());
    let inner = CpuExecutor::fast(Arc::new(graph));
    let executor = Box::new(Spy { inner, room, lengths: Default::default(), queued: 0, windows: Arc::clone(&windows) });
    let prefixes = Prefixes::new(true, 0);
    let parts = Parts { executor, prefixes, context: CONTEXT, folder: None, predictor: None, limits };
    let mut scheduler = Scheduler::new(model.file(), parts);
    let mut replies = Vec::from_iter(prompts.iter().map(|&length| {
        let (reply, request) = model.request(None, Prompt::Ids(&ids(length, 1)), &plain(tokens)).unwrap();
        scheduler.enqueue(request);
        reply
    }));
    while !scheduler.is_idle() {
        scheduler.step();
        watch(scheduler.activity(), &mut replies);
    }
    (replies, windows.lock().unwrap().clone())
}

#[test]
fn each_window_of_eight_replies_is_queued_while_the_one_before_runs() {
    let (_, windows) = run(&on_cpu(&granite()), (usize::MAX, None), (&[1; 8], 5), |_, _| {});
    assert_eq!(windows, [(8, 0), (8, 1), (8, 1), (8, 1), (8, 1)]);
}

#[test]
fn a_prompt_that_is_stopped_during_its_first_chunk_gets_no_second() {
    let (_, windows) = run(&on_cpu(&granite()), (usize::MAX, None), (&[400], 1), |_, replies| replies[0].stop());
    assert_eq!(windows, [(128, 0)]);
}

#[test]
fn when_memory_runs_out_only_the_longest_reply_ends() {
    let model = on_cpu(&granite());
    let (replies, _) = run(&model, (50, None), (&[2, 20, 3], 20), |_, _| {});
    for (reply, length) in replies.into_iter().zip([2, 20, 3]) {
        match length {
            20 => assert!(matches!(reply.finish(), Err(Error::OutOfMemory(_)))),
            _ => assert_eq!(tokens(reply).0, alone(&model, &ids(length, 1), &plain(20))),
        }
    }
}

#[test]
fn a_reply_waits_until_its_state_fits() {
    // A sequence and its snapshot take 20 bytes.
    let state = StateSize { page: 0, sequence: 10, most_pages: 100 };
    let limits = Limits::new(opened(&DeviceChoice::Gpu).gpu.unwrap(), state, 59);
    let mut most = 0;
    let watch = |activity: Activity, _: &mut [Reply]| most = most.max(activity.running);
    let (replies, _) = run(&on_cpu(&granite()), (usize::MAX, Some(limits)), (&[1; 5], 3), watch);
    assert_eq!((most, replies.into_iter().map(|reply| tokens(reply).0.len()).sum()), (2, 15));
}
