//! Brings a repository's model into the cache.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::cache::{self, Drawer, Lock};
use super::choice::Models;
use super::name::{HubName, label};
use super::repository::{Connection, Repository};
use super::transfer::Transfer;
use crate::gguf::{Gguf, MAX_HEADER_BYTES, ModelName, import};
use crate::quant::Format;
use crate::{Error, Progress, Result, Stage, models};

/// Downloads the chosen GGUF model, or else imports the repository's safetensors. Returns the first file.
pub fn download(
    connection: Connection,
    name: HubName,
    cache: &Path,
    progress: &mut dyn FnMut(Progress),
    cancel: &AtomicBool,
) -> Result<PathBuf> {
    let header_bytes = connection.header_bytes;
    let repository = Repository::open(connection, name, cancel)?;
    let models = Models::among(repository.files.keys().map(String::as_str));
    let chosen = if models.is_empty() {
        check_importable(&repository)?;
        None
    } else {
        Some(models.choose(name.quant).map_err(|cause| name.error(cause))?)
    };

    let drawer = Drawer::of_repository(cache, name);
    let mut job = Job { repository: &repository, drawer: &drawer, lock: drawer.lock(cancel)?, progress };
    let files = match chosen {
        Some(model) => job.download_gguf(model, header_bytes)?,
        None => vec![job.import()?],
    };
    // The same files then also open offline under their other name.
    let quant = chosen.map_or(Format::Q8_0.name(), label);
    let same = |quant: &Option<&str>| chosen.is_none_or(|model| models.choose(*quant) == Ok(model));
    let aliases = [None, Some(quant)].into_iter().filter(|alias| same(alias) && drawer.recall(*alias).is_none());
    for quant in aliases.chain([name.quant]) {
        job.record(quant, &files)?;
    }
    Ok(drawer.folder.join(&files[0]))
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

/// Work on a locked drawer. Its methods name files relative to the drawer.
struct Job<'a> {
    repository: &'a Repository<'a>,
    drawer: &'a Drawer,
    lock: Lock,
    progress: &'a mut dyn FnMut(Progress),
}

impl Job<'_> {
    fn download_gguf(&mut self, model: ModelName, header_bytes: u64) -> Result<Vec<String>> {
        let Repository { name, files, .. } = self.repository;
        let shards = (0..model.shards.unwrap_or(1))
            .map(|index| model.file(index))
            .map(|shard| files.get(&shard).ok_or_else(|| name.error(format!("the repository lacks {shard}"))))
            .collect::<Result<Vec<_>>>()?;
        let version = cache::fingerprint(&shards);
        let folder = self.drawer.folder.join(&version);
        let transfers: Vec<_> = shards.iter().map(|shard| Transfer::new(self.repository, shard, &folder)).collect();
        self.check_space(&transfers, 0)?;
        let outline = match self.outline(&transfers, header_bytes) {
            Err(Error::Model { .. }) => self.outline(&transfers, MAX_HEADER_BYTES as u64),
            outline => outline,
        };
        self.keep_if_supported(outline.and_then(|gguf| models::build(&gguf).map(drop)), &folder)?;
        self.fetch(&transfers)?;
        Ok(shards.iter().map(|shard| format!("{version}/{}", shard.path)).collect())
    }

    /// The model from the first bytes of its files alone. The rest are holes, which take no disk space.
    fn outline(&self, transfers: &[Transfer], bytes: u64) -> Result<Gguf> {
        let path = |transfer: &Transfer| {
            self.lock.scratch.join(Path::new(&transfer.file.path).file_name().unwrap_or_default())
        };
        for transfer in transfers {
            transfer.extend_to(bytes, &mut |_| {})?;
            let copy = || {
                let mut copy = File::create(path(transfer))?;
                io::copy(&mut File::open(transfer.held())?.take(bytes), &mut copy)?;
                copy.set_len(transfer.file.size)
            };
            copy().map_err(Error::io(&self.lock.scratch))?;
        }
        Gguf::open(&path(&transfers[0]))
    }

    fn keep_if_supported(&self, verdict: Result<()>, folder: &Path) -> Result<()> {
        let Err(Error::Model { cause, .. }) = verdict else { return verdict };
        cache::discard(folder);
        Err(self.repository.name.error(cause))
    }

    fn check_space(&self, transfers: &[Transfer], besides: u64) -> Result<()> {
        let missing = transfers.iter().map(|transfer| transfer.file.size - transfer.received());
        let needed = missing.fold(besides, u64::saturating_add);
        let folder = &self.drawer.folder;
        let free = fs4::available_space(folder).map_err(Error::io(folder))?;
        if needed > free {
            let [needed, free] = [needed, free].map(|bytes| bytes as f64 / 1e9);
            let cause = format!("it needs {needed:.1} GB, and {} has {free:.1} GB free", folder.display());
            return Err(self.repository.name.error(cause));
        }
        Ok(())
    }

    /// The safetensors are kept only until they are imported.
    fn import(&mut self) -> Result<String> {
        let Repository { name, files, .. } = self.repository;
        let inputs: Vec<_> = files.values().filter(|file| import::is_input(&file.path)).collect();
        let version = cache::fingerprint(&inputs);
        let file = format!("{version}/{}", import::file_name(name.repo));
        let (folder, target) = (self.drawer.folder.join(version), self.drawer.folder.join(&file));
        let source = folder.join("source");
        if !target.is_file() {
            let transfers: Vec<_> = inputs.iter().map(|file| Transfer::new(self.repository, file, &source)).collect();
            // Q8_0 takes a little over half the bytes of BF16.
            self.check_space(&transfers, inputs.iter().map(|file| file.size / 16 * 9).fold(0, u64::saturating_add))?;
            Transfer::new(self.repository, &files[import::CONFIG], &source).finish(&mut |_| {})?;
            self.keep_if_supported(import::check_config(&source).map(drop), &folder)?;
            self.fetch(&transfers)?;
            let made = self.lock.scratch.join(import::file_name(name.repo));
            import::import(&source, name.repo, &made, self.progress)?;
            cache::publish(&made, &target)?;
        }
        if source.exists() {
            cache::discard(&source);
        }
        Ok(file)
    }

    fn fetch(&mut self, transfers: &[Transfer]) -> Result<()> {
        let total = transfers.iter().map(|transfer| transfer.file.size).sum();
        let mut report = |done| (self.progress)(Progress { stage: Stage::Download, done, total });
        let mut done = 0;
        for transfer in transfers {
            report(done + transfer.received());
            transfer.finish(&mut |received| report(done + received))?;
            done += transfer.file.size;
        }
        report(total);
        Ok(())
    }

    fn record(&self, quant: Option<&str>, files: &[String]) -> Result<()> {
        let draft = self.lock.scratch.join("record");
        fs::write(&draft, files.join("\n")).map_err(Error::io(&draft))?;
        cache::publish(&draft, &self.drawer.record(quant))
    }
}
