//! The quick check on an adapter's first use, and what is remembered of it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::case::Case;
use super::exact;
use super::layers::{self, ExpertLayer, PLAIN};
use super::suite::trial;
use super::trial::{Failure, Trial, Verdict};
use crate::Error;
use crate::gguf::{self, Gguf, Value};
use crate::gpu::plan::MatrixUnit;
use crate::gpu::{Gpu, Settings, record};
use crate::graph::{Finish, Matrix};
use crate::quant::Format;

/// A fault gives errors near 1. An adapter that merely rounds worse than expected is still far better than none.
const TOLERANCE: f64 = 2e-2;
const FOLDER: &str = "checks";

/// What can fail apart from the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    Basics,
    Matrices,
    ZeroCopy,
}

/// For each part that has been tried, how it failed, if it did.
pub type Findings = BTreeMap<Part, Option<String>>;

/// Tries a part on a device that has no other fast path.
pub type Try<'a> = &'a dyn Fn(&Gpu, Part) -> Verdict;

impl Part {
    pub const ALL: [Self; 3] = [Self::Basics, Self::Matrices, Self::ZeroCopy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Basics => "the basic kernels",
            Self::Matrices => "cooperative matrices",
            Self::ZeroCopy => "zero-copy weights",
        }
    }

    pub fn is_in(self, gpu: &Gpu) -> bool {
        match self {
            Self::Basics => true,
            Self::Matrices => gpu.target.matrices.native,
            Self::ZeroCopy => gpu.zero_copy,
        }
    }

    pub fn remove_from(self, gpu: &mut Gpu) {
        match self {
            Self::Basics => {}
            Self::Matrices => gpu.target.matrices = MatrixUnit::EMULATED,
            Self::ZeroCopy => gpu.zero_copy = false,
        }
    }

    /// The device without the other fast paths.
    pub fn alone(self, gpu: &Gpu) -> Gpu {
        let mut gpu = gpu.clone();
        Self::ALL.into_iter().filter(|&other| other != self).for_each(|other| other.remove_from(&mut gpu));
        gpu
    }

    /// Every kernel costs a compile, so there are few.
    pub fn attempt(self, gpu: &Gpu, settings: &Settings) -> Verdict {
        let experts = || ExpertLayer::plain(Format::Q8_0).graph();
        let trials = match self {
            Self::Basics => vec![
                trial("experts", experts(), 2, &[&[1]], TOLERANCE),
                trial("attention", PLAIN.graph(), 4, &[&[1]], TOLERANCE),
                trial("a prompt's product", layers::product(Format::Q8_0, 256, 37), 20, &[&[20]], TOLERANCE),
            ],
            Self::Matrices => vec![
                trial("experts", experts(), 40, &[&[40]], TOLERANCE),
                trial("attention", PLAIN.graph(), 40, &[&[40]], TOLERANCE),
            ],
            Self::ZeroCopy => {
                exact::shared_buffer(gpu)?;
                vec![mapped_product()?]
            }
        };
        trials.iter().try_for_each(|trial| match trial.run(gpu, settings) {
            Err(Failure::Mismatch(how)) => Err(Failure::Mismatch(format!("in {}, {how}", trial.name))),
            other => other,
        })
    }
}

/// Its matrix lies in the middle of a file, off the border of a page.
fn mapped_product() -> crate::Result<Trial> {
    let mut case = Case::new(1);
    let tensors = ["before", "weights", "after"].map(|name| {
        let mut tensor = case.matrix(Format::Q8_0, 256, 150).tensor;
        tensor.name = name.into();
        tensor
    });
    let folder = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
    let path = folder.path().join("check.gguf");
    gguf::write(&path, &[] as &[(&str, Value)], &tensors)?;
    let matrix = Matrix::whole(Gguf::open(&path)?.tensors()[1].clone());
    let (x, part) = (case.input(256), case.part(matrix, Finish::Scale(1.0), 150));
    let y = case.project(x, vec![part]);
    Ok(trial("a mapped matrix", case.finish(y), 1, &[&[1]], TOLERANCE))
}

/// Opens a device with the fast paths that work on it, or says why it is of no use.
pub fn admit(open: &dyn Fn() -> Result<Gpu, String>, cache: &Path) -> Result<Gpu, String> {
    admit_by(open, cache, &|gpu, part| part.attempt(gpu, &Settings::default()))
}

pub fn admit_by(open: &dyn Fn() -> Result<Gpu, String>, cache: &Path, attempt: Try) -> Result<Gpu, String> {
    let mut gpu = open()?;
    let mut known: Findings = record::load(&gpu, &cache.join(FOLDER));
    let mut failures = Vec::new();
    for part in Part::ALL {
        if !part.is_in(&gpu) {
            continue;
        }
        let failure = match known.get(&part) {
            Some(failure) => failure.clone(),
            None => {
                let verdict = attempt(&part.alone(&gpu), part);
                note(&mut known, part, &verdict);
                remember(&gpu, cache, &known);
                // The failure may have taken the device down with it.
                if verdict.is_err() {
                    gpu = open()?;
                }
                verdict.err().map(|failure| failure.to_string())
            }
        };
        match failure {
            Some(how) if part == Part::Basics => return Err(format!("failed its check ({how}); see `moebius check`")),
            failure => failures.extend(failure.map(|how| (part, how))),
        }
    }
    for (part, how) in failures {
        log::warn!("{} failed a check on {}, so a slower path is used: {how}", part.name(), gpu.info().name);
        disable(&mut gpu, part, &how);
    }
    Ok(gpu)
}

pub fn disable(gpu: &mut Gpu, part: Part, how: &str) {
    part.remove_from(gpu);
    Arc::make_mut(&mut gpu.info).disabled.push(format!("{}: {how}", part.name()));
}

/// Keeps a verdict unless it may not last, or would shut the adapter out for good.
pub fn note(known: &mut Findings, part: Part, verdict: &Verdict) {
    match verdict {
        Ok(()) => _ = known.insert(part, None),
        Err(failure) if part == Part::Basics || !failure.would_recur() => {}
        Err(failure) => _ = known.insert(part, Some(failure.to_string())),
    }
}

/// Without a cache that can be written, the check merely runs again.
pub fn remember(gpu: &Gpu, cache: &Path, known: &Findings) {
    _ = record::save(gpu, &cache.join(FOLDER), known)
        .inspect_err(|error| log::info!("the check was not kept: {error}"));
}
