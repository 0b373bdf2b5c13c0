use serde_json::{Value, json};

use super::{file, ids};
use crate::text::{ReplyEvent, Stops, Template, Tokenizer};

/// The reasoning, the answer and the calls of a reply, in a template that contains `signs`.
fn parse(signs: &str, prompt: &[&str], reply: &[&str]) -> Value {
    let rename = |token: &str| match token {
        "<s>" => "<tool_call>".to_owned(),
        "<|user|>" => "</tool_call>".into(),
        "<|im_start|>" => "<|tool_call|>".into(),
        other => other.into(),
    };
    let tokens =
        Vec::from_iter(file(&[]).required::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().into_iter().map(rename));
    let gguf = file(&[("tokenizer.ggml.tokens", tokens.into()), ("tokenizer.chat_template", signs.into())]);
    let (tokenizer, template) = (Tokenizer::from_gguf(&gguf).unwrap(), Template::from_gguf(&gguf).unwrap());
    let properties = json!({"code": {"type": "string"}, "count": {"type": "integer"}, "dry": {"type": "boolean"}});
    let tools = vec![json!({"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}})];
    let mut parser = template.reply_parser(&tokenizer, &ids(&tokenizer, prompt)).with_tools(tools);
    let events = Vec::from_iter(ids(&tokenizer, reply).into_iter().flat_map(|id| parser.push(id)));
    let (last, message) = parser.finish();
    let streamed = events.into_iter().chain(last).filter(|event| matches!(event, ReplyEvent::ToolCall(_)));
    assert!(streamed.eq(message.tool_calls.iter().cloned().map(ReplyEvent::ToolCall)));
    let calls = Vec::from_iter(message.tool_calls.into_iter().map(|call| json!([call.name, call.arguments])));
    json!([message.reasoning, message.content, calls])
}

#[test]
fn granite_lists_its_calls() {
    let list = r#"[{"name": "f", "arguments": {"count": 1}}, {"name": "g", "arguments": "{}"}]"#;
    let expected = json!(["", "", [["f", {"count": 1}], ["g", {}]]]);
    assert_eq!(parse("<|tool_call|>", &[], &["<|tool_call|>", list, "<|end_of_text|>"]), expected);
}

#[test]
fn qwen_may_call_twice_without_closing_its_reasoning() {
    let call =
        ["<tool_call>", "\n{\"name\": \"f\", \"arguments\": {\"code\": \"</tool_call>\"}}\n", "</tool_call>", "\n"];
    let one = json!(["f", {"code": "</tool_call>"}]);
    let reply = [&["\nHm.\n"], &call[..], &call].concat();
    assert_eq!(parse("<think><tool_call>", &["<think>"], &reply), json!(["Hm.", "", [one, one]]));
    assert_eq!(parse("<tool_call>", &[], &[&["Wait.\n\n"], &call[..]].concat()), json!(["", "Wait.", [one]]));
}

#[test]
fn xml_values_take_their_declared_type_or_stay_text() {
    let arguments = |pairs: &[(&str, &str)]| {
        let body =
            String::from_iter(pairs.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")));
        let text = format!("\n<function=f>\n{body}</function>\n");
        parse("<function=", &[], &["<tool_call>", &text, "</tool_call>"])[2][0][1].take()
    };
    assert_eq!(
        arguments(&[("code", "12"), ("count", "12"), ("dry", "True")]),
        json!({"code": "12", "count": 12, "dry": true})
    );
    let code = "  if a < b && c > d { \"</parameter>\" }\n";
    assert_eq!(arguments(&[("code", code), ("count", "many")]), json!({"code": code, "count": "many"}));
    assert_eq!(arguments(&[]), json!({}));
}

#[test]
fn harmony_names_the_tool_after_the_role_or_the_channel() {
    let thought = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>"];
    for (role, channel) in [("assistant", "commentary to=functions.f json"), ("assistant to=functions.f", "commentary")]
    {
        let reply =
            [&thought[..], &[role, "<|channel|>", channel, "<|message|>", "{\"count\": 1}", "<|call|>"]].concat();
        assert_eq!(parse("<|channel|>", &[], &reply), json!(["Hm.", "", [["f", {"count": 1}]]]));
    }
}

#[test]
fn a_call_that_is_cut_short_becomes_text() {
    assert_eq!(parse("<tool_call>", &[], &["<tool_call>", "{\"name\": "]), json!(["", "{\"name\": ", []]));
}

#[test]
fn stop_strings_do_not_depend_on_the_borders_of_tokens() {
    let text = "Ça va?\nOui ##";
    for (stops, expected) in [(&["\n"][..], "Ça va?"), (&["va?\nO", "?"], "Ça va"), (&["###", "Çb"], text)] {
        for (border, _) in text.char_indices() {
            let mut filter = Stops::new(stops.iter().map(|&stop| stop.into()).collect());
            assert_eq!(filter.push(&text[..border]) + &filter.push(&text[border..]) + &filter.finish(), expected);
        }
    }
}
