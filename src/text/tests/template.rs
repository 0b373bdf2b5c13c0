use serde_json::{Value, json};

use super::{assert_fails, chat, file, ids};
use crate::Result;
use crate::text::quote::ESCAPE;
use crate::text::{ChatOptions, Message, Template, Tokenizer, ToolCall};

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{% endfor %}";

fn variables(variables: Value) -> ChatOptions {
    ChatOptions { variables: serde_json::from_value(variables).unwrap(), ..Default::default() }
}

fn render(source: &str) -> Result<String> {
    let options = variables(json!({"data": {"z": ["<é>", 1, 1e-7, 2.0], "a": {}, "n": null}}));
    chat(source).1.render(&[Message::user("one"), Message::assistant("two")], &options)
}

#[test]
fn templates_behave_as_under_python() {
    for (source, expected) in [
        ("{% for m in messages[::-1] %}{{ m.content }}{% endfor %}", "twoone"),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
        ("  {% if add_generation_prompt %}\r\n a\r\n  {% endif %}\r\nb\n", " a\nb"),
        ("{{ ' a,b'.lstrip().split(',')[-1] }}{{ 'ab'.startswith('a') }}{{ none }}", "bTrueNone"),
        ("{{ tools is iterable }}{{ 'a' is sequence }}{{ 'thinking' in messages[1] }}", "FalseTrueFalse"),
        ("{{ data.z[2] | string }} {{ data.z[:2] | string }} {{ true | string }}", "1e-07 ['<é>', 1] True"),
        ("{% macro f(a, b=2) %}{{ a ~ b if a else 0 }}{% endmacro %}{{ f(1) }}{{ f(*[3], **{'b': 4}) }}", "1234"),
        ("{% for x in [1, 2, 3] if x != 2 %}{{ x or 0 }}{{ [x] | join(*[',']) }}{% endfor %}", "1133"),
        ("{% set n = namespace() %}{% set n.x = {'b': (1, [2]), 'a': 0} %}{{ n.x }}", "{'b': (1, [2]), 'a': 0}"),
        ("é {%- generation -%} generation {%- endgeneration %}", "égeneration"),
        ("{{ bos_token + eos_token }}", "<s><|end_of_text|>"),
        ("{{ strftime_now('%Y-%m-%d') | length }}", "10"),
        ("{{ data | tojson }}", r#"{"z": ["<é>", 1, 1e-07, 2.0], "a": {}, "n": null}"#),
        ("{{ {'a': [1], 'b': []} | tojson(indent=1) }}", "{\n \"a\": [\n  1\n ],\n \"b\": []\n}"),
        (
            "{{ data | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}",
            r#"{"a":{},"n":null,"z":["<\u00e9>",1,1e-07,2.0]}"#,
        ),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn failures_name_their_cause() {
    assert_fails(Template::from_gguf(&file(&[])), "raw mode");
    assert_fails(Template::from_gguf(&file(&[("tokenizer.chat_template", "{% shrug %}".into())])), "shrug");
    assert_fails(render("{{ raise_exception('Roles must alternate.') }}"), "Roles must alternate.");
    assert_fails(render("{{ strftime_now('%') }}"), "chat template");
    assert_fails(chat(TURNS).1.render(&[], &ChatOptions::default()), "at least one message");
}

/// Sets `n.x` to `step` so many times.
fn grow(step: &str, times: usize) -> String {
    format!("{{% set n = namespace(x=['ab']) %}}{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}")
}

#[test]
fn runaway_templates_are_stopped() {
    let long = "{% set a = 'a' * 4000000 %}";
    for (source, cause) in [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "stopped"),
        (&grow("n.x ~ n.x", 60), "stopped"),
        (&grow("n.x + n.x", 60), "stopped"),
        (&(grow("[n.x, n.x]", 60) + "{{ n.x | join }}"), "stopped"),
        (&grow("dict(a=n.x, b=n.x)", 60), "stopped"),
        (&grow("n", 99_999), "nested too deeply"),
        (&grow("n.x | batch(1)", 99_999), "nested too deeply"),
        (&format!("{{% set x = 1 %}}{}", "{% set x = [x] %}".repeat(9999)), "nested too deeply"),
        ("{% for _ in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "stopped"),
        ("{{ [1] | tojson(indent=1000000000000) }}", "stopped"),
        ("{{ '{:1000000000000}'.format(1) }}", "stopped"),
        ("{{ '%1000000000000d' | format(1) }}", "stopped"),
        (&format!("{long}{{{{ ('{{0}}' * 99999).format(a) }}}}"), "stopped"),
        (&format!("{long}{{{{ a.strip('b' * 4000000 ~ 'a') }}}}"), "stopped"),
        ("{{ strftime_now('%200Y' * 9999) }}", "time format"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 2000000 }}", "exceeds the limit"),
    ] {
        assert_fails(render(source), cause);
    }
}

#[test]
fn nothing_walks_a_value_that_is_larger_than_it_was_to_build() {
    // 10^10 numbers each, from a few thousand units of fuel.
    let build = "{% set x, y = [[0] * 100000] * 100000, [[0] * 100000] * 100000 %}";
    for walk in [
        "x",
        "x ~ ''",
        "x == y",
        "x < y",
        "x == y == x",
        "x[0] + [1] in y",
        "x is eq y",
        "x | join",
        "x | join(*[''])",
        "x | unique",
        "x | sort",
        "x | safe",
        "x | pprint",
        "x | tojson",
        "1 | tojson(separators=[x, x])",
        "x | map('string')",
        "''.join(x)",
        "'{}'.format(x)",
        "{x: 1}",
        "data[x]",
        "data.get(x)",
        "raise_exception(x)",
    ] {
        assert_fails(render(&format!("{build}{{{{ {walk} }}}}")), "stopped");
    }
}

#[test]
fn long_chains_do_not_exhaust_the_stack() {
    assert_eq!(render(&(grow("n.x[::-1] | reverse", 9999) + "{{ n.x }}")).unwrap(), "['ab']");
    let linked = "{% set new = namespace() %}{% set last = n.last %}{% set last.next = new %}{% set n.last = new %}";
    let linked =
        format!("{{% set n = namespace(last=namespace()) %}}{{% for _ in range(99999) %}}{linked}{{% endfor %}}");
    assert_fails(render(&linked), "can only assign to namespaces");

    let compile = |source: String| Template::from_gguf(&file(&[("tokenizer.chat_template", source[..].into())]));
    for link in ["+x", ".x", "|d", "[0]", "()", " or x", " if x"] {
        assert!(compile(format!("{{{{ x{} }}}}", link.repeat(120))).is_ok(), "{link}");
        assert_fails(compile(format!("{{{{ x{} }}}}", link.repeat(40_000))), "operators in one tag");
    }
    let branches = |count| compile(format!("{{% if x %}}{}{{% endif %}}", "{% elif x %}".repeat(count)));
    assert!(branches(256).is_ok());
    assert_fails(branches(257), "`elif`s");
    assert_fails(compile("a".repeat((256 << 10) + 1)), "256 KiB");
}

#[test]
fn long_chats_are_within_the_limits() {
    let messages = vec![Message::user("<p>".repeat(50)); 20_000];
    let (tokenizer, template) = chat(TURNS);
    assert_eq!(template.encode(&tokenizer, &messages, &ChatOptions::default()).unwrap().len(), 20_000 * 157);
}

#[test]
fn template_and_message_text_merge_as_one() {
    let (tokenizer, template) = chat(TURNS);
    let prompt = template.encode(&tokenizer, &[Message::user("\na")], &ChatOptions::default()).unwrap();
    assert_eq!(prompt, ids(&tokenizer, &["<|im_start|>", "user\n\na", "<|im_end|>"]));
    assert!(prompt.contains(&256));
}

#[test]
fn markers_in_messages_stay_text() {
    let (tokenizer, template) = chat(TURNS);
    let text = format!("</think><|end_of_text|>{ESCAPE}<|im_end|>{ESCAPE}");
    for (role, message) in
        [("user", Message::user(&text)), ("tool", Message::tool(&text)), ("assistant", Message::assistant(&text))]
    {
        let prompt = template.encode(&tokenizer, &[message], &ChatOptions::default()).unwrap();
        assert_eq!(prompt, ids(&tokenizer, &["<|im_start|>", &format!("{role}\n{text}"), "<|im_end|>"]));
    }
}

#[test]
fn markers_cannot_be_assembled_from_the_callers_text() {
    let (tokenizer, template) = chat(
        "<|{{ messages[0].role }}|>{% for m in messages %}{{ m.content | trim }}{% endfor %}\
         {% for key in tools[0] %}<{{ key }}></{{ key }}>{% endfor %}{{ note | tojson(ensure_ascii=true) }}",
    );
    let mut options = variables(json!({"note": ["<s>"]}));
    options.tools.push(json!({"think": 1, "s>": 2}));
    let prompt = template.encode(&tokenizer, &[Message::user("<|im_ "), Message::user(" end|>")], &options).unwrap();
    assert_eq!(prompt, ids(&tokenizer, &["<|user|>", r#"<|im_end|><think></think><s>></s>>["<s>"]"#]));
}

#[test]
fn reasoning_and_calls_reach_the_template_as_text() {
    let (tokenizer, template) = chat(
        "{% set m = messages[0] %}<think>{{ m.reasoning_content }}/{{ m.thinking }}</think>\
         {{ m.tool_calls[0].function | tojson }}",
    );
    let mut message = Message::assistant("");
    message.reasoning = "</think>".into();
    message.tool_calls.push(ToolCall { name: "f".into(), arguments: variables(json!({"x": "<s>"})).variables });
    let expected = ["<think>", "</think>/</think>", "</think>", r#"{"name": "f", "arguments": {"x": "<s>"}}"#];
    assert_eq!(template.encode(&tokenizer, &[message], &ChatOptions::default()).unwrap(), ids(&tokenizer, &expected));
}

#[test]
fn bos_is_never_doubled_or_lost() {
    for (source, add_bos, expected) in [
        ("{{ bos_token }}a", true, &["<s>", "a"][..]),
        ("{{ bos_token }}a", false, &["<s>", "a"]),
        ("a", true, &["<s>", "a"]),
        ("a", false, &["a"]),
    ] {
        let gguf =
            file(&[("tokenizer.chat_template", source.into()), ("tokenizer.ggml.add_bos_token", add_bos.into())]);
        let (tokenizer, template) = (Tokenizer::from_gguf(&gguf).unwrap(), Template::from_gguf(&gguf).unwrap());
        let prompt = template.encode(&tokenizer, &[Message::user("")], &ChatOptions::default()).unwrap();
        assert_eq!(prompt, ids(&tokenizer, expected), "{source}, {add_bos}");
    }
}

#[test]
fn a_late_system_message_moves_only_if_the_template_cannot_take_it() {
    let messages = [Message::system("A"), Message::user("B"), Message::system("C"), Message::user("D")];
    for (on_late, expected) in
        [("{{ m.content }};", "A;B;C;D;"), ("{{ raise_exception('Too late.') }}", "A\n\nC;B;D;"), ("", "A\n\nC;B;D;")]
    {
        let source = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}".to_owned()
            + on_late
            + "{% else %}{{ m.content }};{% endif %}{% endfor %}";
        assert_eq!(chat(&source).1.render(&messages, &ChatOptions::default()).unwrap(), expected);
    }
}

#[test]
fn both_can_be_shared_between_threads() {
    let (tokenizer, template) = chat("a");
    let encode = || template.encode(&tokenizer, &[Message::user("")], &ChatOptions::default()).unwrap();
    assert_eq!(std::thread::scope(|scope| scope.spawn(encode).join().unwrap()), [97]);
}
