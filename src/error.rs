//! The library's errors.

use std::path::{Path, PathBuf};

/// Everything that can go wrong. Each message names its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        source: std::io::Error,
    },
    /// A model file is damaged, foreign or inconsistent, or needs something that is not implemented.
    #[error("{}: {cause}", path.display())]
    Model {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A file is no saved chat, or not one that this model can take.
    #[error("{}: {cause}", path.display())]
    SavedChat {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A model could not be fetched.
    #[error("cannot download {name}: {cause}")]
    Download {
        /// The name that was asked for.
        name: String,
        /// Why it failed.
        cause: String,
    },
    /// The caller cancelled a download.
    #[error("the download was cancelled")]
    Cancelled,
    /// The model's chat template failed, or refused the messages.
    #[error("chat template: {0}")]
    Template(String),
    /// An argument is out of range.
    #[error("{0}")]
    Input(String),
    /// The tokens do not fit the context.
    #[error("the input has {tokens} tokens, but the context holds {context}")]
    ContextOverflow {
        /// Tokens in the input.
        tokens: usize,
        /// Tokens that the context holds.
        context: usize,
    },
    /// No adapter matches the request.
    #[error("no usable GPU: {0}")]
    NoDevice(String),
    /// The GPU has too little memory.
    #[error("out of GPU memory: {0}")]
    OutOfMemory(String),
    /// The GPU was lost, or did not complete its work.
    #[error("the GPU failed: {0}")]
    Device(String),
    /// The model computed NaN or infinity.
    #[error("the model's output at position {0} is not finite; its weights may be damaged")]
    NotFinite(usize),
}

/// A result with this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// For `map_err`: attaches the path to an I/O error.
    pub(crate) fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Self + '_ {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    pub(crate) fn model(path: &Path, cause: impl ToString) -> Self {
        Self::Model { path: path.to_owned(), cause: cause.to_string() }
    }
}
