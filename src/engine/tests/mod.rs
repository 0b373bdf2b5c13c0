mod disk;
mod drafts;
mod lent;
mod memory;
mod scheduling;
mod state;
mod steering;

use super::bench::{Bench, Method, MoeStack};
use super::*;
use crate::gguf::Tensor;
use crate::models::fixtures::{CONTEXT, Fixture, VOCABULARY};
use crate::quant::Format;
use crate::{Error, Message, Result};

const DEVICES: [DeviceChoice; 2] = [DeviceChoice::Cpu, DeviceChoice::Gpu];
/// One that can rewind, one with a sliding window, and a recurrent one whose input depends on the sampled ids.
const KINDS: [&str; 3] = ["granitemoe", "gpt-oss", "qwen4exp"];

fn open(fixture: &Fixture, context: Option<usize>) -> (ModelFile, LoadOptions) {
    let folder = tempfile::tempdir().unwrap();
    let options = LoadOptions { cache: folder.path().into(), context, ..LoadOptions::default() };
    (ModelFile::open(fixture.write(folder.path()).to_str(), &options, &mut |_| {}).unwrap(), options)
}

/// A cache beside the test program, so that the tests share one check of the adapter.
fn lasting_cache() -> LoadOptions {
    LoadOptions { cache: std::env::current_exe().unwrap().with_file_name("moebius-cache"), ..LoadOptions::default() }
}

fn opened(device: &DeviceChoice) -> Device {
    Device::open(device, &lasting_cache()).unwrap()
}

fn load(fixture: &Fixture, device: &DeviceChoice, context: Option<usize>) -> Result<Model> {
    let (file, options) = open(fixture, context);
    Model::load(file, &opened(device), &options, &mut |_| {})
}

fn on_cpu(fixture: &Fixture) -> Model {
    load(fixture, &DeviceChoice::Cpu, None).unwrap()
}

fn granite() -> Fixture {
    Fixture::new("granitemoe").with_text()
}

fn ids(count: usize, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..VOCABULARY as u32)).collect()
}

fn seeded(max_tokens: usize) -> ReplyOptions {
    ReplyOptions { max_tokens: Some(max_tokens), seed: Some(1), ..ReplyOptions::default() }
}

fn sampled(event: Result<Event>) -> Option<u32> {
    if let Event::Token(token) = event.unwrap() { Some(token.id) } else { None }
}

fn tokens(reply: Reply) -> (Vec<u32>, Counts) {
    let mut events: Vec<_> = reply.collect();
    let Event::End(summary) = events.pop().unwrap().unwrap() else { panic!("the last event is not the end") };
    (events.into_iter().filter_map(sampled).collect(), summary.counts)
}

fn generate(chat: &mut Chat, prompt: &[u32], options: &ReplyOptions) -> (Vec<u32>, Counts) {
    tokens(chat.generate(prompt, options).unwrap())
}

/// With no drafts, and nothing from earlier prompts.
fn alone(model: &Model, prompt: &[u32], options: &ReplyOptions) -> Vec<u32> {
    generate(&mut model.chat(), prompt, &ReplyOptions { reuse: false, drafting: Drafting::Off, ..options.clone() }).0
}

fn logits(model: &Model, ids: &[u32], window: usize) -> Vec<f32> {
    model.logits(ids, window).unwrap().flat_map(Result::unwrap).collect()
}

/// Reads a reply to its end, and checks that the events add up to its message.
fn finish(reply: Reply) -> Summary {
    let mut events = reply.collect::<Result<Vec<_>>>().unwrap();
    let Some(Event::End(summary)) = events.pop() else { panic!("the last event is not the end") };
    let text = events.iter().map(|event| if let Event::Text(text) = event { text.as_str() } else { "" });
    assert_eq!(String::from_iter(text), summary.message.content);
    summary
}

fn refusal<T>(result: Result<T>) -> String {
    result.err().expect("an error").to_string()
}

#[test]
fn greedy_tokens_are_the_maxima_of_the_logits() {
    for device in DEVICES {
        for kind in KINDS {
            let model = load(&Fixture::new(kind), &device, None).unwrap();
            for length in [1, 8, 9, 25] {
                let prompt = ids(length, 1);
                let reply = alone(&model, &prompt, &ReplyOptions { temperature: Some(0.0), ..seeded(4) });
                let all = logits(&model, &[&prompt[..], &reply[..3]].concat(), 1);
                let best = |row: &[f32]| (0..VOCABULARY).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
                let expected: Vec<u32> = all.chunks(VOCABULARY).skip(length - 1).map(best).collect();
                assert_eq!(reply, expected, "{kind} on {device:?}, after {length} tokens");
            }
        }
    }
}

