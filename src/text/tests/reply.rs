use super::{chat, ids};
use crate::text::{ChatOptions, Message, ReplyEvent};

const PLAIN: &str = "{{ messages[0].content }}";
const THINK: &str = "{{ messages[0].content }}{% if false %}<think>{% endif %}";
const THINK_OPENED: &str = "{{ messages[0].content + '<think>\n' }}";
const THINK_CLOSED: &str = "{{ messages[0].content + '<think>\n\n</think>\n\n' }}";
const HARMONY: &str = "<|channel|>{{ messages[0].content }}<|start|>assistant";

/// The reasoning and the answer, after checking that the events add up to the message.
fn parse(source: &str, reply: &[&str]) -> [String; 2] {
    let (tokenizer, template) = chat(source);
    let prompt = template.encode(&tokenizer, &[Message::user("<think>")], &ChatOptions::default()).unwrap();
    let mut parser = template.reply_parser(&tokenizer, &prompt);
    let events: Vec<_> = ids(&tokenizer, reply).into_iter().flat_map(|id| parser.push(id)).collect();
    let (last, message) = parser.finish();
    let mut streamed = Message::assistant("");
    for event in events.into_iter().chain(last) {
        match event {
            ReplyEvent::Reasoning(text) => streamed.reasoning += &text,
            ReplyEvent::Answer(text) => streamed.content += &text,
            ReplyEvent::ToolCall(call) => streamed.tool_calls.push(call),
        }
    }
    assert_eq!(streamed, message);
    [message.reasoning, message.content]
}

#[test]
fn a_plain_reply_is_all_answer() {
    assert_eq!(parse(PLAIN, &["\n", "<think>", "🙂\n", "<|end_of_text|>"]), ["", "\n<think>🙂\n"]);
}

#[test]
fn think_tags_and_their_newlines_are_removed() {
    let reply = ["<think>", "\na\n\nb\n", "</think>", "\n\n c\n", "<|im_end|>"];
    assert_eq!(parse(THINK, &reply), ["a\n\nb", " c\n"]);
    assert_eq!(parse(THINK_OPENED, &reply[1..]), ["a\n\nb", " c\n"]);
    assert_eq!(parse(THINK, &["<think>", "\n\n", "</think>", "\n\nc"]), ["", "c"]);
}

#[test]
fn only_the_template_opens_the_reasoning() {
    assert_eq!(parse(THINK_OPENED, &["cut short"]), ["cut short", ""]);
    assert_eq!(parse(THINK_CLOSED, &["c"]), ["", "c"]);
    assert_eq!(parse(THINK, &["c"]), ["", "c"]);
}

#[test]
fn quoted_tags_stay_text() {
    assert_eq!(parse(THINK, &["Use ", "<think>", " and ", "</think>"]), ["", "Use <think> and </think>"]);
    assert_eq!(parse(THINK_OPENED, &["a </think> b", "</think>", "c"]), ["a </think> b", "c"]);
}

#[test]
fn harmony_is_split_by_channel() {
    let turn = |header, text| ["<|start|>", "assistant", "<|channel|>", header, "<|message|>", text, "<|end|>"];
    let reply = [turn("analysis", "a"), turn("commentary", "b"), turn("commentary to=functions.f", "{}")];
    let reply = [&reply.concat()[2..], &turn("final", "c")[..6], &["<|return|>"]].concat();
    assert_eq!(parse(HARMONY, &reply), ["a\n\n{}", "b\n\nc"]);
    assert_eq!(parse(HARMONY, &reply[..9]), ["a", ""]);
}

#[test]
fn a_reply_cut_inside_a_character_ends_in_one_replacement() {
    let (tokenizer, template) = chat(PLAIN);
    let mut parser = template.reply_parser(&tokenizer, &[]);
    assert_eq!([0xf0, 0x9f].map(|id| parser.push(id)), [[], []]);
    assert_eq!(parser.finish().0, [ReplyEvent::Answer("\u{fffd}".into())]);
}
