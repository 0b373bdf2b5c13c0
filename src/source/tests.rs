//! Downloads and the shelf, against a hub on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tempfile::tempdir;

use super::cache::Drawer;
use super::hub::download;
use super::mock::{Fault, HEADER_BYTES, Hub};
use super::name::HubName;
use super::shelf::{self, Place};
use crate::gguf::{Gguf, file_names, import};
use crate::models::fixtures::{Fixture, NAMES};
use crate::{Error, Progress, Result, Stage};

const SHARDS: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
const WHOLE: &str = "m-Q4_K_M.gguf";

fn bytes_of(fixture: &Fixture) -> Vec<u8> {
    fs::read(fixture.write(tempdir().unwrap().path())).unwrap()
}

fn shard(index: usize) -> Vec<u8> {
    let mut fixture = Fixture::new("granitemoe");
    let count = fixture.tensors.len();
    let keys = [("split.no", index), ("split.count", 2), ("split.tensors.count", count)];
    fixture.keys.extend(keys.map(|(key, value)| (key.to_owned(), (value as u32).into())));
    fixture.tensors = fixture.tensors.into_iter().skip(index).step_by(2).collect();
    bytes_of(&fixture)
}

fn gguf_hub() -> Hub {
    let whole = bytes_of(&Fixture::new("granitemoe"));
    let files = [(SHARDS[0], shard(0)), (SHARDS[1], shard(1)), (WHOLE, whole), ("mmproj-Q8_0.gguf", vec![0])];
    Hub::serve(files.map(|(file, bytes)| (file.to_owned(), bytes)).into())
}

fn hub_of(bytes: Vec<u8>) -> Hub {
    Hub::serve([(WHOLE.to_owned(), bytes)].into())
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
    download(hub.connection(), HubName::parse(name).unwrap(), cache, &mut |_| {}, &AtomicBool::new(false))
}

/// What `locate` finds before it would make any request.
fn cached(name: &str, cache: &Path) -> Option<PathBuf> {
    let name = HubName::parse(name).unwrap();
    Drawer::of_repository(cache, name).recall(name.quant)
}

fn both_shards_once() -> BTreeMap<String, usize> {
    [0, 1].map(|index| (SHARDS[index].to_owned(), shard(index).len())).into()
}

fn listed(cache: &Path) -> Vec<(String, bool)> {
    shelf::list(cache).into_iter().map(|model| (model.name, model.file.is_some())).collect()
}

#[test]
fn all_shards_of_the_chosen_model_arrive_and_are_then_known_offline() {
    let (hub, cache) = (gguf_hub(), tempdir().unwrap());
    let mut reports = Vec::new();
    let (name, cancel) = (HubName::parse("owner/repo:q8_0").unwrap(), AtomicBool::new(false));
    let first = download(hub.connection(), name, cache.path(), &mut |report| reports.push(report), &cancel).unwrap();
    assert_eq!(hub.sent(), both_shards_once());
    assert!(fs::read(&first).unwrap() == shard(0));
    assert!(reports.is_sorted_by_key(|report| report.done));
    let total = both_shards_once().values().sum::<usize>() as u64;
    assert_eq!(reports.last(), Some(&Progress { stage: Stage::Download, done: total, total }));
    assert_eq!(cached("Owner/Repo:Q8_0", cache.path()), Some(first.clone()));
    assert_eq!(cached("owner/repo", cache.path()), None);

    let default = get(&hub, "owner/repo", cache.path()).unwrap();
    assert_eq!(Vec::from_iter(hub.sent().into_keys()), [WHOLE]);
    assert_eq!(cached("owner/repo:Q4_K_M", cache.path()), Some(default));

    fs::remove_file(first.with_file_name("m-Q8_0-00002-of-00002.gguf")).unwrap();
    assert_eq!(cached("owner/repo:Q8_0", cache.path()), None);
}

#[test]
fn a_broken_download_resumes_at_the_byte() {
    let bytes = bytes_of(&Fixture::new("granitemoe"));
    let (hub, cache) = (hub_of(bytes.clone()), tempdir().unwrap());
    hub.set_fault(Some(Fault::Breaks));
    assert!(matches!(get(&hub, "owner/repo", cache.path()), Err(Error::Download { .. })));
    assert_eq!(listed(cache.path()), [("owner/repo:Q4_K_M".into(), false)]);
    let held = shelf::list(cache.path())[0].bytes as usize;
    assert!((HEADER_BYTES..=bytes.len() / 2).contains(&held));
    hub.sent();
    hub.set_fault(None);
    assert!(fs::read(get(&hub, "owner/repo", cache.path()).unwrap()).unwrap() == bytes);
    assert_eq!(hub.sent()[WHOLE], bytes.len() - held);
}

#[test]
fn a_silent_hub_or_one_without_ranges_still_gives_the_file() {
    let bytes = bytes_of(&Fixture::new("granitemoe"));
    let hub = hub_of(bytes.clone());
    for fault in [Fault::Stalls, Fault::IgnoresRanges] {
        hub.set_fault(Some(fault));
        assert!(fs::read(get(&hub, "owner/repo", tempdir().unwrap().path()).unwrap()).unwrap() == bytes);
    }
}

#[test]
fn a_download_of_the_wrong_size_is_not_kept() {
    let (hub, cache) = (gguf_hub(), tempdir().unwrap());
    hub.set_fault(Some(Fault::SendsTooMuch));
    assert!(get(&hub, "owner/repo", cache.path()).unwrap_err().to_string().contains("arrived with more than"));
    assert_eq!(listed(cache.path()), []);
}

