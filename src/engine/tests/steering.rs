//! The options that shape a reply. The models are random, so what they write is the options' doing.

use serde_json::{Value, json};

use super::*;
use crate::text::ChatOptions;

/// A model whose template ends with `opening`, and whose tokenizer has the markers of tool calls.
fn with_template(opening: &str) -> Model {
    let mut fixture = granite();
    let rename = |token| match token {
        "<s>" => "<tool_call>",
        "<|user|>" => "</tool_call>",
        "<|im_start|>" => "<|tool_call|>",
        other => other,
    };
    let file = open(&fixture, None).0;
    let tokens: Vec<&str> = file.gguf.required("tokenizer.ggml.tokens").unwrap();
    let tokens: Vec<String> = tokens.into_iter().map(|token| rename(token).into()).collect();
    fixture.keys.insert("tokenizer.ggml.tokens".into(), tokens.into());
    fixture.keys.insert("tokenizer.chat_template".into(), format!("{{{{ messages[0].content }}}}{opening}").into());
    on_cpu(&fixture)
}

fn answer(model: &Model, options: &ReplyOptions) -> Summary {
    finish(model.reply(&[Message::user("Hello")], options).unwrap())
}

/// Only these letters, in random order.
fn letters(letters: &[u8], max_tokens: usize) -> ReplyOptions {
    let banned = (0..VOCABULARY as u32).filter(|&id| !letters.iter().any(|&letter| u32::from(letter) == id));
    let logit_bias = banned.map(|id| (id, f32::NEG_INFINITY)).collect();
    ReplyOptions { logit_bias, temperature: Some(1e3), ..seeded(max_tokens) }
}

