//! The models on this machine: fetching, listing and removing them.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::{env, fs};

use walkdir::WalkDir;

use super::cache::{Drawer, UNFINISHED};
use super::name::{HubName, label};
use crate::gguf::ModelName;
use crate::{Error, Progress, Result};

/// A model in a cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// What opens it: `owner/repo[:QUANT]`, or a path.
    pub name: String,
    /// Its file or first shard, or `None` if some of it is missing.
    pub file: Option<PathBuf>,
    /// Its size on disk.
    pub bytes: u64,
}

/// Where another program keeps its models.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// Such as `LM Studio`.
    pub program: &'static str,
    /// The folder, which need not exist.
    pub folder: PathBuf,
}

/// Brings a model, named as for [`ModelFile::open`], into `cache` and returns its file. One that is there already
/// costs no request.
///
/// Its architecture, its formats and the free disk space are checked before its weights are fetched. Another thread
/// may set `cancel`, which stops a download within a tenth of a second; the next call goes on from there.
///
/// # Errors
/// If there is no such model, it is not supported, it does not fit the disk, or the download fails or is cancelled.
///
/// [`ModelFile::open`]: crate::ModelFile::open
pub fn pull(name: &str, cache: &Path, progress: &mut dyn FnMut(Progress), cancel: &AtomicBool) -> Result<PathBuf> {
    super::locate_until(Some(name), cache, progress, cancel)
}

/// What was downloaded or imported into `cache`, unfinished downloads included, by name.
pub fn list(cache: &Path) -> Vec<Stored> {
    owned(cache).into_iter().map(|owned| owned.model).collect()
}

/// Deletes a model of [`list`] from `cache`. `owner/repo` is enough if there is only one of that repository.
///
/// # Errors
/// If the name is not that of exactly one model in the cache, or its files cannot be deleted.
pub fn remove(name: &str, cache: &Path) -> Result<Stored> {
    let hub = HubName::parse(name).map(|hub| (Drawer::of_repository(cache, hub), hub.quant));
    let path = Path::new(name).canonicalize().ok();
    let mut matching = owned(cache);
    matching.retain(|Owned { model, drawer, folder }| {
        let holds = |file: &PathBuf| file.starts_with(folder);
        model.name.eq_ignore_ascii_case(name)
            || folder.canonicalize().is_ok_and(|folder| path.as_ref().is_some_and(|path| path.starts_with(folder)))
            || hub.as_ref().is_some_and(|(named, quant)| {
                named.folder == drawer.folder && (quant.is_none() || named.recall(*quant).as_ref().is_some_and(holds))
            })
    });
    let Some(first) = matching.first().map(|owned| owned.model.clone()) else {
        return Err(Error::Input(format!("{name} is not among the models that moebius fetched; nothing was removed")));
    };
    let names: Vec<_> = matching.iter().map(|owned| owned.model.name.as_str()).collect();
    if names.iter().any(|&other| other != first.name) {
        return Err(Error::Input(format!("{name} could mean {}; name one of them", names.join(" or "))));
    }
    for Owned { drawer, folder, .. } in &matching {
        let _lock = drawer.lock(&AtomicBool::new(false))?;
        fs::remove_dir_all(folder).map_err(Error::io(folder))?;
    }
    Ok(Stored { bytes: matching.iter().map(|owned| owned.model.bytes).sum(), ..first })
}

impl Place {
    /// The caches of Hugging Face, LM Studio and llama.cpp. Their own environment variables move them.
    pub fn usual() -> Vec<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let in_home = |folder| dirs::home_dir().map(|home| home.join(folder));
        let hugging_face = variable("HF_HUB_CACHE")
            .or_else(|| Some(variable("HF_HOME")?.join("hub")))
            .or_else(|| Some(variable("XDG_CACHE_HOME").or_else(|| in_home(".cache"))?.join("huggingface/hub")));
        let places = [
            ("Hugging Face", hugging_face),
            ("LM Studio", in_home(".lmstudio/models")),
            ("LM Studio", in_home(".cache/lm-studio/models")),
            ("llama.cpp", variable("LLAMA_CACHE").or_else(|| Some(dirs::cache_dir()?.join("llama.cpp")))),
        ];
        places.into_iter().filter_map(|(program, folder)| Some(Self { program, folder: folder? })).collect()
    }

    /// The GGUF models anywhere in the folder, each named by its path. What cannot be read is left out.
    pub fn models(&self) -> Vec<Stored> {
        let files = files_in(&self.folder);
        let mut models: Vec<_> = files.iter().filter_map(|(file, _)| ModelName::of_model(file)).collect();
        models.sort();
        models.dedup();
        let stored = |model: ModelName| {
            let shards = (0..model.shards.unwrap_or(1)).map(|index| fs::metadata(self.folder.join(model.file(index))));
            let sizes: Vec<_> = shards.map(|shard| shard.ok().map(|found| found.len())).collect();
            let first = self.folder.join(model.file(0));
            let (name, bytes) = (first.display().to_string(), sizes.iter().flatten().sum());
            Stored { name, file: sizes.iter().all(Option::is_some).then_some(first), bytes }
        };
        models.into_iter().map(stored).collect()
    }
}

/// A model of moebius's cache, alone in its folder.
struct Owned {
    model: Stored,
    drawer: Drawer,
    folder: PathBuf,
}

fn owned(cache: &Path) -> Vec<Owned> {
    let mut owned = Vec::new();
    for (drawer, folder) in Drawer::downloads(cache) {
        let files = files_in(&folder);
        let gguf = files.iter().find_map(|(file, _)| ModelName::of_model(file.trim_end_matches(UNFINISHED)));
        let usual = gguf.map(|model| Some(label(model).to_owned()));
        // A name that opens it offline, where there is one.
        let mut recalled = usual.clone().into_iter().chain(drawer.recorded()).filter_map(|quant| {
            drawer.recall(quant.as_deref()).filter(|file| file.starts_with(&folder)).map(|file| (quant, Some(file)))
        });
        let (quant, file) = recalled.next().unwrap_or((usual.flatten(), None));
        let name = drawer.repository() + &quant.map(|quant| format!(":{quant}")).unwrap_or_default();
        let model = Stored { name, file, bytes: files.iter().map(|(_, bytes)| bytes).sum() };
        owned.extend((!files.is_empty()).then_some(Owned { model, drawer, folder }));
    }
    for (drawer, folder) in Drawer::imports(cache) {
        let import = Place { program: "moebius", folder: folder.clone() }.models().pop();
        owned.extend(import.map(|model| Owned { model, drawer, folder }));
    }
    owned.sort_by(|left, right| left.model.name.cmp(&right.model.name));
    owned
}

/// The files under a folder, relative to it and with their sizes. Hugging Face's are links.
fn files_in(folder: &Path) -> Vec<(String, u64)> {
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().flatten();
    let describe = |entry: walkdir::DirEntry| {
        let parts: Option<Vec<_>> = entry.path().strip_prefix(folder).ok()?.iter().map(|part| part.to_str()).collect();
        Some((parts?.join("/"), entry.metadata().ok().filter(fs::Metadata::is_file)?.len()))
    };
    entries.filter_map(describe).collect()
}
