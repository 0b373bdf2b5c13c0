//! Brings a repository's model into the cache.

use std::fs;
use std::path::{Path, PathBuf};

use hf_hub::HFClientBuilder;

use super::cache::{self, Lock, Shelf};
use super::choice::{self, Models};
use super::name::HubName;
use super::repository::{RemoteFile, Repository};
use crate::gguf::{ModelName, import};
use crate::quant::Format;
use crate::{Error, Progress, Result, Stage};

/// Downloads the chosen GGUF model, or else imports the repository's safetensors. Returns the first file.
pub fn download(
    client: HFClientBuilder,
    name: HubName,
    cache: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<PathBuf> {
    let repository = Repository::open(client, name)?;
    let models = Models::among(repository.files.keys().map(String::as_str));
    let chosen = if models.is_empty() {
        check_importable(&repository)?;
        None
    } else {
        Some(models.choose(name.quant).map_err(|cause| name.error(cause))?)
    };

    let shelf = Shelf::of_repository(cache, name);
    let mut job = Job { repository: &repository, shelf: &shelf, lock: shelf.lock()?, progress };
    let files = match chosen {
        Some(model) => job.download_gguf(model)?,
        None => vec![job.import()?],
    };
    // The same files then also open offline under their other name.
    let quant = chosen.map_or(Format::Q8_0.name(), choice::label);
    let same = |quant: &Option<&str>| chosen.is_none_or(|model| models.choose(*quant) == Ok(model));
    let aliases = [None, Some(quant)].into_iter().filter(|alias| same(alias) && shelf.recall(*alias).is_none());
    for quant in aliases.chain([name.quant]) {
        job.record(quant, &files)?;
    }
    Ok(shelf.folder.join(&files[0]))
}

fn check_importable(repository: &Repository) -> Result<()> {
    let Repository { name, files, .. } = repository;
    if !(files.contains_key(import::CONFIG) && files.keys().any(|file| import::is_weights(file))) {
        return Err(name.error("the repository has neither a GGUF model nor a safetensors checkpoint"));
    }
    if name.quant.is_some_and(|quant| !quant.eq_ignore_ascii_case(Format::Q8_0.name())) {
        return Err(name.error("the repository has no GGUF files, and its safetensors import only as Q8_0"));
    }
    Ok(())
}

/// Work on a locked shelf. Its methods name files relative to the shelf.
struct Job<'a> {
    repository: &'a Repository<'a>,
    shelf: &'a Shelf,
    lock: Lock,
    progress: &'a mut dyn FnMut(Progress),
}

impl Job<'_> {
    fn download_gguf(&mut self, model: ModelName) -> Result<Vec<String>> {
        let Repository { name, files, .. } = self.repository;
        let shards = (0..model.shards.unwrap_or(1))
            .map(|index| model.file(index))
            .map(|shard| files.get(&shard).ok_or_else(|| name.error(format!("the repository lacks {shard}"))))
            .collect::<Result<Vec<_>>>()?;
        let version = cache::fingerprint(&shards);
        self.fetch(&shards, &self.shelf.folder.join(&version))?;
        Ok(shards.iter().map(|shard| format!("{version}/{}", shard.path)).collect())
    }

    /// The safetensors are kept only until they are imported.
    fn import(&mut self) -> Result<String> {
        let Repository { name, files, .. } = self.repository;
        let inputs: Vec<_> = files.values().filter(|file| import::is_input(&file.path)).collect();
        let version = cache::fingerprint(&inputs);
        let file = format!("{version}/{}", import::file_name(name.repo));
        let (source, target) = (self.shelf.folder.join(version).join("source"), self.shelf.folder.join(&file));
        if !target.is_file() {
            fetch_file(self.repository, &self.lock, &files[import::CONFIG], &source, &mut |_| {})?;
            import::check_config(&source).map_err(|error| match error {
                Error::Model { cause, .. } => name.error(cause),
                other => other,
            })?;
            self.fetch(&inputs, &source)?;
            let made = self.lock.scratch.join(import::file_name(name.repo));
            import::import(&source, name.repo, &made, self.progress)?;
            cache::publish(&made, &target)?;
        }
        if source.exists() {
            cache::discard(&source);
        }
        Ok(file)
    }

    fn fetch(&mut self, files: &[&RemoteFile], folder: &Path) -> Result<()> {
        let total = files.iter().fold(0, |total: u64, file| total.saturating_add(file.size));
        let mut report = |done| (self.progress)(Progress { stage: Stage::Download, done, total });
        let mut done = 0;
        for file in files {
            report(done);
            fetch_file(self.repository, &self.lock, file, folder, &mut |received| report(done + received))?;
            done += file.size;
        }
        report(total);
        Ok(())
    }

    fn record(&self, quant: Option<&str>, files: &[String]) -> Result<()> {
        let draft = self.lock.scratch.join("record");
        fs::write(&draft, files.join("\n")).map_err(Error::io(&draft))?;
        cache::publish(&draft, &self.shelf.record(quant))
    }
}

/// Puts a file in `folder`, unless an earlier run got that far.
fn fetch_file(
    repository: &Repository,
    lock: &Lock,
    file: &RemoteFile,
    folder: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let target = folder.join(&file.path);
    if target.is_file() {
        return Ok(());
    }
    cache::publish(&repository.fetch(file, &lock.scratch, progress)?, &target)
}

#[cfg(test)]
mod tests {
    use tempfile::tempdir;