#[test]
fn a_model_may_be_dropped_unused_at_work_or_idle() {
    for events in [None, Some(0), Some(3), Some(usize::MAX)] {
        let model = load(&granite(), &DeviceChoice::Gpu, None).unwrap();
        let (mut reply, other) = (events.map(|_| model.chat().generate(&[1], &seeded(9)).unwrap()), model.clone());
        drop(model);
        assert!(reply.iter_mut().flatten().take(events.unwrap_or(0)).all(|event| event.is_ok()));
        // The last handle waits for the model's thread, so a hang would show here.
        drop((other, reply));
    }
}

#[test]
fn a_reply_says_why_it_ended() {
    let model = load(&granite(), &DeviceChoice::Cpu, Some(400)).unwrap();
    let mut chat = model.chat();
    let greedy = |max_tokens| ReplyOptions { max_tokens, temperature: Some(0.0), ..ReplyOptions::default() };
    let mut end = |text: &str, options: &ReplyOptions| {
        let summary = finish(chat.complete(text, options).unwrap());
        (summary.reason, summary.counts.generated)
    };
    assert_eq!(end("Hello", &greedy(Some(0))), (EndReason::MaxTokens, 0));
    assert_eq!(end("Hello", &greedy(Some(2))), (EndReason::MaxTokens, 2));
    assert_eq!(end(&"a".repeat(398), &greedy(None)), (EndReason::ContextFull, 3));
    assert_eq!(end(&"a".repeat(400), &greedy(Some(9))), (EndReason::ContextFull, 1));

    let uniform = ReplyOptions { temperature: Some(1e6), top_k: Some(0), top_p: Some(1.0), ..seeded(390) };
    let (reason, generated) = end("Hello", &uniform);
    let (ids, _) = tokens(chat.complete("Hello", &uniform).unwrap());
    assert_eq!((reason, generated), (EndReason::Finished, ids.len()));
    assert!(model.file().tokenizer().unwrap().is_end(ids[generated - 1]));

    let pause = model.pause();
    let mut reply = chat.complete("b", &uniform).unwrap();
    reply.stop();
    drop(pause);
    assert_eq!(finish(reply).reason, EndReason::Stopped);
}

#[test]
fn the_next_turn_of_a_conversation_reuses_the_first() {
    let mut chat = on_cpu(&granite()).chat();
    let mut messages = vec![Message::system("Be brief."), Message::user("Hello")];
    let first = finish(chat.reply(&messages, &seeded(5)).unwrap());
    messages.extend([first.message, Message::user("Go on")]);
    let second = finish(chat.reply(&messages, &seeded(5)).unwrap());
    assert!(second.counts.reused >= first.counts.prompt);
}

#[test]
fn sampling_comes_from_the_caller_then_the_file_then_the_defaults() {
    let mut fixture = granite();
    fixture.keys.insert("general.sampling.temp".into(), 1.5f32.into());
    fixture.keys.insert("general.sampling.top_k".into(), (-1).into());
    fixture.keys.insert("general.sampling.min_p".into(), 2f32.into());
    let gguf = open(&fixture, None).0.gguf;
    let sampling = ReplyOptions { min_p: Some(0.25), ..seeded(1) }.sampling(&gguf).unwrap();
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p), (1.5, 0, 0.95, 0.25));
    assert!(refusal(seeded(1).sampling(&gguf)).ends_with("general.sampling, min-p must be between 0 and 1, but is 2"));
}

#[test]
fn the_seed_decides_the_text() {
    let model = on_cpu(&granite());
    let text = |seed| alone(&model, &[1], &ReplyOptions { seed, temperature: Some(100.0), ..seeded(12) });
    assert_eq!(text(Some(1)), text(Some(1)));
    assert_ne!(text(Some(1)), text(Some(2)));
    assert_ne!(text(None), text(None));
}

#[test]
fn bad_input_is_refused_and_costs_the_chat_nothing() {
    let model = load(&granite(), &DeviceChoice::Cpu, Some(16)).unwrap();
    let mut chat = model.chat();
    generate(&mut chat, &[1, 2, 3], &seeded(1));
    let fine = seeded(1);
    assert_eq!(refusal(chat.generate(&[], &fine)), "the prompt is empty");
    assert_eq!(refusal(chat.complete("", &fine)), "the prompt is empty");
    assert_eq!(refusal(chat.reply(&[Message::user("")], &fine)), "the prompt is empty");
    assert_eq!(refusal(chat.generate(&[0, 271], &fine)), "token id 271 is out of range: the model has 271 tokens");
    assert_eq!(refusal(chat.generate(&[0; 17], &fine)), "the input has 17 tokens, but the context holds 16");
    for bad in [-1.0, f32::NAN, f32::INFINITY] {
        for (name, options) in [
            ("temperature", ReplyOptions { temperature: Some(bad), ..seeded(1) }),
            ("top-p", ReplyOptions { top_p: Some(bad), ..seeded(1) }),
            ("min-p", ReplyOptions { min_p: Some(bad), ..seeded(1) }),
        ] {
            assert!(refusal(chat.generate(&[0], &options)).starts_with(name));
        }
    }
    assert_eq!(generate(&mut chat, &[1, 2, 3, 4], &fine).1.reused, 3);
    assert_eq!(refusal(model.logits(&[1], 0)), "a window needs at least one token");
    for context in [0, CONTEXT + 1] {
        assert!(refusal(load(&granite(), &DeviceChoice::Cpu, Some(context))).contains("must be 1 to 4096 tokens"));
    }
    let mut without_text = on_cpu(&Fixture::new("granitemoe")).chat();
    assert!(refusal(without_text.complete("a", &fine)).contains("has no tokenizer"));
}

