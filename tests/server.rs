//! `moebius serve` on loopback, with tiny random models.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use moebius::gguf::FromValue;
use moebius::models::fixtures::{CONTEXT, Fixture};
use serde_json::{Value, json};
use tempfile::TempDir;

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const TEXT: &str = "/v1/completions";
const PLAIN: &str = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>";
/// Refuses every chat, with what it was given as the reason.
const MIRROR: &str = "{{ raise_exception('@@' ~ ([messages, tools] | tojson) ~ '@@') }}";

/// Two of the fixture's tokens are respelled, so that a bias can make it call tools.
const CALL_TOKENS: [(usize, &str); 2] =
    [(260, "<|tool_call|>"), (269, r#"[{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]"#)];

struct Server {
    process: Child,
    address: String,
    _folder: TempDir,
}

fn spawn(template: &str, flags: &str) -> (Child, TempDir) {
    let (experts, device) = if flags.contains("--expert-cache") { (32, "gpu") } else { (7, "cpu") };
    let (folder, mut fixture) =
        (tempfile::tempdir().unwrap(), Fixture::with_experts("granitemoe", experts).with_text());
    fixture.keys.insert("tokenizer.chat_template".into(), template.into());
    let tokens = Vec::<&str>::from_value(&fixture.keys["tokenizer.ggml.tokens"]).unwrap();
    let mut tokens = Vec::from_iter(tokens.into_iter().map(String::from));
    for (id, spelling) in CALL_TOKENS {
        tokens[id] = spelling.into();
    }
    fixture.keys.insert("tokenizer.ggml.tokens".into(), tokens.into());
    let mut command = Command::new(env!("CARGO_BIN_EXE_moebius"));
    command.arg("serve").arg(fixture.write(folder.path())).args(["--device", device, "--port", "0"]);
    command.env("MOEBIUS_CACHE", folder.path());
    command.args(flags.split_whitespace()).env_remove("MOEBIUS_API_KEY").stderr(Stdio::piped());
    (command.spawn().unwrap(), folder)
}

impl Server {
    fn start(template: &str, flags: &str) -> Self {
        let (mut process, _folder) = spawn(template, flags);
        let mut lines = BufReader::new(process.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let line = lines.find(|line| !line.starts_with("Memory: ")).unwrap();
        Self { address: line.trim().split_once("http://").expect(&line).1.into(), process, _folder }
    }

    /// HTTP/1.0, so that the body comes as it is. Any `headers` come first, and so win.
    fn send(&self, path: &str, headers: &str, body: &str) -> TcpStream {
        let (mut stream, method) =
            (TcpStream::connect(&self.address).unwrap(), if body.is_empty() { "GET" } else { "POST" });
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let length =
            if headers.contains("Length") { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let request = format!("{method} {path} HTTP/1.0\r\n{headers}Host: {}\r\n{length}\r\n{body}", self.address);
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn fetch(&self, path: &str, headers: &str, body: &str) -> (u16, String) {
        let mut response = String::new();
        self.send(path, headers, body).read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    #[track_caller]
    fn post(&self, path: &str, body: &Value, expected: u16) -> Value {
        let (status, text) = self.fetch(path, "", &body.to_string());
        assert_eq!(status, expected, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        let (_, text) = self.fetch(path, "", &with(body, json!({"stream": true})).to_string());
        text.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }

    fn await_metric(&self, line: &str) {
        let is_there = |_| {
            std::thread::sleep(Duration::from_millis(20));
            self.fetch("/metrics", "", "").1.lines().any(|found| found == line)
        };
        assert!((0..5000).any(is_there), "{line}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn with(body: &Value, more: Value) -> Value {
    Value::from_iter([body, &more].into_iter().flat_map(|object| object.as_object().unwrap().clone()))
}

/// A body that every chat API takes, and whose reply never ends by itself.
fn ask(text: &str, tokens: usize) -> Value {
    let markers = Value::from_iter((256..271).map(|id| (id.to_string(), -100)));
    let messages = json!([{"role": "user", "content": text}]);
    json!({"messages": messages, "input": text, "max_tokens": tokens, "seed": 1, "logit_bias": markers})
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn every_api_gives_the_same_text_streamed_or_not() {
    let server = Server::start(PLAIN, "");
    let body = with(&ask("Hello there", 24), json!({"cache_prompt": false}));
    let paths = [
        (CHAT, "/choices/0/message/content", "/choices/0/delta/content"),
        (MESSAGES, "/content/0/text", "/delta/text"),
        (RESPONSES, "/output/0/content/0/text", "/delta"),
        (TEXT, "/choices/0/text", "/choices/0/text"),
    ];
    let texts = paths.map(|(path, whole, delta)| {
        let body = with(&body, json!({"prompt": (path == TEXT).then_some("Hello")}));
        let text = joined(&[server.post(path, &body, 200)], whole);
        assert_eq!(joined(&server.events(path, &body), delta), text, "{path}");
        text
    });
    assert!(texts[0].len() >= 24 && texts[0] == texts[1] && texts[0] == texts[2]);

    let stop = texts[0].chars().find(char::is_ascii).unwrap().to_string();
    let stopped = server.post(MESSAGES, &with(&body, json!({"stop_sequences": [stop]})), 200);
    assert_eq!((&stopped["stop_reason"], &stopped["stop_sequence"]), (&json!("stop_sequence"), &json!(stop)));
    let odds = server.post(CHAT, &with(&body, json!({"logprobs": true, "top_logprobs": 2})), 200);
    let odds = odds["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!((odds.len(), odds[0]["top_logprobs"].as_array().unwrap().len()), (24, 2));
}

#[test]
fn reasoning_comes_apart_from_the_answer() {
    let server = Server::start(&format!("{PLAIN}<think>"), "--think 6");
    let body = with(&ask("Why?", 24), json!({"cache_prompt": false}));
    let message = &server.post(CHAT, &body, 200)["choices"][0]["message"];
    let (blocks, items) =
        (&server.post(MESSAGES, &body, 200)["content"], &server.post(RESPONSES, &body, 200)["output"]);
    for (index, key, block) in [(0, "reasoning_content", "thinking"), (1, "content", "text")] {
        assert!(!message[key].as_str().unwrap().is_empty());
        assert_eq!([&blocks[index][block], &items[index]["content"][0]["text"]], [&message[key]; 2]);
    }
}

#[test]
fn parallel_calls_come_one_by_one_unless_only_one_may() {
    let server = Server::start(&format!("{{# <|tool_call|> #}}{PLAIN}"), "--presence-penalty 9000");
    let body = with(&ask("Go", 9), json!({"logit_bias": {"260": 3000, "269": 2000, "257": 1000}}));
    let offer = |tool: fn(&str) -> Value| with(&body, json!({"tools": [tool("f"), tool("g")]}));

    let chat = offer(|name| json!({"type": "function", "function": {"name": name}}));
    let events = server.events(CHAT, &chat);
    let indices =
        Vec::from_iter(events.iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0/index")));
    assert_eq!(indices, [0, 1]);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
    let single = server.post(CHAT, &with(&chat, json!({"parallel_tool_calls": false})), 200);
    assert_eq!(single["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 1);

    let events = server.events(MESSAGES, &offer(|name| json!({"name": name})));
    let found = ["/content_block/name", "/delta/partial_json", "/delta/stop_reason"].map(|at| joined(&events, at));
    assert_eq!(found, ["fg", r#"{"x":1}{}"#, "tool_use"]);
    let response = server.post(RESPONSES, &offer(|name| json!({"type": "function", "name": name})), 200);
    assert_eq!(joined(response["output"].as_array().unwrap(), "/arguments"), r#"{"x":1}{}"#);
}

#[test]
fn a_history_of_tools_reads_the_same_in_every_api() {
    let server = Server::start(MIRROR, "");
    let seen = |path, body: Value| -> Value {
        let message = joined(&[server.post(path, &body, 400)], "/error/message");
        serde_json::from_str(message.split("@@").nth(1).expect(&message)).unwrap()
    };
    let (schema, hosted) = (json!({"type": "object"}), json!({"type": "web_search"}));
    let function = |arguments| json!({"name": "f", "arguments": arguments});
    let chat = json!({"tools": [hosted, {"type": "function", "function": {"name": "f", "parameters": schema}}], "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image_url"}]},
        {"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [
            {"id": "a", "function": function("{\"x\": 1}")}, {"id": "b", "function": function("")}]},
        {"role": "tool", "tool_call_id": "b", "content": "second"},
        {"role": "tool", "tool_call_id": "a", "content": "first"},
    ]});
    let system = "x-anthropic-billing-header: cc_version=2.1; cch=a5145;Be brief.";
    let messages = json!({"system": system, "tools": [hosted, {"name": "f", "input_schema": schema}], "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image"}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"},
            {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}, {"type": "tool_use", "id": "b", "name": "f"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "first"},
            {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "second"}]}]},
    ]});
    let tools = json!([hosted, {"type": "function", "name": "f", "parameters": schema}]);
    let responses = json!({"instructions": "Be brief.", "tools": tools, "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Look"}, {"type": "input_image"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{\"x\": 1}"},
        {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "first"},
        {"type": "function_call_output", "call_id": "b", "output": "second"},
    ]});
    let expected = seen(CHAT, chat);
    let contents = Value::from_iter(expected[0].as_array().unwrap().iter().map(|message| message["content"].clone()));
    assert_eq!(
        contents,
        json!(["Be brief.", "Look\n\n[image omitted: this model reads only text]", "", "first", "second"])
    );
    assert_eq!(expected[0][2]["tool_calls"][0]["function"]["arguments"], json!({"x": 1}));
    assert_eq!(expected[1].as_array().unwrap().len(), 1);
    assert_eq!([seen(MESSAGES, messages), seen(RESPONSES, responses)], [expected.clone(), expected]);
}

#[test]
fn bad_requests_are_refused_by_name() {
    let server = Server::start(PLAIN, "");
    let cases = [
        (CHAT, json!({"n": 2}), "n: is not supported"),
        (CHAT, json!({"temperature": -1}), "temperature"),
        (CHAT, json!({"max_tokens": "many"}), "max_tokens: invalid type"),
        (CHAT, json!({"messages": [{"role": "king"}]}), "messages[0].role"),
        (TEXT, json!({"echo": true}), "echo"),
        (RESPONSES, json!({"previous_response_id": "a"}), "previous_response_id"),
        (MESSAGES, json!({"messages": [{"role": "assistant", "content": "{"}]}), "prefill"),
        (MESSAGES, ask(&"a".repeat(CONTEXT), 1), "prompt is too long: 4099 tokens > 4096 maximum"),
        (CHAT, ask(&"a".repeat(CONTEXT), 1), "maximum context length is 4096 tokens"),
    ];
    for (path, change, cause) in cases {
        let error = server.post(path, &with(&ask("a", 1), change), 400);
        assert!(error["error"]["message"].as_str().unwrap().contains(cause), "{error}");
        assert_eq!(error["type"] == "error", path == MESSAGES);
    }
    let events = server.events(RESPONSES, &ask(&"a".repeat(CONTEXT), 1));
    assert_eq!(joined(&events, "/response/error/code"), "context_length_exceeded");
    assert_eq!(server.post("/v1/messages/count_tokens", &ask(&"a".repeat(CONTEXT), 1), 200)["input_tokens"], 4099);
    assert_eq!(server.fetch(CHAT, "", &format!("{{\"a\": {}", "[".repeat(1000))).0, 400);
    assert_eq!(server.fetch(CHAT, "Content-Length: 33554433\r\n", "{").0, 413);
    assert_eq!(server.fetch("/v1/embeddings", "", "{}").0, 404);
}

#[test]
fn strangers_are_kept_out() {
    let server = Server::start(PLAIN, "--api-key k --allow-host box.test --allow-origin http://app.test");
    let own = format!("Origin: http://{}\r\n", server.address);
    let cases = [
        ("", 200),
        (&own, 200),
        ("Origin: http://app.test\r\n", 200),
        ("Host: box.test:1\r\n", 200),
        ("Origin: http://other.test\r\n", 403),
        ("Origin: null\r\n", 403),
        ("Host: other.test\r\n", 403),
    ];
    for (headers, status) in cases {
        assert_eq!(server.fetch("/v1/models", &format!("{headers}X-Api-Key: k\r\n"), "").0, status, "{headers}");
    }
    let statuses = ["", "Authorization: Bearer kk\r\n", "Authorization: Bearer k\r\n"]
        .map(|key| server.fetch("/metrics", key, "").0);
    assert_eq!((statuses, server.fetch("/health", "", "").0), ([401, 401, 200], 200));

    // An address kept for documentation, which no machine can listen on.
    let (process, _folder) = spawn(PLAIN, "--host 192.0.2.1");
    assert!(String::from_utf8(process.wait_with_output().unwrap().stderr).unwrap().contains("needs --api-key"));
}

#[test]
fn a_full_queue_refuses_and_leaving_frees_a_place() {
    let server = Server::start(PLAIN, "--queue 1");
    let endless = |index| with(&ask("a", CONTEXT), json!({"stream": index % 2 == 0})).to_string();
    let clients = Vec::from_iter((0..9).map(|index| server.send(CHAT, "", &endless(index))));
    server.await_metric("moebius_queued_replies 1");
    server.await_metric("moebius_running_replies 8");
    server.post(CHAT, &ask("a", 1), 429);
    drop(clients);
    server.await_metric("moebius_replies_total 9");
    server.await_metric("moebius_running_replies 0");
    assert!(server.fetch("/metrics", "", "").1.contains("moebius_queue_seconds_count 0"), "a reply ran to its end");
    server.post(CHAT, &ask("a", 1), 200);
}

#[test]
fn a_prompt_outlasts_a_disconnect_but_not_the_idle_time() {
    let (server, text) = (Server::start(PLAIN, ""), "many words ".repeat(9));
    let client = server.send(CHAT, "", &with(&ask(&text, CONTEXT), json!({"stream": true})).to_string());
    BufReader::new(client).lines().filter(|line| line.as_ref().unwrap().starts_with("data")).nth(2).unwrap().unwrap();
    server.await_metric("moebius_running_replies 0");
    assert!(server.post(MESSAGES, &ask(&text, 1), 200)["usage"]["cache_read_input_tokens"].as_u64() >= Some(96));

    let server = Server::start(PLAIN, "--idle 1ms");
    server.post(CHAT, &ask(&text, 1), 200);
    let is_forgotten = |_| {
        server.await_metric("moebius_cached_state_bytes 0");
        server.post(MESSAGES, &ask(&text, 1), 200)["usage"]["cache_read_input_tokens"] == 0
    };
    assert!((0..100).any(is_forgotten));
}

#[test]
fn streamed_experts_are_reported_and_give_their_memory_back_when_idle() {
    let server = Server::start(PLAIN, "--expert-cache 100% --draft off --idle 1ms");
    server.post(TEXT, &json!({"prompt": [1], "max_tokens": 1}), 200);
    let resident = |_| {
        let map: Value = serde_json::from_str(&server.fetch("/experts", "", "").1).unwrap();
        assert!(map["hit_rate"].is_f64() && map["routed"].is_array(), "{map}");
        let layers = map["resident"].as_array().unwrap().iter().map(|layer| layer.as_str().unwrap());
        assert_eq!(Vec::from_iter(layers.clone().map(str::len)), [32, 32]);
        std::thread::sleep(Duration::from_millis(10));
        layers.flat_map(|layer| layer.matches('1')).count()
    };
    assert!((0..6000).map(resident).any(|count| count < 64));
    let (_, metrics) = server.fetch("/metrics", "", "");
    let value = |name: &str| -> f64 {
        metrics.lines().find_map(|line| line.strip_prefix(name)).expect(name).trim().parse().unwrap()
    };
    let (hits, misses) = (value("moebius_expert_hits_total"), value("moebius_expert_misses_total"));
    assert_eq!((hits + misses, value("moebius_expert_hit_ratio")), (6.0, hits / 6.0));
}

#[cfg(unix)]
#[test]
fn sigterm_ends_the_replies_and_the_process_and_no_prompt_was_logged() {
    let mut server = Server::start(PLAIN, "");
    let mut client = server.send(MESSAGES, "", &with(&ask("secret", CONTEXT), json!({"stream": true})).to_string());
    server.await_metric("moebius_running_replies 1");
    Command::new("sh").args(["-c", &format!("kill {}", server.process.id())]).status().unwrap();
    let (mut events, mut log) = (String::new(), String::new());
    client.read_to_string(&mut events).unwrap();
    server.process.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    assert!(events.contains("event: error") && events.contains("shutting down"));
    assert_eq!((server.process.wait().unwrap().code(), log.as_str()), (Some(0), ""));
}