#[test]
fn a_cancelled_download_goes_on_later_even_inside_a_runtime() {
    let (hub, cache, cancel) = (gguf_hub(), tempdir().unwrap(), AtomicBool::new(false));
    let name = HubName::parse("owner/repo:Q8_0").unwrap();
    let outcome = download(hub.connection(), name, cache.path(), &mut |_| cancel.store(true, Relaxed), &cancel);
    assert!(matches!(outcome, Err(Error::Cancelled)));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { get(&hub, "owner/repo:Q8_0", cache.path()).unwrap() });
    assert_eq!(hub.sent(), both_shards_once());
}

#[test]
fn concurrent_callers_share_one_download() {
    let (hub, cache) = (gguf_hub(), tempdir().unwrap());
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| get(&hub, "owner/repo:Q8_0", cache.path()).unwrap());
        }
    });
    assert_eq!(hub.sent(), both_shards_once());
}

#[test]
fn every_architecture_passes_on_its_header_however_long() {
    for name in NAMES.into_iter().filter(|name| !name.ends_with("-merged")) {
        get(&hub_of(bytes_of(&Fixture::new(name))), "owner/repo", tempdir().unwrap().path()).unwrap();
    }
    let mut wordy = Fixture::new("granitemoe");
    wordy.keys.insert("general.description".into(), "a".repeat(2 * HEADER_BYTES).into());
    get(&hub_of(bytes_of(&wordy)), "owner/repo", tempdir().unwrap().path()).unwrap();
}

#[test]
fn a_checkpoint_is_imported_and_only_the_result_is_kept() {
    let (hub, cache) = (checkpoint_hub("granitemoe"), tempdir().unwrap());
    let file = get(&hub, "owner/repo", cache.path()).unwrap();
    let fetched = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    assert_eq!(Vec::from_iter(hub.sent().into_keys()), fetched);
    assert_eq!(Gguf::open(&file).unwrap().required::<&str>("general.name").unwrap(), "repo");
    assert_eq!(Vec::from_iter(file_names(file.parent().unwrap()).unwrap()), ["repo-Q8_0.gguf"]);
    assert_eq!(cached("owner/repo:q8_0", cache.path()), Some(file));
}

#[test]
fn what_cannot_be_used_is_refused_before_its_weights_are_fetched() {
    let incomplete = Hub::serve([(SHARDS[0].to_owned(), vec![0])].into());
    let mut dense = Fixture::new("granitemoe");
    dense.keys.insert("general.architecture".into(), "llama".into());
    let huge = gguf_hub();
    huge.set_fault(Some(Fault::ListsHugeFiles));
    let cases = [
        (gguf_hub(), "owner/repo:Q4_K", "one of Q4_K_M, Q8_0"),
        (gguf_hub(), "owner/other", "no such file or public repository"),
        (incomplete, "owner/repo", "lacks Q8_0/m-Q8_0-00002-of-00002.gguf"),
        (Hub::serve([("../m.gguf".to_owned(), vec![0])].into()), "owner/repo", "neither a GGUF model"),
        (hub_of(bytes_of(&dense)), "owner/repo", "architecture \"llama\" is not supported"),
        (hub_of(b"<html>".into()), "owner/repo", "not a GGUF file"),
        (huge, "owner/repo", "GB free"),
        (checkpoint_hub("granitemoe"), "owner/repo:Q4_0", "only as Q8_0"),
        (checkpoint_hub("llama"), "owner/repo", "\"llama\" cannot be imported"),
    ];
    for (hub, name, cause) in cases {
        let cache = tempdir().unwrap();
        let message = get(&hub, name, cache.path()).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(cause), "{message}");
        assert!(hub.sent().values().sum::<usize>() <= HEADER_BYTES);
        assert_eq!(listed(cache.path()), []);
    }
}

#[test]
fn only_a_fetched_model_is_removed_and_only_the_named_one() {
    let (hub, cache, elsewhere) = (gguf_hub(), tempdir().unwrap(), tempdir().unwrap());
    let kept = get(&hub, "owner/repo", cache.path()).unwrap();
    get(&hub, "owner/repo:Q8_0", cache.path()).unwrap();
    assert_eq!(listed(cache.path()), [("owner/repo:Q4_K_M".into(), true), ("owner/repo:Q8_0".into(), true)]);

    let foreign = Fixture::new("granitemoe").write(elsewhere.path());
    let refusal = |name: &str| shelf::remove(name, cache.path()).unwrap_err().to_string();
    assert!(refusal("owner/repo").contains("owner/repo:Q4_K_M or owner/repo:Q8_0"));
    for name in [foreign.to_str().unwrap(), cache.path().to_str().unwrap(), "", "..", "owner/repo:Q2_K"] {
        assert!(refusal(name).contains("nothing was removed"), "{name}");
    }
    let removed = shelf::remove("Owner/Repo:q8_0", cache.path()).unwrap();
    assert_eq!(removed.bytes as usize, both_shards_once().values().sum::<usize>());
    assert!(kept.exists() && foreign.exists() && cached("owner/repo:Q8_0", cache.path()).is_none());
    shelf::remove("owner/repo", cache.path()).unwrap();
    assert_eq!(listed(cache.path()), []);
}

#[test]
fn another_programs_models_are_found_once_each() {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("Q8_0")).unwrap();
    for file in [SHARDS[0], SHARDS[1], "half-00001-of-00002.gguf", "mmproj-F16.gguf", "notes.txt"] {
        fs::write(folder.path().join(file), "abc").unwrap();
    }
    let models = Place { program: "other", folder: folder.path().into() }.models();
    let found: Vec<_> = models.into_iter().map(|model| (model.file, model.bytes)).collect();
    assert_eq!(found, [(Some(folder.path().join(SHARDS[0])), 6), (None, 3)]);
}
