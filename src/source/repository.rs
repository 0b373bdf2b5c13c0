//! Requests to a Hugging Face repository.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;
use std::path::{Component, Path};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientBuilder, HFError, HFRepository, HFResult, RepoTypeModel};
use tokio::runtime::{self, Runtime};

use super::name::HubName;
use crate::{Error, Result};

const CANCEL_INTERVAL: Duration = Duration::from_millis(100);

/// How a hub is reached.
pub struct Connection {
    pub client: HFClientBuilder,
    /// How long the hub may be silent before a request counts as broken.
    pub patience: Duration,
    /// What is fetched first of each GGUF file. A large vocabulary makes a header of about 11 MiB.
    pub header_bytes: u64,
}

impl Default for Connection {
    fn default() -> Self {
        Self { client: HFClientBuilder::new(), patience: Duration::from_secs(30), header_bytes: 16 << 20 }
    }
}

/// A repository at one commit, so that all its files belong together.
pub struct Repository<'a> {
    pub name: HubName<'a>,
    /// By path in the repository.
    pub files: BTreeMap<String, RemoteFile>,
    pub patience: Duration,
    remote: HFRepository<RepoTypeModel>,
    commit: Option<String>,
    waiter: Waiter<'a>,
}

#[derive(Hash)]
pub struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// Changes with the contents.
    oid: String,
}

impl<'a> Repository<'a> {
    pub fn open(connection: Connection, name: HubName<'a>, cancel: &'a AtomicBool) -> Result<Self> {
        let Connection { client, patience, .. } = connection;
        let runtime = runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let waiter = Waiter { name, cancel, runtime: Some(runtime.map_err(|error| name.error(error))?) };
        let remote = client.build().map_err(|error| explain(name, &error))?.model(name.owner, name.repo);
        let commit = waiter.wait(patience, remote.info().send())?.sha;
        let tree = async {
            remote.list_tree().maybe_revision(commit.clone()).recursive(true).send()?.try_collect::<Vec<_>>().await
        };
        let mut files = BTreeMap::new();
        for entry in waiter.wait(patience, tree)? {
            // The paths are joined to the cache's, and must stay inside it.
            if let RepoTreeEntry::File { path, size, oid, .. } = entry
                && Path::new(&path).components().all(|part| matches!(part, Component::Normal(_)))
            {
                files.insert(path.clone(), RemoteFile { path, size, oid });
            }
        }
        Ok(Self { name, files, patience, remote, commit, waiter })
    }

    /// Asks once for a part of a file, and passes on whatever arrives until the hub ends it or `sink` wants no more.
    pub fn read(
        &self,
        file: &RemoteFile,
        range: Range<u64>,
        patience: Duration,
        sink: &mut dyn FnMut(&[u8]) -> Result<bool>,
    ) -> Result<()> {
        let request = self.remote.download_file_stream().filename(&file.path).maybe_revision(self.commit.clone());
        let part = (range != (0..file.size)).then_some(range);
        let (_, mut stream) = self.waiter.wait(patience, request.maybe_range(part).send())?;
        while let Some(bytes) = self.waiter.wait(patience, stream.try_next())?
            && sink(&bytes)?
        {}
        Ok(())
    }
}

/// Runs requests for a caller that has no runtime, or is inside one of its own.
struct Waiter<'a> {
    name: HubName<'a>,
    cancel: &'a AtomicBool,
    /// `None` only while dropping.
    runtime: Option<Runtime>,
}

impl Waiter<'_> {
    fn wait<T>(&self, patience: Duration, request: impl Future<Output = HFResult<T>>) -> Result<T> {
        let _context = self.runtime.as_ref().map(Runtime::enter);
        let (start, mut request) = (Instant::now(), pin!(tokio::task::coop::unconstrained(request)));
        while start.elapsed() < patience {
            if self.cancel.load(Relaxed) {
                return Err(Error::Cancelled);
            }
            if let Ok(outcome) = pollster::block_on(tokio::time::timeout(CANCEL_INTERVAL, &mut request)) {
                return outcome.map_err(|error| explain(self.name, &error));
            }
        }
        Err(self.name.error(format!("the hub sent nothing for {patience:?}")))
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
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
