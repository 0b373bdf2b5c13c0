//! The `moebius` program, run as a user would on tiny random models.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Output, Stdio};

use moebius::models::fixtures::{Fixture, VOCABULARY};
use serde_json::Value;
use tempfile::TempDir;

/// A folder that holds one model, so that `.` names it.
struct Folder(TempDir);

impl Folder {
    fn new(fixture: &Fixture) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fixture.write(folder.path());
        Self(folder)
    }

    fn with_text() -> Self {
        Self::new(&Fixture::new("granitemoe").with_text())
    }

    fn spawn(&self, arguments: &str) -> Child {
        let mut command = Command::new(env!("CARGO_BIN_EXE_moebius"));
        command.args(arguments.split(' ')).current_dir(&self.0).env("MOEBIUS_CACHE", self.0.path().join("cache"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn output(&self, arguments: &str, input: &[u8]) -> Output {
        let mut child = self.spawn(arguments);
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap()
    }

    /// Standard output and standard error.
    fn run(&self, arguments: &str, input: &[u8]) -> (String, String) {
        succeeded(self.output(arguments, input))
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(arguments, b"").0).unwrap()
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }
}

#[track_caller]
fn succeeded(output: Output) -> (String, String) {
    let [out, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{notes}");
    (out, notes)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[test]
fn a_prompt_gets_the_same_reply_however_it_is_given() {
    let folder = Folder::with_text();
    for device in ["cpu", "gpu"] {
        let reply = |how: &str, input| folder.run(&format!("{how} --device {device} --seed 1 -n 9"), input);
        let (expected, notes) = reply("run . -p Say\n\nmore\nthings", b"");
        assert!(expected.len() > 1 && !expected.contains("tokens"), "{expected:?}");
        assert_has(&notes, "reached the token limit; prompt: 35 tokens");
        for (how, input) in [
            (". -p Say\n\nmore\nthings", &b""[..]),
            ("run .", b"Say\n\nmore\nthings\n"),
            ("-p Say .", b"\xef\xbb\xbfmore\r\nthings\r\n"),
        ] {
            let (found, notes) = reply(how, input);
            assert_eq!(found, expected, "{how}");
            assert_has(&notes, "prompt: 35 tokens");
        }
    }
}

#[test]
fn run_passes_on_its_options() {
    let folder = Folder::with_text();
    let notes = |options: &str| folder.run(&format!("--device cpu run . --temperature 0 {options}"), b"").1;
    assert_has(&notes("-n 1"), "here is a sample");
    assert_has(&notes("-n 1 -p abc --raw"), "prompt: 3 tokens");
    assert_has(&notes("-n 1 -p abc"), "prompt: 22 tokens");
    assert_has(&notes("-n 1 -p abc --system de"), "prompt: 34 tokens");
    assert_has(&notes("-p abc --raw --context 4"), "the context is full");
}

#[test]
fn a_long_prompt_is_reused_by_the_next_run_only_with_a_prompt_cache() {
    let folder = Folder::with_text();
    let run = |more: &str| folder.run(&format!("run . --device cpu --raw -n 3 --seed 1{more}"), &[b'a'; 300]);
    let (expected, _) = run(" --draft off");
    assert!(!folder.0.path().join("cache/prompts").exists());
    assert!(!run(" --prompt-cache").1.contains("reused"));
    let (reply, notes) = run(" --prompt-cache");
    assert_eq!(reply, expected);
    assert_has(&notes, "299 reused");
}

#[test]
fn an_idle_pipe_does_not_hold_up_a_prompt() {
    let folder = Folder::with_text();
    let mut child = folder.spawn("run . -p a -n 1 --device cpu");
    let _held_open = child.stdin.take();
    assert_has(&succeeded(child.wait_with_output().unwrap()).1, "Standard input is silent");
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let folder = Folder::with_text();
    for arguments in ["run . --device cpu", "tokenize ."] {
        let mut child = folder.spawn(arguments);
        drop(child.stdout.take());
        child.stdin.take().unwrap().write_all(b"text").unwrap();
        assert_eq!(succeeded(child.wait_with_output().unwrap()).1, "");
    }
}

#[test]
fn tokenize_reads_text_as_it_is_saved() {
    let folder = Folder::with_text();
    let ids = |input| folder.run("tokenize .", input);
    assert_eq!(ids(b"").0, "[]\n");
    for input in [&b"a\r\n"[..], b"\xef\xbb\xbfa\r\n", b"\xff\xfea\0\r\0\n\0"] {
        assert_eq!(ids(input), ("[97,13,10]\n".into(), String::new()));
    }
    assert_eq!(ids(b"<s>").0, "[60,115,62]\n");
    let (replaced, warning) = ids(b"a\xe9");
    assert_eq!(replaced, "[97,239,191,189]\n");
    assert_has(&warning, "not valid UTF-8");
}

#[test]
fn logits_are_the_same_file_in_windows_of_up_to_eight() {
    let folder = Folder::new(&Fixture::new("qwen3moe"));
    for device in ["cpu", "gpu"] {
        let files = [1, 3, 8].map(|window| {
            let ids = "1,2,3,4,5,6,7,8,9,10,270";
            folder.run(&format!("logits . --ids {ids} --out out --window {window} --device {device}"), b"");
            folder.read("out")
        });
        assert_eq!(files[0].len(), 11 * VOCABULARY * 4);
        assert!(files.iter().all(|file| *file == files[0]), "on the {device}");
    }
}

#[test]
fn perplexity_stops_after_the_chunks_asked_for() {
    let folder = Folder::with_text();
    fs::write(folder.0.path().join("text"), "Water flows. ".repeat(100)).unwrap();
    let (result, notes) = folder.run("perplexity . --text text --chunks 1 --device cpu", b"");
    let value = notes.strip_prefix("chunk 1 of 1: ").unwrap().trim();
    assert!(value.parse::<f64>().unwrap() > 1.0);
    assert_has(&result, &format!("perplexity {value} ± "));
}

#[test]
fn info_describes_the_model_and_the_adapter() {
    let (info, _) = Folder::new(&Fixture::new("gpt-oss")).run("info . --device gpu", b"");
    for part in ["gpt-oss", "7 a layer, 3 of them a token", "271 tokens", "F32", "subgroup", "features", "resident"] {
        assert_has(&info, part);
    }
}

#[test]
fn bench_reports_each_measurement_with_its_profile() {
    let folder = Folder::new(&Fixture::new("granitemoe"));
    for device in ["cpu", "gpu"] {
        let report =
            folder.json(&format!("bench . --prompt 3,17 --decode 2 --depth 0,9 --profile --json --device {device}"));
        let results = report["results"].as_array().unwrap();
        let named = results.iter().map(|result| format!("{} {} {}", result["test"], result["tokens"], result["depth"]));
        assert_eq!(
            Vec::from_iter(named),
            [r#""prompt" 3 0"#, r#""prompt" 17 0"#, r#""decode" 2 0"#, r#""decode" 2 9"#]
        );
        for result in results {
            let total = result["profile"].as_array().unwrap().last().unwrap();
            assert!(total["dispatches"].as_f64() > Some(2.0) && total["bytes"].as_f64() > Some(0.0), "{total}");
        }
        assert_eq!(report["gpu_memory_bytes"]["weights"].as_u64() > Some(0), device == "gpu");
    }
    let report = folder.json("bench . --prompt 0 --decode 2 --sequences 1,3 --profile --json --device gpu");
    let bytes = |row: usize| report["results"][row]["profile"].as_array().unwrap().last().unwrap()["bytes"].as_f64();
    assert!(bytes(1) > bytes(0), "three replies read more experts than one: {report}");
    let (table, _) = folder.run("bench . --prompt 0 --decode 2 --device cpu", b"");
    assert!(table.contains("\ndecode 2 ") && !table.contains("\nprompt"), "{table}");
}

#[test]
fn streamed_experts_give_the_same_reply_and_are_reported() {
    let folder = Folder::new(&Fixture::with_experts("granitemoe", 32).with_text());
    let run = |more: &str| folder.run(&format!("run . --device gpu --raw -p a -n 9 --seed 1 --draft off{more}"), b"");
    let ((expected, resident), (found, streamed)) = (run(""), run(" --expert-cache 80%"));
    assert_eq!(found, expected);
    assert!(resident.contains("weights are resident") && !resident.contains("hits"), "{resident}");
    for part in ["experts stream through a cache of", "(80 %)", "; for the reply: ", " % hits, ", " s stalled"] {
        assert_has(&streamed, part);
    }
    let report = folder.json("bench . --device gpu --prompt 0 --decode 4 -r 2 --draft off --expert-cache 80% --json");
    let experts = &report["results"][0]["experts"];
    assert_eq!(experts["hits"].as_u64().unwrap() + experts["misses"].as_u64().unwrap(), 2 * 4 * 2 * 3);
    assert!(report["gpu_memory_bytes"]["experts"].as_u64() > Some(0), "{report}");
}

#[test]
fn list_says_how_each_model_would_run() {
    let folder = Folder::new(&Fixture::with_experts("granitemoe", 32));
    let here = |flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_moebius"));
        command.arg("list").args(flags.split(' ')).env("LLAMA_CACHE", folder.0.path());
        let (list, _) = succeeded(command.env("MOEBIUS_CACHE", folder.0.path().join("cache")).output().unwrap());
        list.lines().find(|line| line.contains("granitemoe.gguf")).expect(&list).to_owned()
    };
    assert_has(&here("--device cpu"), " on the CPU ");
    assert_has(&here("--device gpu"), " resident ");
    assert_has(&here("--device gpu --expert-cache 80%"), " streamed, 80 % ");
    assert_has(&here("--device gpu --memory 1MiB"), " too large ");
}

#[test]
fn the_moe_bench_needs_only_the_ffn_tensors() {
    let mut fixture = Fixture::new("qwen4exp");
    fixture.tensors.retain(|tensor| tensor.name.contains(".ffn_"));
    let report = Folder::new(&fixture).json("bench . --moe 1,8 -r 3 --json --device gpu");
    let tokens = report["results"].as_array().unwrap().iter().map(|result| result["tokens"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(tokens), [1, 8]);
}

#[test]
fn the_default_device_is_a_hardware_gpu_or_says_that_there_is_none() {
    let (info, notes) = Folder::with_text().run("info .", b"");
    assert!(!info.contains("(software)"), "{info}");
    assert_eq!(notes.contains("No usable GPU, so running on the CPU"), info.contains("CPU ("), "{notes}");
}

#[test]
fn mistakes_get_an_error_that_names_the_cause() {
    let folder = Folder::with_text();
    let model = folder.read("granitemoe.gguf");
    fs::write(folder.0.path().join("cut"), &model[..model.len() / 2]).unwrap();
    for (arguments, status, cause) in [
        ("info missing.gguf --device cpu", 1, "missing.gguf"),
        ("info cut --device cpu", 1, "error: cut: "),
        ("info . --device no-such-adapter", 1, "no usable GPU"),
        ("run . --temperature -1", 1, "temperature must be"),
        ("run . --top-p 1.5", 1, "top-p must be between 0 and 1"),
        ("run . --prompt= --device cpu", 1, "the prompt is empty"),
        ("run . -p abcde --raw --context 4 --device cpu", 1, "5 tokens, but the context holds 4"),
        ("run . --raw --system a", 2, "cannot be used with"),
        ("-p a info .", 2, "go after the command"),
        ("logits . --ids 1,271 --out out --device cpu", 1, "token id 271 is out of range"),
        ("logits . --ids 1,x --out out", 2, "invalid value 'x'"),
        ("logits . --ids 1 --out out --window 0", 2, "--window"),
        ("logits . --ids 1 --out granitemoe.gguf --device cpu", 1, "would overwrite the model"),
        ("logits . --ids 1 --out no/out --device cpu", 1, "no/out: "),
        ("perplexity . --text missing", 1, "missing: "),
        ("bench . --moe 4097", 2, "1..=4096"),
        ("run . --device gpu --memory 1MiB", 1, "needs at least"),
        ("run . --device gpu --expert-cache 1%", 1, "the expert cache must be at least"),
        ("run . --device gpu --moce -1", 1, "bonus must be"),
        ("run . --memory lots", 2, "--memory"),
        ("run . --expert-cache half", 2, "such as 35%"),
        ("tune . --device cpu", 1, "no kernels to tune"),
    ] {
        let output = folder.output(arguments, b"");
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(status), &[][..]), "{arguments}");
        assert_has(&String::from_utf8_lossy(&output.stderr), cause);
    }
    assert!(folder.read("granitemoe.gguf") == model && !folder.0.path().join("out").exists());
}

#[test]
fn check_reports_on_the_adapter_and_spares_later_runs_their_own() {
    let folder = Folder::with_text();
    let (report, _) = folder.run("check --device gpu --seconds 0", b"");
    assert!(report.contains("\nfirst use") && report.contains("not run") && report.contains("No trial failed"));
    assert_eq!(fs::read_dir(folder.0.path().join("cache/checks")).unwrap().count(), 1);
}
