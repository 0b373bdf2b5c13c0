use super::{assert_fails, file, ids, open, tokenizer_keys};
use crate::gguf::Value;
use crate::text::{Decoder, Tokenizer};

/// The words that `pre` cuts `text` into, seen through a vocabulary that would merge any run of it.
fn words(pre: &str, text: &str) -> Vec<String> {
    let mut runs: Vec<&[u8]> = (2..=text.len()).flat_map(|length| text.as_bytes().windows(length)).collect();
    runs.sort_by_key(|run| (run.len(), *run));
    runs.dedup();
    let merges: Vec<_> = runs.iter().flat_map(|run| (1..run.len()).map(|middle| run.split_at(middle))).collect();
    let tokenizer = Tokenizer::from_gguf(&open(tokenizer_keys(pre, &merges), &[])).unwrap();
    tokenizer.encode(text).iter().map(|&id| String::from_utf8(tokenizer.bytes(id).into()).unwrap()).collect()
}

fn plain() -> Tokenizer {
    Tokenizer::from_gguf(&file(&[])).unwrap()
}

#[test]
fn each_pre_tokenizer_cuts_at_its_own_places() {
    let cases: &[(&str, &[&str])] = &[
        ("gpt-2", &["x", "=", "12345", " 67"]),
        ("refact", &["x", "=", "1", "2", " ", "6"]),
        ("qwen2", &["x", "=", "1", "2", " ", "6"]),
        ("gpt-4o", &["x", "=", "123", "45", " ", "67"]),
        ("gpt-2", &["\n", "\n", "1"]),
        ("refact", &["\n\n", "1"]),
        ("starcoder", &["\n\n", "1"]),
        ("gpt-2", &["a", ".", "len", "();", "\n"]),
        ("qwen2", &["a", ".len", "();\n"]),
        ("gpt-2", &["I", "'", "M"]),
        ("qwen2", &["I", "'M", "aB"]),
        ("gpt-4o", &["get", "Name", " don't"]),
        ("qwen2", &["क", "िक", "ि"]),
        ("qwen35", &["किकि"]),
    ];
    for (pre, expected) in cases {
        assert_eq!(words(pre, &expected.concat()), *expected, "{pre}");
    }
}

#[test]
fn merges_apply_in_order_of_rank() {
    let keys = tokenizer_keys("gpt-2", &[(b"b", b"c"), (b"a", b"b"), (b" ", b"a")]);
    assert_eq!(Tokenizer::from_gguf(&open(keys, &[])).unwrap().encode("abc ab"), [97, 256, 32, 257]);
}

#[test]
fn accents_are_composed_for_qwen_unless_the_file_says_otherwise() {
    let nfc = "tokenizer.ggml.normalizer.nfc";
    for (pre, stated, composes) in
        [("qwen2", None, true), ("qwen35", None, true), ("gpt-4o", None, false), ("qwen2", Some(false), false)]
    {
        let changes = Vec::from_iter(stated.map(|stated| (nfc, Value::from(stated))));
        let tokenizer = Tokenizer::from_gguf(&open(tokenizer_keys(pre, &[]), &changes)).unwrap();
        assert_eq!(tokenizer.encode("e\u{301}") == tokenizer.encode("é"), composes, "{pre}");
    }
}

#[test]
fn markers_stay_text_but_added_words_match() {
    let tokenizer = plain();
    let text = "<|end_of_text|></think>[PAD]";
    assert_eq!(tokenizer.encode(text), text.bytes().map(u32::from).collect::<Vec<_>>());
    assert_eq!(tokenizer.encode("amoebiusb"), [97, tokenizer.len() as u32 - 2, 98]);
}

#[test]
fn raw_prompts_get_bos_only_on_request() {
    assert_eq!(plain().encode_prompt("a"), [97]);
    let tokenizer = Tokenizer::from_gguf(&file(&[("tokenizer.ggml.add_bos_token", true.into())])).unwrap();
    assert_eq!(tokenizer.encode_prompt("a"), ids(&tokenizer, &["<s>", "a"]));
    assert_eq!(tokenizer.encode("a"), [97]);
}

#[test]
fn generation_ends_at_keys_and_markers_but_never_at_harmonys_end() {
    let end = ids(&plain(), &["<|end|>"])[0];
    let keys = [("tokenizer.ggml.eot_token_id", end.into()), ("tokenizer.ggml.eom_token_id", 33u32.into())];
    let tokenizer = Tokenizer::from_gguf(&file(&keys)).unwrap();
    let ends: Vec<_> = (0..1000).filter(|&id| tokenizer.is_end(id)).collect();
    assert_eq!(ends, ids(&tokenizer, &["!", "<|end_of_text|>", "<|im_end|>", "<|return|>", "<|call|>"]));
}

#[test]
fn unusable_tokenizers_are_refused_with_the_cause() {
    assert_fails(Tokenizer::from_gguf(&open(Vec::new(), &[])), "has no tokenizer");
    let merges = |merge: &str| Value::from(vec![merge.to_owned()]);
    for (key, value, cause) in [
        ("tokenizer.ggml.model", "none".into(), "has no tokenizer"),
        ("tokenizer.ggml.model", "llama".into(), "`llama` is not supported"),
        ("tokenizer.ggml.pre", "tekken".into(), "`tekken` is not supported"),
        ("tokenizer.ggml.normalizer.lowercase", true.into(), "lowercase"),
        ("tokenizer.ggml.token_type", vec![1i32].into(), "but 1 token types"),
        ("tokenizer.ggml.merges", merges("ab"), "not a pair"),
        ("tokenizer.ggml.merges", merges("a b"), "`ab`"),
        ("tokenizer.ggml.eos_token_id", 9999u32.into(), "is 9999"),
    ] {
        assert_fails(Tokenizer::from_gguf(&file(&[(key, value)])), cause);
    }
}

#[test]
fn the_decoder_holds_a_character_until_it_is_whole() {
    let tokenizer = plain();
    let mut decoder = Decoder::new(&tokenizer);
    let padding = tokenizer.len() as u32 - 1;
    let pieces = [0xf0, 0x9f, u32::MAX, 0x99, padding, 0x82, 0xff, 0xe2, 0x61, 0xe2].map(|id| decoder.push(id));
    assert_eq!(pieces, ["", "", "", "", "", "🙂", "\u{fffd}", "", "\u{fffd}a", ""]);
    assert_eq!(decoder.finish(), "\u{fffd}");
}

#[test]
fn streaming_any_bytes_equals_decoding_them_at_once() {
    let (tokenizer, mut random) = (plain(), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let bytes = Vec::from_iter((0..8).map(|_| *random.choice(b"a\x80\x9f\xa0\xc3\xe0\xed\xf0\xf4\xff").unwrap()));
        let mut decoder = Decoder::new(&tokenizer);
        let streamed: String = bytes.iter().map(|&byte| decoder.push(byte.into())).collect();
        assert_eq!(streamed + &decoder.finish(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn any_text_survives_a_round_trip() {
    let mut random = fastrand::Rng::with_seed(2);
    for pre in ["gpt-2", "refact", "gpt-4o"] {
        let tokenizer = Tokenizer::from_gguf(&open(tokenizer_keys(pre, &[(b" ", b" ")]), &[])).unwrap();
        for _ in 0..200 {
            let text: String = (0..40).map(|i| random.char(..=[' ', '\u{2ff}', char::MAX][i % 3])).collect();
            let bytes: Vec<u8> = tokenizer.encode(&text).iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect();
            assert_eq!(bytes, text.as_bytes());
        }
    }
}