    use super::super::mock::Hub;
    use super::*;
    use crate::gguf::{Gguf, file_names};

    const SHARDS: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

    fn gguf_hub() -> Hub {
        let files = [SHARDS[0], SHARDS[1], "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"];
        Hub::serve(files.map(|file| (file.to_owned(), file.as_bytes().to_vec())).into())
    }

    fn checkpoint_hub(model_type: &str) -> Hub {
        let folder = tempdir().unwrap();
        import::sample::write(folder.path());
        import::sample::edit(&folder.path().join(import::CONFIG), "model_type", model_type.into());
        fs::write(folder.path().join("pytorch_model.bin"), "unwanted").unwrap();
        let read = |file: String| (file.clone(), fs::read(folder.path().join(file)).unwrap());
        Hub::serve(file_names(folder.path()).unwrap().into_iter().map(read).collect())
    }

    fn get(hub: &Hub, name: &str, cache: &Path) -> Result<PathBuf> {
        download(hub.client(), HubName::parse(name).unwrap(), cache, &mut |_| {})
    }

    /// What `locate` finds before it would make any request.
    fn cached(name: &str, cache: &Path) -> Option<PathBuf> {
        let name = HubName::parse(name).unwrap();
        Shelf::of_repository(cache, name).recall(name.quant)
    }

    #[test]
    fn all_shards_of_the_chosen_model_arrive_and_are_then_known_offline() {
        let (hub, cache) = (gguf_hub(), tempdir().unwrap());
        let mut reports = Vec::new();
        let name = HubName::parse("owner/repo:q8_0").unwrap();
        let first = download(hub.client(), name, cache.path(), &mut |report| reports.push(report)).unwrap();
        assert_eq!(hub.downloads(), SHARDS);
        assert_eq!(fs::read_to_string(&first).unwrap(), SHARDS[0]);
        assert!(reports.is_sorted_by_key(|report| report.done));
        assert_eq!(reports.last(), Some(&Progress { stage: Stage::Download, done: 62, total: 62 }));
        assert_eq!(cached("Owner/Repo:Q8_0", cache.path()), Some(first.clone()));
        assert_eq!(cached("owner/repo", cache.path()), None);

        let default = get(&hub, "owner/repo", cache.path()).unwrap();
        assert_eq!(hub.downloads(), ["m-Q4_K_M.gguf"]);
        assert_eq!(cached("owner/repo:Q4_K_M", cache.path()), Some(default));

        fs::remove_file(first.with_file_name("m-Q8_0-00002-of-00002.gguf")).unwrap();
        assert_eq!(cached("owner/repo:Q8_0", cache.path()), None);
    }

    #[test]
    fn a_broken_download_is_not_kept_and_the_next_run_fetches_only_the_rest() {
        let (hub, cache) = (gguf_hub(), tempdir().unwrap());
        hub.cut_short(Some(SHARDS[1]));
        let error = get(&hub, "owner/repo:Q8_0", cache.path()).unwrap_err();
        assert!(error.to_string().contains("00002.gguf arrived with 15 bytes, not 31"), "{error}");
        assert_eq!(cached("owner/repo:Q8_0", cache.path()), None);
        assert_eq!(hub.downloads(), SHARDS);
        hub.cut_short(None);
        get(&hub, "owner/repo:Q8_0", cache.path()).unwrap();
        assert_eq!(hub.downloads(), [SHARDS[1]]);
    }

    #[test]
    fn concurrent_callers_share_one_download() {
        let (hub, cache) = (gguf_hub(), tempdir().unwrap());
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| get(&hub, "owner/repo:Q8_0", cache.path()).unwrap());
            }
        });
        assert_eq!(hub.downloads(), SHARDS);
    }

    #[test]
    fn a_checkpoint_is_imported_and_only_the_result_is_kept() {
        let (hub, cache) = (checkpoint_hub("granitemoe"), tempdir().unwrap());
        let file = get(&hub, "owner/repo", cache.path()).unwrap();
        assert_eq!(hub.downloads(), ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]);
        assert_eq!(Gguf::open(&file).unwrap().required::<&str>("general.name").unwrap(), "repo");
        assert_eq!(Vec::from_iter(file_names(file.parent().unwrap()).unwrap()), ["repo-Q8_0.gguf"]);
        assert_eq!(cached("owner/repo:q8_0", cache.path()), Some(file));
    }

    #[test]
    fn what_cannot_be_used_is_refused_before_any_weights_are_fetched() {
        let incomplete = Hub::serve([(SHARDS[0].to_owned(), vec![0])].into());
        let cases = [
            (gguf_hub(), "owner/repo:Q4_K", "one of Q4_K_M, Q8_0"),
            (gguf_hub(), "owner/other", "no such file or public repository"),
            (incomplete, "owner/repo", "lacks Q8_0/m-Q8_0-00002-of-00002.gguf"),
            (Hub::serve([("../m.gguf".to_owned(), vec![0])].into()), "owner/repo", "neither a GGUF model"),
            (checkpoint_hub("granitemoe"), "owner/repo:Q4_0", "only as Q8_0"),
            (checkpoint_hub("llama"), "owner/repo", "\"llama\" cannot be imported"),
        ];
        for (hub, name, cause) in cases {
            let message = get(&hub, name, tempdir().unwrap().path()).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(cause), "{message}");
            assert!(hub.downloads().iter().all(|file| file == import::CONFIG));
        }
    }
}
