//! Text from files and from standard input.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;
use crate::terminal::note;

const MAX_MIB: u64 = 64;
/// How long standard input may stay silent before it counts as idle.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn file(path: &Path) -> Result<String> {
    let name = path.display().to_string();
    text(File::open(path).map_err(|error| format!("{name}: {error}"))?, &name)
}

pub fn stdin() -> Result<String> {
    text(io::stdin(), "standard input")
}

/// UTF-8, or the encoding that a byte-order mark names.
fn text(reader: impl Read, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes).map_err(|error| format!("{name}: {error}"))?;
    if bytes.len() as u64 > MAX_MIB << 20 {
        return Err(format!("{name} is longer than the limit of {MAX_MIB} MiB").into());
    }
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if is_damaged {
        note!("warning: {name} is not valid {}; the invalid bytes were replaced", encoding.name());
    }
    Ok(text.into_owned())
}

/// Standard input that is not a terminal. It may be a pipe that the parent holds open and never writes to.
pub struct Piped {
    /// Signals the first byte, or the end.
    stirred: Receiver<()>,
    deadline: Instant,
}

impl Piped {
    pub fn watch() -> Option<Self> {
        (!io::stdin().is_terminal()).then(|| {
            let (sender, stirred) = mpsc::channel();
            thread::spawn(move || {
                // The bytes stay in the buffer, and an error will come again when they are read.
                _ = io::stdin().lock().fill_buf();
                _ = sender.send(());
            });
            Self { stirred, deadline: Instant::now() + PATIENCE }
        })
    }

    /// All of the text. If none has come by the deadline, it is waited for only when `is_needed`.
    pub fn read(self, is_needed: bool) -> Result<String> {
        let patience = self.deadline.saturating_duration_since(Instant::now());
        if self.stirred.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            if !is_needed {
                note!("Standard input is silent, so it is left out; --stdin waits for it.");
                return Ok(String::new());
            }
            note!("Waiting for standard input.");
        }
        stdin()
    }
}
