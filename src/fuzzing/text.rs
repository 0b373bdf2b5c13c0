//! Chat templates, and the markup of replies.

use std::sync::LazyLock;

use serde_json::json;

use super::Choices;
use crate::gguf::Gguf;
use crate::text::fixture::tokenizer_keys;
use crate::text::{ChatOptions, Message, ReplyEvent, Stops, Template, Tokenizer};

/// What the bytes from 128 on stand for in a reply. Those of the first line are markers.
const MARKUP: &str = "<think> </think> <tool_call> </tool_call> <|tool_call|> <|start|> <|channel|> <|message|> <|end|> \
    analysis final to=functions.f <function=f> </function> <parameter=x> </parameter> {\"name\":\"f\" ,\"arguments\": \
    {} } [ ] é \n \n\n";
/// And in a template.
const JINJA: &str = "{{ }} {%\tif\t %} {%\tfor\tm\tin\t {%\tendfor\t%} {%\tendif\t%} {%\tset\tn.x= {%\tset\tn=namespace()\t%} \
    {%\tmacro\tf(x)\t%} {%\tendmacro\t%} {%\tbreak\t%} {%\tcall\tf()\t%} {%\tendcall\t%} f( range( messages tools loop n.x m \
    |join |tojson |map( |batch( |slice( |indent( |round( |sort |int .format( .split( [::-1] ** // 99999 -1 'é' '{}'";

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let mut keys = tokenizer_keys("qwen2", &[]);
    let tokens = file(keys.clone()).required::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().join(" ");
    let tokens = tokens.replace("<s>", "<tool_call>").replace("<|user|>", "</tool_call>");
    let tokens = Vec::from_iter(tokens.replace("<|im_start|>", "<|tool_call|>").split(' ').map(str::to_owned));
    keys.push(("tokenizer.ggml.tokens", tokens.into()));
    Tokenizer::from_gguf(&file(keys)).unwrap()
});

fn file(keys: Vec<(&str, crate::gguf::Value)>) -> Gguf {
    Gguf::of_filler(keys.into_iter().map(|(key, value)| (key.into(), value)).collect(), Vec::new()).unwrap()
}

fn compile(source: &str) -> crate::Result<Template> {
    Template::from_gguf(&file(vec![("tokenizer.chat_template", source.into())]))
}

fn word(words: &str, byte: u8) -> &str {
    words.split(' ').cycle().nth(usize::from(byte % 128)).unwrap()
}

fn tools() -> Vec<serde_json::Value> {
    vec![
        json!({"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}),
    ]
}

/// Any tokens, in each family's markup.
pub fn reply(input: &[u8]) -> bool {
    static TEMPLATES: LazyLock<[Template; 5]> = LazyLock::new(|| {
        ["a", "<|tool_call|>", "<think><tool_call>", "<think><function=", "<|channel|>"].map(|it| compile(it).unwrap())
    });
    let mut choices = Choices(input);
    let prompt = TOKENIZER.encode_markup(["a", "<think>\n", "</think>"][choices.below(3)]);
    let parser = choices.of(&*TEMPLATES).reply_parser(&TOKENIZER, &prompt);
    let mut parser = parser.with_tools(if choices.below(4) > 0 { tools() } else { Vec::new() });
    let stop = *choices.of(&["é", "\n\n", "aab"]);
    let ids = choices.0.iter().flat_map(|&byte| match byte {
        // Bytes that start and continue a character.
        1..=3 => vec![[0x9f, 0xc3, 0xf0][usize::from(byte) - 1]],
        ..128 => vec![byte.into()],
        _ => TOKENIZER.encode_markup(word(MARKUP, byte)),
    });
    let events = Vec::from_iter(ids.flat_map(|id| parser.push(id)));
    let (last, message) = parser.finish();

    let (mut sum, mut stops, mut shown) = (Message::assistant(""), Stops::new(vec![stop.into()]), String::new());
    for event in events.into_iter().chain(last) {
        match event {
            ReplyEvent::ToolCall(call) => sum.tool_calls.push(call),
            ReplyEvent::Reasoning(text) | ReplyEvent::Answer(text) if text.is_empty() => panic!("an event is empty"),
            ReplyEvent::Reasoning(text) => sum.reasoning += &text,
            ReplyEvent::Answer(text) => {
                if !sum.content.contains(stop) {
                    shown += &stops.push(&text);
                }
                sum.content += &text;
            }
        }
    }
    assert_eq!(sum, message);
    assert_eq!(Some(&*(shown + &stops.finish())), message.content.split(stop).next());
    !message.content.is_empty()
}

/// Any template.
pub fn template(input: &[u8]) -> bool {
    let spell = |&byte: &u8| if byte < 128 { char::from(byte).into() } else { word(JINJA, byte).to_owned() };
    let options = ChatOptions { tools: tools(), ..Default::default() };
    let messages = [Message::user("a <|end|>"), Message::assistant("é")];
    let template = compile(&String::from_iter(input.iter().map(spell)));
    template.and_then(|template| template.encode(&TOKENIZER, &messages, &options)).is_ok()
}
