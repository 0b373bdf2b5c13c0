//! Checks the kernels on the adapter at hand: quickly on its first use, and in full on request.

pub mod admission;
pub mod case;
pub mod exact;
pub mod layers;
mod report;
mod speed;
pub mod suite;
pub mod trial;

use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub use admission::admit;
use admission::{Findings, Part};
pub use report::{CheckReport, Finding, KernelSpeed, Outcome};
use trial::{Trial, Verdict};

use super::{Gpu, Settings};
use crate::{Progress, Result, Stage};

/// Drivers compile a kernel on one core, so trials run side by side.
const MOST_THREADS: usize = 8;

/// Runs the quick check afresh, then the timings, then the suite until `time` is up.
pub fn check(
    open: &dyn Fn() -> Result<Gpu>,
    cache: &Path,
    time: Duration,
    progress: &mut dyn FnMut(Progress),
) -> Result<CheckReport> {
    check_with(open, suite::groups()?.into(), cache, time, progress)
}

pub fn check_with(
    open: &dyn Fn() -> Result<Gpu>,
    groups: Vec<(&'static str, Vec<Trial>)>,
    cache: &Path,
    time: Duration,
    progress: &mut dyn FnMut(Progress),
) -> Result<CheckReport> {
    let (start, settings) = (Instant::now(), &Settings::default());
    let trials = groups.into_iter().flat_map(|(group, trials)| trials.into_iter().map(move |trial| (group, trial)));
    let trials = Vec::from_iter(trials);
    let mut advance = |done| progress(Progress { stage: Stage::Check, done, total: trials.len() as u64 });
    advance(0);

    let mut gpu = open()?;
    let (mut findings, mut known) = (Vec::new(), Findings::new());
    for part in Part::ALL {
        if part.is_in(&gpu) {
            let verdict = part.attempt(&part.alone(&gpu), settings);
            admission::note(&mut known, part, &verdict);
            if verdict.is_err() {
                gpu = open()?;
            }
            findings.push(finding("first use", part.name(), Some(verdict)));
        }
    }
    for (&part, failure) in &known {
        failure.iter().for_each(|how| admission::disable(&mut gpu, part, how));
    }
    admission::remember(&gpu, cache, &known);

    let is_in_time = || start.elapsed() < time;
    findings.push(finding("sampling", "draws", is_in_time().then(|| exact::samples(&gpu, settings, 5003, 4, &|_| {}))));
    let (mut bandwidth, mut kernels) = (None, Vec::new());
    let timed = is_in_time().then(|| {
        bandwidth = Some(gpu.bandwidth()?);
        if gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            kernels = speed::measure(&gpu)?;
        }
        Ok(())
    });
    findings.push(finding("timing", "hot kernels", timed));

    let verdicts = in_parallel(&trials, |(_, trial)| is_in_time().then(|| trial.run(&gpu, settings)), &mut advance);
    for ((group, trial), verdict) in trials.iter().zip(verdicts) {
        if let Some(Err(failure)) = &verdict {
            let mut fast = [Part::Matrices, Part::ZeroCopy].into_iter().filter(|part| part.is_in(&gpu));
            let passes_without = |part: &Part| {
                let mut plainer = gpu.clone();
                part.remove_from(&mut plainer);
                is_in_time() && trial.run(&plainer, settings).is_ok()
            };
            if let Some(part) = fast.find(|part| failure.would_recur() && passes_without(part)) {
                let how = format!("in {group}, {}: {failure}", trial.name);
                admission::disable(&mut gpu, part, &how);
                known.insert(part, Some(how));
                admission::remember(&gpu, cache, &known);
            }
        }
        findings.push(finding(group, &trial.name, verdict));
    }
    Ok(CheckReport { adapter: gpu.info().clone(), findings, bandwidth, kernels, time: start.elapsed() })
}

fn finding(group: &'static str, name: &str, verdict: Option<Verdict>) -> Finding {
    let outcome = match verdict {
        Some(Ok(())) => Outcome::Passed,
        Some(Err(failure)) => Outcome::Failed(failure.to_string()),
        None => Outcome::NotRun,
    };
    Finding { group, name: name.to_owned(), outcome }
}

/// Starts the items in order, and tells `advance` on this thread how many are done.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync, advance: &mut dyn FnMut(u64)) -> Vec<R> {
    let queue = Mutex::new(items.iter().enumerate());
    let next = || queue.lock().ok()?.next();
    let (sender, results) = mpsc::channel();
    let mut results: Vec<_> = thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, rayon::current_num_threads().min(MOST_THREADS)) {
            let (next, work) = (&next, &work);
            scope
                .spawn(move || std::iter::from_fn(next).try_for_each(|(index, item)| sender.send((index, work(item)))));
        }
        results.iter().zip(1..).inspect(|&(_, done)| advance(done)).map(|(result, _)| result).collect()
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