fn schema() -> Value {
    let properties = json!({"unit": {"enum": ["°C", "K"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}});
    json!({"type": "object", "properties": properties, "required": ["unit", "days"], "additionalProperties": false})
}

fn assert_follows_schema(value: &Value) {
    assert!(["°C", "K"].contains(&value["unit"].as_str().unwrap()) && value["days"].as_u64().unwrap() < 10, "{value}");
}

#[test]
fn odds_are_the_softmax_of_the_logits() {
    let model = on_cpu(&granite());
    let options = ReplyOptions { log_probabilities: Some(3), ..seeded(4) };
    let reply = alone(&model, &[1, 2], &seeded(4));
    let all = logits(&model, &[&[1, 2], &reply[..3]].concat(), 8);
    let events = model.chat().generate(&[1, 2], &options).unwrap().map(Result::unwrap);
    let found =
        Vec::from_iter(events.filter_map(|event| if let Event::Token(token) = event { Some(token) } else { None }));
    assert_eq!(Vec::from_iter(found.iter().map(|token| token.id)), reply);
    for (token, row) in found.into_iter().zip(all.chunks(VOCABULARY).skip(1)) {
        let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let mut order = Vec::from_iter(0..VOCABULARY as u32);
        order.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
        let odds = token.odds.unwrap();
        assert!((odds.log_probability - (row[token.id as usize] - total)).abs() < 1e-4);
        assert_eq!(Vec::from_iter(odds.likeliest.iter().map(|&(id, _)| id)), order[..3]);
    }
}

#[test]
fn penalties_keep_tokens_from_coming_again() {
    let model = on_cpu(&granite());
    let distinct = |penalties| {
        let options = ReplyOptions { penalties, temperature: Some(0.0), ..seeded(40) };
        alone(&model, &[1], &options).into_iter().collect::<std::collections::HashSet<_>>().len()
    };
    let none = Penalties::default();
    assert!(distinct(none) < 40);
    for penalties in [
        Penalties { presence: 1e3, ..none },
        Penalties { frequency: 1e3, ..none },
        Penalties { repetition: 1e3, ..none },
    ] {
        assert_eq!(distinct(penalties), 40, "{penalties:?}");
    }
}

#[test]
fn the_answer_ends_before_the_first_stop_string() {
    let model = on_cpu(&granite());
    let whole = answer(&model, &letters(b"ab", 60)).message.content;
    assert!(whole.len() == 60 && whole.chars().all(|letter| "ab".contains(letter)));
    let stopped =
        |stop: &str| answer(&model, &ReplyOptions { stop: vec!["abc".into(), stop.into()], ..letters(b"ab", 60) });
    let stop = &whole[20..25];
    let summary = stopped(stop);
    assert_eq!((summary.reason, summary.stop.as_deref()), (EndReason::StopString, Some(stop)));
    assert_eq!(summary.message.content, whole[..whole.find(stop).unwrap()]);
    assert_eq!(stopped(&format!("{}c", &whole[55..])).message.content, whole);
}

#[test]
fn a_budget_closes_the_reasoning() {
    let model = with_template("<think>");
    for (thinking, expected) in [(Thinking::Off, 0), (Thinking::Budget(7), 7), (Thinking::Default, 60)] {
        let message = answer(&model, &ReplyOptions { thinking, ..letters(b"ab", 60) }).message;
        assert_eq!((message.reasoning.len(), message.content.is_empty()), (expected, expected == 60));
    }
}

#[test]
fn an_answer_follows_its_schema_after_any_reasoning() {
    for opening in ["", "<think>"] {
        let model = with_template(opening);
        for seed in 0..4 {
            let options =
                ReplyOptions { schema: Some(schema()), thinking: Thinking::Budget(5), seed: Some(seed), ..seeded(99) };
            let summary = answer(&model, &ReplyOptions { temperature: Some(50.0), ..options });
            assert_eq!(summary.reason, EndReason::Finished);
            assert_follows_schema(&serde_json::from_str(&summary.message.content).unwrap());
        }
        let unknown = ReplyOptions { schema: Some(json!({"type": "colour"})), ..seeded(1) };
        assert!(refusal(model.complete("a", &unknown)).starts_with("the schema cannot be followed"));
    }
}

#[test]
fn a_forced_call_is_made_in_each_format() {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    let template = ChatOptions { tools: vec![tool("time"), tool("weather")], ..ChatOptions::default() };
    let forcing = |name: &str| ReplyOptions {
        template: template.clone(),
        tool_choice: ToolChoice::Named(name.into()),
        // XML leaves the parameters free, so the model is led past them.
        logit_bias: vec![(u32::from(b'/'), 1e3)],
        ..seeded(200)
    };
    for sign in ["<|tool_call|>", "<tool_call>", "<function=", "<|channel|>"] {
        let model = with_template(&format!("{{# {sign} #}}"));
        let Summary { reason, message, .. } = answer(&model, &forcing("weather"));
        let [call] = &message.tool_calls[..] else { panic!("{sign}: {message:?}") };
        assert_eq!((reason, call.name.as_str(), message.content.as_str()), (EndReason::ToolCalls, "weather", ""));
        if sign != "<function=" {
            assert_follows_schema(&call.arguments.clone().into());
        }
        assert!(refusal(model.reply(&[Message::user("a")], &forcing("news"))).contains("not on offer"));
    }
}

#[test]
fn options_out_of_range_are_refused() {
    let model = on_cpu(&granite());
    let penalties = Penalties { repetition: 0.0, ..Penalties::default() };
    for (options, cause) in [
        (ReplyOptions { penalties, ..seeded(1) }, "repetition penalty"),
        (ReplyOptions { logit_bias: vec![(271, 1.0)], ..seeded(1) }, "token id 271"),
        (ReplyOptions { logit_bias: vec![(1, f32::NAN)], ..seeded(1) }, "must be a number"),
        (ReplyOptions { stop: vec![String::new()], ..seeded(1) }, "1 to 1024 bytes"),
        (ReplyOptions { log_probabilities: Some(21), ..seeded(1) }, "at most 20"),
        (ReplyOptions { drafting: Drafting::Fixed(8), ..seeded(1) }, "1 to 7 tokens"),
    ] {
        assert!(refusal(model.complete("a", &options)).contains(cause), "{cause}");
    }
}
