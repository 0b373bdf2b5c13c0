//! Output that survives a closed pipe, and progress bars.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use moebius::{ExpertCounts, Progress, Stage};

use crate::Result;

/// A line on standard error. Unlike `eprintln!`, it does not panic when nobody listens.
macro_rules! note {
    ($($argument:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stderr(), $($argument)*);
    }};
}

/// A line on standard output; returns from the calling function if it cannot be written.
macro_rules! say {
    ($($argument:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($argument)*)?;
    }};
}

pub(crate) use {note, say};

/// The work of streaming experts.
pub fn streamed(counts: ExpertCounts) -> String {
    let hits = counts.hit_rate().map_or(String::new(), |rate| format!("{:.1} % hits, ", 100.0 * rate));
    format!("{hits}{} read, {:.2} s stalled", HumanBytes(counts.bytes_read), counts.stalled.as_secs_f64())
}

/// A bar on standard error that vanishes when dropped, and shows only in a terminal.
pub fn bar(label: &'static str, amounts: &str) -> ProgressBar {
    let template = format!("{{msg}} [{{wide_bar}}] {amounts}, {{eta}} left");
    let style = ProgressStyle::with_template(&template).expect("a valid template").progress_chars("=> ");
    ProgressBar::no_length().with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}

/// Runs slow work, with a bar for each of its stages.
pub fn with_progress<T>(work: impl FnOnce(&mut dyn FnMut(Progress)) -> moebius::Result<T>) -> Result<T> {
    let mut current: Option<(Stage, ProgressBar)> = None;
    Ok(work(&mut |Progress { stage, done, total }| {
        current.take_if(|(shown, _)| *shown != stage);
        let (_, bar) = current.get_or_insert_with(|| (stage, stage_bar(stage)));
        bar.set_length(total);
        bar.set_position(done);
    })?)
}

fn stage_bar(stage: Stage) -> ProgressBar {
    const BYTES: &str = "{bytes} of {total_bytes}";
    let (label, amounts) = match stage {
        Stage::Download => ("Downloading", BYTES),
        Stage::Import => ("Importing", BYTES),
        Stage::Load => ("Loading", BYTES),
        Stage::Check => ("Checking", "{pos} of {len} trials"),
        Stage::Tune => ("Tuning", "{pos} of {len} window sizes"),
    };
    let bar = bar(label, amounts);
    if bar.is_hidden() && matches!(stage, Stage::Download | Stage::Import) {
        note!("{label} the model; this happens once.");
    }
    bar
}
