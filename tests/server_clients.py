"""Uses a server of the default model through the official clients, a coding agent and Chromium.

Usage: server_clients.py PROGRAM AGENT SCREENSHOT [CHECK...]
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
from playwright.sync_api import expect, sync_playwright

PROGRAM, AGENT, SCREENSHOT, *CHOSEN = sys.argv[1:]
# The template's own system prompt is long, and the model runs on the CPU.
SYSTEM = "Be brief."
CAPITAL = [{"role": "user", "content": "Capital of France?"}]
WEATHER = [{"role": "user", "content": "Weather in Oslo?"}]
OPENING = [{"role": "system", "content": SYSTEM}]
TOOL = {"name": "weather", "description": "Gets the weather"}
ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# The cells of the page's map that have the colour of a key in its legend.
COUNT_CELLS = """(key) => {
  const map = document.getElementById("map");
  const cells = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
  const color = getComputedStyle(document.querySelector(key)).color;
  return cells.filter((_, at) => at % 4 == 0 && `rgb(${cells.slice(at, at + 3).join(", ")})` == color).length;
}"""


class Answer(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]


def openai_client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="test", max_retries=0, _strict_response_validation=True)


def chat_completions(url):
    client = openai_client(url)
    assert client.models.list().data[0].context_length > 0
    chat, ask = client.chat.completions, {"model": "any", "messages": OPENING + CAPITAL, "max_tokens": 16}
    plain = chat.create(**ask, logprobs=True).choices[0]
    assert "Paris" in plain.message.content and plain.logprobs.content[0].logprob <= 0, plain
    *chunks, last = chat.create(**ask, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.message.content
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    assert chat.parse(**ask, response_format=Answer).choices[0].message.parsed.city == "Paris"
    assert (
        "Paris"
        in client.completions.create(model="any", prompt="The capital of France is", max_tokens=2).choices[0].text
    )

    tools = [{"type": "function", "function": {**TOOL, "parameters": ARGUMENTS}}]
    ask = {"model": "any", "tools": tools, "max_tokens": 32}
    with chat.stream(**ask, messages=OPENING + WEATHER, tool_choice="required") as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and "Oslo" in json.loads(call.function.arguments)["city"], choice
    result = {"role": "tool", "tool_call_id": call.id, "content": "17 C"}
    answer = chat.create(**ask, messages=[*OPENING, *WEATHER, choice.message, result]).choices[0].message
    assert "17" in answer.content, answer


def responses(url):
    api = openai_client(url).responses
    ask = {"model": "any", "instructions": SYSTEM, "input": CAPITAL, "max_output_tokens": 16}
    plain = api.create(**ask).output_text
    events = list(api.create(**ask, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == plain
    assert "Paris" in plain and events[-1].response.output_text == plain
    assert api.parse(**ask, text_format=Answer).output_parsed.city == "Paris"

    ask |= {"input": WEATHER, "max_output_tokens": 32, "tools": [{"type": "function", **TOOL, "parameters": ARGUMENTS}]}
    with api.stream(**ask, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert "Oslo" in call.arguments, call
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 C"}
    assert "17" in api.create(**ask | {"input": [*WEATHER, call, result]}).output_text


def messages(url):
    api = anthropic.Anthropic(base_url=url, api_key="test", max_retries=0, _strict_response_validation=True).messages
    ask = {"model": "any", "system": SYSTEM, "messages": CAPITAL}
    count = api.count_tokens(**ask).input_tokens
    ask["max_tokens"] = 16
    plain = api.create(**ask)
    assert plain.usage.input_tokens + plain.usage.cache_read_input_tokens == count
    with api.stream(**ask) as stream:
        assert "Paris" in plain.content[0].text and "".join(stream.text_stream) == plain.content[0].text
    assert api.parse(**ask, output_format=Answer).parsed_output.city == "Paris"

    ask |= {"messages": WEATHER, "max_tokens": 32, "tools": [{**TOOL, "input_schema": ARGUMENTS}]}
    with api.stream(**ask, tool_choice={"type": "any"}) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert message.stop_reason == "tool_use" and "Oslo" in call.input["city"], message
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "17 C"}]}
    history = [*WEATHER, {"role": "assistant", "content": message.content}, result]
    assert "17" in api.create(**ask | {"messages": history}).content[0].text


def coding_agent(url):
    """The pi agent, with no tools, no telemetry, no updates and no other provider."""
    with tempfile.TemporaryDirectory() as home:
        local = {
            "baseUrl": url,
            "api": "anthropic-messages",
            "apiKey": "test",
            "models": [{"id": "any", "maxTokens": 36}],
        }
        Path(home, "models.json").write_text(json.dumps({"providers": {"local": local}}))
        environment = {"PATH": os.environ["PATH"], "HOME": home, "PI_CODING_AGENT_DIR": home, "PI_TELEMETRY": "0"}
        command = [AGENT, "--offline", "--no-tools", "--no-extensions", "--no-skills", "--no-context-files"]
        command += ["--model", "local/any", "--system-prompt", SYSTEM, "--mode", "json", "--print"]
        command += ["Capital of France?", "And of Italy?"]
        output = subprocess.check_output(command, env=environment, cwd=home, stdin=subprocess.DEVNULL, timeout=300)
    events = map(json.loads, output.splitlines())
    first, second = (event["message"] for event in events if event["type"] == "turn_end")
    assert "Paris" in first["content"][0]["text"] and "Rome" in second["content"][0]["text"], (first, second)
    assert second["usage"]["cacheRead"] >= first["usage"]["input"] + first["usage"]["cacheRead"], second
    print("  the second turn's usage:", {key: second["usage"][key] for key in ["input", "cacheRead"]})


def page(url):
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=120_000)
        requests, errors = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(url)
        tab.get_by_label("API key").fill("test")
        tab.get_by_label("Message").fill("Count to 100.")
        expect(tab.locator("#model")).to_contain_text("tokens of context")
        tab.keyboard.press("Enter")
        expect(tab.locator(".assistant")).to_have_text(re.compile(r".{12}", re.DOTALL))
        expect(tab.locator("#status")).to_have_text(re.compile(r"[\d.]+ tokens/s"))
        expect(tab.locator("#facts")).to_have_text("24 layers × 32 experts, 100 % resident")
        # A token chooses 8 experts in each layer, and drafts add theirs.
        tab.wait_for_function(f"() => ({COUNT_CELLS})('.routed') >= 24 * 8")
        tab.screenshot(path=SCREENSHOT)
        tab.get_by_role("button", name="Stop").click()
        expect(tab.locator("#status")).to_contain_text("Stopped")

        markup = "<b>bold</b><img src=x>"
        chunk = json.dumps({"choices": [{"delta": {"content": markup}}]})
        tab.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
        partial = {"resident": ["0110", "1000"], "routed": [[], []], "hit_rate": 0.9}
        tab.route("**/experts", lambda route: route.fulfill(json=partial))
        tab.get_by_label("Message").fill(markup)
        tab.get_by_role("button", name="Send").click()
        expect(tab.locator(".assistant").last).to_have_text(markup)
        expect(tab.locator("#facts")).to_have_text("2 layers × 4 experts, 38 % resident, 90.0 % hits")
        assert tab.evaluate(COUNT_CELLS, ".resident") == 3
        assert tab.locator("#log b, #log img").count() == 0 and not errors, errors
        assert all(request.startswith(url) for request in requests), requests


flags = ["--device", "cpu", "--port", "0", "--temperature", "0", "--api-key", "test"]
with subprocess.Popen([PROGRAM, "serve", *flags], stderr=subprocess.PIPE, text=True) as server:
    try:
        address = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
        for check in [chat_completions, responses, messages, coding_agent, page]:
            if not CHOSEN or check.__name__ in CHOSEN:
                start = time.monotonic()
                check(address)
                print(f"ok   {check.__name__} ({time.monotonic() - start:.0f} s)", flush=True)
    finally:
        server.terminate()
sys.exit(server.returncode)
