//! Requests to a Hugging Face repository.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, iter, panic, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientBuilder, HFError, HFRepositorySync, RepoTypeModel};

use super::name::HubName;
use crate::{Error, Result};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// A repository at one commit, so that all its files belong together.
pub struct Repository<'a> {
    pub name: HubName<'a>,
    /// By path in the repository.
    pub files: BTreeMap<String, RemoteFile>,
    remote: HFRepositorySync<RepoTypeModel>,
    commit: Option<String>,
}

#[derive(Hash)]
pub struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// Changes with the contents.
    oid: String,
}

impl<'a> Repository<'a> {
    pub fn open(client: HFClientBuilder, name: HubName<'a>) -> Result<Self> {
        let failed = |error| explain(name, &error);
        let remote = client.build_sync().map_err(failed)?.model(name.owner, name.repo);
        let commit = remote.info().send().map_err(failed)?.sha;
        let mut files = BTreeMap::new();
        for entry in remote.list_tree().maybe_revision(commit.clone()).recursive(true).send().map_err(failed)? {
            // The paths are joined to the cache's, and must stay inside it.
            if let RepoTreeEntry::File { path, size, oid, .. } = entry
                && Path::new(&path).components().all(|part| matches!(part, Component::Normal(_)))
            {
                files.insert(path.clone(), RemoteFile { path, size, oid });
            }
        }
        Ok(Self { name, files, remote, commit })
    }

    /// Downloads a whole file into `folder`, telling `progress` the bytes received.
    pub fn fetch(&self, file: &RemoteFile, folder: &Path, progress: &mut dyn FnMut(u64)) -> Result<PathBuf> {
        let received = Arc::new(Received::default());
        let request = self.remote.download_file().filename(&file.path).maybe_revision(self.commit.clone());
        let request = request.local_dir(folder).progress(received.clone());
        // hf-hub reports from its own threads, while the caller's `progress` has to run on this one.
        let outcome = thread::scope(|scope| {
            let (running, finished) = mpsc::channel::<()>();
            let worker = scope.spawn(move || {
                let _running = running;
                request.send()
            });
            while finished.recv_timeout(REPORT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                progress(received.0.load(Relaxed).min(file.size));
            }
            worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        });
        let path = outcome.map_err(|error| explain(self.name, &error))?;
        let size = fs::metadata(&path).map_err(Error::io(&path))?.len();
        if size != file.size {
            return Err(self.name.error(format!("{} arrived with {size} bytes, not {}", file.path, file.size)));
        }
        Ok(path)
    }
}

fn explain(name: HubName, error: &HFError) -> Error {
    name.error(match error {
        // The hub answers the same for a private repository as for none.
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } => {
            "there is no such file or public repository; a private or gated one needs HF_TOKEN".to_owned()
        }
        _ => match iter::successors(std::error::Error::source(error), |cause| cause.source()).last() {
            Some(root) if !error.to_string().contains(&root.to_string()) => format!("{error}: {root}"),
            _ => error.to_string(),
        },
    })
}

#[derive(Default)]
struct Received(AtomicU64);

impl ProgressHandler for Received {
    fn on_progress(&self, event: &ProgressEvent) {
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => *bytes_completed,
            _ => 0,
        };
        self.0.fetch_max(bytes, Relaxed);
    }
}
