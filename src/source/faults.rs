//! Downloads and imports in processes that are killed, run out of disk space, or meet another.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::{env, fs, thread};

use tempfile::{TempDir, tempdir};
use walkdir::WalkDir;

use super::mock::{self, Hub};
use super::name::HubName;
use super::{hub, shelf};
use crate::gguf::import::sample;
use crate::models::fixtures::Fixture;
use crate::{Error, Progress, Result};

/// Tells a copy of the test program to do a job in place of the test.
const JOB: &str = "MOEBIUS_TEST_JOB";

#[derive(serde::Serialize, serde::Deserialize)]
struct Job {
    source: Source,
    cache: PathBuf,
}

#[derive(serde::Serialize, serde::Deserialize)]
enum Source {
    Hub(std::net::SocketAddr),
    Checkpoint(PathBuf),
}

impl Job {
    fn run(&self, progress: &mut dyn FnMut(Progress), cancel: bool) -> Result<PathBuf> {
        let (name, cancel) = (HubName::parse("owner/repo").unwrap(), AtomicBool::new(cancel));
        match &self.source {
            Source::Hub(address) => hub::download(mock::connection(*address), name, &self.cache, progress, &cancel),
            Source::Checkpoint(folder) => super::folder::locate(folder, &self.cache, progress, &cancel),
        }
    }

    /// Starts the job in another process, after the shell has run `setup`. Returns what it says first.
    fn spawn(&self, setup: Option<&str>) -> (Child, String) {
        let program = env::current_exe().unwrap();
        let mut command = Command::new(setup.map_or(&*program, |_| Path::new("sh")));
        if let Some(setup) = setup {
            command.args(["-c", &format!("{setup}; exec \"$0\" \"$@\"")]).arg(&program);
        }
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        command.env(JOB, serde_json::to_string(self).unwrap()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let said = lines.find_map(|line| Some(line.split_once(JOB)?.1.to_owned())).unwrap();
        (child, said)
    }

    /// The job must now end well, and leave the same files as one that met no trouble.
    fn assert_recovers(&self) {
        assert!(shelf::list(&self.cache).iter().all(|model| model.file.is_none()), "a part passes for a model");
        let files = |cache: &Path| {
            let entries = WalkDir::new(cache).sort_by_file_name().into_iter().map(|entry| entry.unwrap().into_path());
            Vec::from_iter(entries.map(|path| (path.strip_prefix(cache).unwrap().to_owned(), fs::read(&path).ok())))
        };
        self.run(&mut |_| {}, false).unwrap();
        let recovered = files(&self.cache);
        fs::remove_dir_all(&self.cache).unwrap();
        self.run(&mut |_| {}, false).unwrap();
        assert!(recovered == files(&self.cache));
    }
}

/// In a process that was started for a job, does that and exits. With `stalls`, it waits halfway to be killed.
fn jobs(stalls: bool) -> (TempDir, [Job; 2]) {
    if let Ok(job) = env::var(JOB) {
        let mut progress = |Progress { done, total, .. }| {
            if stalls && done > 0 && done < total {
                println!("{JOB}halfway");
                _ = std::io::stdin().read_line(&mut String::new());
            }
        };
        let outcome = serde_json::from_str::<Job>(&job).unwrap().run(&mut progress, false);
        println!("{JOB}{:?}", outcome.map_err(|error| error.to_string()));
        std::process::exit(0);
    }
    let folder = tempdir().unwrap();
    let model = fs::read(Fixture::new("granitemoe").write(folder.path())).unwrap();
    let checkpoint = folder.path().join("checkpoint");
    sample::write(&checkpoint);
    let sources = [Source::Hub(Hub::serve([("m.gguf".into(), model)].into()).address), Source::Checkpoint(checkpoint)];
    let jobs = sources.map(|source| Job { source, cache: tempfile::tempdir_in(&folder).unwrap().keep() });
    (folder, jobs)
}

#[test]
fn a_process_waits_for_another_and_takes_over_when_that_is_killed() {
    let (_folder, jobs) = jobs(true);
    for job in jobs {
        let (mut child, said) = job.spawn(None);
        assert_eq!(said, "halfway");
        let waiting = job.run(&mut |_| panic!("it did not wait"), true);
        assert!(matches!(waiting, Err(Error::Cancelled)));
        child.kill().and_then(|()| child.wait()).unwrap();
        job.assert_recovers();
    }
}

/// A limit on the size of files makes writes fail part of the way, as a full disk does.
#[cfg(unix)]
#[test]
fn a_full_disk_is_named_and_leaves_nothing_corrupt() {
    let (_folder, jobs) = jobs(false);
    for job in jobs {
        let (mut child, said) = job.spawn(Some("trap '' XFSZ; ulimit -f 4"));
        assert!(said.starts_with("Err") && said.contains("File too large"), "{said}");
        assert!(said.contains(job.cache.to_str().unwrap()) && child.wait().unwrap().success(), "{said}");
        job.assert_recovers();
    }
}