#[test]
fn output_that_is_not_finite_fails_only_its_request() {
    const POISONED: u32 = 9;
    let mut fixture = Fixture::new("qwen3moe");
    let table = fixture.tensors.iter_mut().find(|tensor| tensor.name == "token_embd.weight").unwrap();
    let [width, rows, ..] = table.shape;
    let weight = |index: usize| if index / width == POISONED as usize { f32::NAN } else { (index as f32).sin() };
    let bytes = (0..width * rows).map(weight).flat_map(f32::to_le_bytes).collect();
    *table = Tensor::from_bytes(&table.name, table.shape, Format::F32, bytes);

    for device in DEVICES {
        let model = load(&fixture, &device, None).unwrap();
        let expected = alone(&model, &[1, 2, 3], &seeded(2));
        let mut chat = model.chat();
        let steps: Vec<_> = chat.generate(&[1, 2, POISONED], &seeded(5)).unwrap().collect();
        assert!(matches!(steps[..], [Ok(Event::Progress(_)), Err(Error::NotFinite(2))]), "{steps:?} on {device:?}");
        assert_eq!(generate(&mut chat, &[1, 2, 3], &seeded(2)).0, expected);
        let windows: Vec<_> = model.logits(&[1, POISONED, 2], 1).unwrap().collect();
        assert!(matches!(windows[..], [Ok(_), Err(Error::NotFinite(1))]), "on {device:?}");
    }
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk_after_a_bos_token() {
    let mut fixture = granite();
    fixture.keys.insert("tokenizer.ggml.add_bos_token".into(), true.into());
    let model = on_cpu(&fixture);
    let text = "A canal lock lifts a boat from one level to another. ".repeat(20);
    let ids = model.file().tokenizer().unwrap().encode_prompt(&text);
    let mut loss = 0.0;
    for chunk in ids.chunks_exact(512) {
        let all = logits(&model, &[&ids[..1], &chunk[1..]].concat(), 8);
        for (row, &next) in all.chunks(VOCABULARY).zip(&chunk[1..]).skip(256) {
            let odds = |logit: &f32| f64::from(*logit).exp();
            loss -= (odds(&row[next as usize]) / row.iter().map(odds).sum::<f64>()).ln();
        }
    }
    let found = model.perplexity(&text).unwrap().last().unwrap().unwrap();
    assert_eq!((found.chunks, found.all_chunks), (2, 2));
    assert!((found.value.ln() - loss / 510.0).abs() < 1e-6, "{found:?}");
    assert_eq!(refusal(model.perplexity("abc")), "the text has 4 tokens, but perplexity needs 512");
}

#[test]
fn the_bench_refuses_what_it_cannot_measure() {
    let method = Method { repetitions: 3, profile: false };
    let model = load(&Fixture::new("qwen35moe"), &DeviceChoice::Cpu, Some(32)).unwrap();
    let mut bench = Bench::new(&model, &ReplyOptions::default()).unwrap();
    assert!(matches!(bench.prompt(usize::MAX, method), Err(Error::ContextOverflow { .. })));
    assert!(bench.decode(32, 0, 1, method).is_ok() && bench.decode(6, 26, 3, method).is_ok());
    assert!(matches!(bench.decode(7, 26, 1, method), Err(Error::ContextOverflow { tokens: 33, context: 32 })));
    assert!(refusal(bench.decode(1, 0, 9, method)).contains("1 to 8 sequences"));
    assert!(refusal(bench.prompt(1, Method { repetitions: 0, ..method })).contains("at least one repetition"));

    let (file, options) = open(&granite(), None);
    let mut stack = MoeStack::load(&file, model.device(), &options, &mut |_| {}).unwrap();
    assert_eq!(refusal(stack.time(129, method)), "a window holds 1 to 128 tokens, not 129");
}
