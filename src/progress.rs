//! Reports on slow work.

/// How far a slow step has come.
#[derive(Copy, Clone, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The step.
    pub stage: Stage,
    /// Bytes finished.
    pub done: u64,
    /// Bytes in the whole step.
    pub total: u64,
}

/// The slow steps of opening a model, in the order in which they happen.
#[derive(Copy, Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Fetching files from Hugging Face.
    Download,
    /// Converting safetensors to GGUF.
    Import,
    /// Putting the weights on the device.
    Load,
    /// Measuring tiles. It counts window sizes, not bytes.
    Tune,
    /// Checking an adapter. It counts trials, not bytes.
    Check,
}
