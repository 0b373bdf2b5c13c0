//! What a check of an adapter found.

use std::fmt;
use std::time::Duration;

use crate::gpu::AdapterInfo;

/// What [`Device::check`](crate::Device::check) found. It displays as a text to paste into a bug report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckReport {
    /// The adapter, with the fast paths that are now disabled.
    pub adapter: AdapterInfo,
    /// Every trial, group by group.
    pub findings: Vec<Finding>,
    /// The bytes a second that the GPU reads from its memory, if that could be measured.
    pub bandwidth: Option<f64>,
    /// Empty if the adapter has no timestamps.
    pub kernels: Vec<KernelSpeed>,
    /// How long the check took.
    pub time: Duration,
}

/// One trial.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// Such as `experts`.
    pub group: &'static str,
    /// Such as `Q4_K`.
    pub name: String,
    /// How it went.
    pub outcome: Outcome,
}

/// How a trial went.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The GPU agrees with the CPU, and with itself in windows of other sizes.
    Passed,
    /// In this way.
    Failed(String),
    /// The time ran out first.
    NotRun,
}

/// One launch of a kernel, for one token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelSpeed {
    /// With its formats and shape, if it multiplies by a matrix.
    pub name: String,
    /// Of weights and state that it reads.
    pub bytes: u64,
    /// The median.
    pub time: Duration,
}

impl CheckReport {
    /// Whether no trial failed.
    pub fn passed(&self) -> bool {
        !self.findings.iter().any(|finding| matches!(finding.outcome, Outcome::Failed(_)))
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let adapter = &self.adapter;
        let system = sysinfo::System::long_os_version().unwrap_or_default();
        writeln!(f, "moebius   {} on {system}, {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH)?;
        writeln!(f, "adapter   {} ({})", adapter.name, adapter.backend)?;
        writeln!(f, "driver    {}", adapter.driver)?;
        writeln!(f, "limits    subgroups of {}, bindings of {} MiB", adapter.subgroup, adapter.binding_limit >> 20)?;
        writeln!(f, "features  {}", adapter.features.join(", "))?;
        adapter.disabled.iter().try_for_each(|path| writeln!(f, "disabled  {path}"))?;

        writeln!(f)?;
        for group in self.findings.chunk_by(|a, b| a.group == b.group) {
            let count = |outcome| group.iter().filter(|finding| finding.outcome == outcome).count();
            write!(f, "{:24}{:>3} of {:>2} passed", group[0].group, count(Outcome::Passed), group.len())?;
            match count(Outcome::NotRun) {
                0 => writeln!(f)?,
                left => writeln!(f, ", {left} not run for lack of time")?,
            }
            for finding in group {
                if let Outcome::Failed(how) = &finding.outcome {
                    writeln!(f, "  FAILED {}: {how}", finding.name)?;
                }
            }
        }

        if let Some(bandwidth) = self.bandwidth {
            let width = self.kernels.iter().map(|kernel| kernel.name.chars().count()).fold(9, usize::max);
            writeln!(f, "\n{:width$} {:>7} {:>9} {:>8} {:>6}", "one token", "MB", "µs", "GB/s", "share")?;
            writeln!(f, "{:width$} {:17} {:>8.1}", "bandwidth", "", bandwidth / 1e9)?;
            for KernelSpeed { name, bytes, time } in &self.kernels {
                let (bytes, seconds) = (*bytes as f64, time.as_secs_f64());
                write!(f, "{name:width$} {:>7.1} {:>9.1} ", bytes / 1e6, seconds * 1e6)?;
                writeln!(f, "{:>8.1} {:>4.0} %", bytes / seconds / 1e9, 100.0 * bytes / seconds / bandwidth)?;
            }
        }
        write!(f, "\n{} in {:.0} s", if self.passed() { "No trial failed" } else { "FAILED" }, self.time.as_secs_f64())
    }
}
