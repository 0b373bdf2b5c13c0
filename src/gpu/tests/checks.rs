//! The check of an adapter, with faults put in.

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::time::Duration;

use tempfile::{TempDir, tempdir};

use super::*;
use crate::Error;
use crate::gpu::Outcome;
use crate::gpu::check::admission::{Part, admit_by};
use crate::gpu::check::trial::Verdict;
use crate::gpu::plan::MatrixUnit;

/// A device of its own, which claims both fast paths.
fn open() -> Result<Gpu, String> {
    let adapter = &GPUS[0].adapter;
    let mut gpu = Gpu::on(adapter, &restricted::descriptor(adapter))?;
    if !gpu.target.matrices.native {
        gpu.target.matrices = MatrixUnit::METAL;
    }
    gpu.zero_copy = true;
    Ok(gpu)
}

/// The shaders, with one file edited.
fn faulty(file: &str, edit: impl Fn(String) -> String) -> (TempDir, Settings) {
    let (folder, source) = (tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("wgsl"));
    for entry in walkdir::WalkDir::new(&source).min_depth(1) {
        let from = entry.unwrap().into_path();
        let to = folder.path().join(from.strip_prefix(&source).unwrap());
        if from.is_dir() { fs::create_dir(to) } else { fs::copy(from, to).map(drop) }.unwrap();
    }
    let sound = fs::read_to_string(source.join(file)).unwrap();
    assert_ne!(edit(sound.clone()), sound);
    fs::write(folder.path().join(file), edit(sound)).unwrap();
    let settings = Settings { shaders: Some(folder.path().into()), ..Default::default() };
    (folder, settings)
}

/// Q8_0's blocks are looked for in the wrong places.
fn wrong_decoder() -> (TempDir, Settings) {
    faulty("quant/Q8_0.wgsl", |sound| sound.replace("unit * 34", "unit * 18"))
}

/// The device, and the parts that were tried. `fault` has the say on each.
fn admitted(cache: &Path, fault: impl Fn(&Gpu, Part) -> Verdict) -> (Result<Gpu, String>, Vec<Part>) {
    let tried = RefCell::new(Vec::new());
    let attempt = |gpu: &Gpu, part| {
        assert!(Part::ALL.into_iter().all(|other| other.is_in(gpu) == [Part::Basics, part].contains(&other)));
        tried.borrow_mut().push(part);
        fault(gpu, part)
    };
    (admit_by(&open, cache, &attempt), tried.into_inner())
}

#[test]
fn a_pass_is_remembered_until_the_driver_changes() {
    let cache = tempdir().unwrap();
    let tried = || admitted(cache.path(), |_, _| Ok(())).1;
    assert_eq!([tried(), tried()], [&Part::ALL[..], &[]]);
    let path = fs::read_dir(cache.path().join("checks")).unwrap().next().unwrap().unwrap().path();
    let good = fs::read_to_string(&path).unwrap();
    for changed in [good.replace(&GPUS[0].info().driver, "older"), good[..good.len() / 2].into()] {
        fs::write(&path, changed).unwrap();
        assert_eq!(tried(), Part::ALL);
    }
    assert!(admitted(&path, |_, _| Ok(())).0.is_ok(), "a cache that cannot be written is no reason to refuse");
}

#[test]
fn wrong_basics_refuse_the_adapter_but_not_for_good() {
    let (cache, (_shaders, settings)) = (tempdir().unwrap(), wrong_decoder());
    let refusal = admitted(cache.path(), |gpu, part| part.attempt(gpu, &settings)).0.err().unwrap();
    assert!(refusal.contains("in experts, row 0 is off by"), "{refusal}");
    assert_eq!(admitted(cache.path(), |_, _| Ok(())).1, Part::ALL);
}

#[test]
fn a_fast_path_that_fails_is_left_out_and_named() {
    let no_matrices = faulty("prompt/fragments.wgsl", |sound| sound.replace("enable f16;", "enable nonsense;"));
    for (broken, (_shaders, settings), how) in
        [(Part::Matrices, no_matrices, "nonsense"), (Part::ZeroCopy, wrong_decoder(), "in a mapped matrix")]
    {
        let cache = tempdir().unwrap();
        let attempt = |gpu: &Gpu, part: Part| if part == broken { part.attempt(gpu, &settings) } else { Ok(()) };
        for expected in [&Part::ALL[..], &[]] {
            let (gpu, tried) = admitted(cache.path(), attempt);
            let gpu = gpu.unwrap();
            assert_eq!(tried, expected);
            assert!(Part::ALL.into_iter().all(|part| part.is_in(&gpu) == (part != broken)));
            let [said] = &gpu.info().disabled[..] else { panic!("{:?}", gpu.info().disabled) };
            assert!(said.starts_with(broken.name()) && said.contains(how), "{said}");
        }
    }
}

#[test]
fn a_fast_path_that_loses_the_device_costs_only_itself() {
    let lose = |gpu: &Gpu, part| {
        if part == Part::Matrices {
            gpu.device.destroy();
        }
        Ok(gpu.wait(gpu.submit(gpu.encoder().finish())?)?)
    };
    let gpu = admitted(tempdir().unwrap().path(), lose).0.unwrap();
    assert!(gpu.zero_copy && !gpu.target.matrices.native);
}

#[test]
fn a_lack_of_memory_is_not_held_against_a_fast_path() {
    let cache = tempdir().unwrap();
    let short =
        |_: &Gpu, part| if part == Part::ZeroCopy { Err(Error::OutOfMemory(String::new()).into()) } else { Ok(()) };
    let (gpu, _) = admitted(cache.path(), short);
    assert!(!gpu.unwrap().zero_copy);
    let (gpu, tried) = admitted(cache.path(), |_, _| Ok(()));
    assert!(gpu.unwrap().zero_copy && tried == [Part::ZeroCopy]);
}

#[test]
fn the_report_names_what_failed_and_times_the_kernels() {
    let trials = [suite::DENSE_TOLERANCE, 0.0].map(|tolerance| {
        suite::trial(format!("within {tolerance}"), layers::product(Format::Q8_0, 256, 37), 1, &[&[1]], tolerance)
    });
    let (cache, groups) = (tempdir().unwrap(), vec![("products", trials.into())]);
    let open = || Ok(GPUS[0].clone());
    let report = check::check_with(&open, groups, cache.path(), Duration::MAX, &mut |_| {}).unwrap();
    let (last, others) = report.findings.split_last().unwrap();
    assert!(others.iter().all(|finding| finding.outcome == Outcome::Passed), "{report}");
    assert!(matches!(last.outcome, Outcome::Failed(_)) && !report.passed() && report.adapter.disabled.is_empty());
    let text = report.to_string();
    assert!(text.contains("1 of  2 passed\n  FAILED within 0: row 0 is off by"), "{text}");
    let has_timestamps = GPUS[0].device.features().contains(wgpu::Features::TIMESTAMP_QUERY);
    assert!(["gate/up Q4_K", "down IQ2_S", "dense Q8_0"].iter().all(|name| text.contains(name) == has_timestamps));
}
