"""Loads a server with 64 clients that also disconnect and send bad requests. Usage: server_soak.py URL SECONDS"""

import http.client
import json
import random
import statistics
import sys
import time
import urllib.parse
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

URL, SECONDS = sys.argv[1], int(sys.argv[2])
PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
BAD = ["{", '{"a":' + "[" * 500, '{"messages": 3, "input": 3}', '{"n": 2}']


def send(path, body):
    connection = http.client.HTTPConnection(urllib.parse.urlparse(URL).netloc, timeout=300)
    connection.request("POST", path, body)
    return connection


def ask(path, case, stream):
    text = f"Question {case} " * (1 + case % 3)
    body = {"messages": [{"role": "user", "content": text}], "input": text, "seed": case, "max_tokens": 4 + case}
    return send(path, json.dumps({**body, "stream": stream, "cache_prompt": False}))


def text_of(path, case, stream):
    response = ask(path, case, stream).getresponse()
    assert response.status == 200, response.read()
    if not stream:
        whole = json.load(response)
        if "choices" in whole:
            return whole["choices"][0]["message"]["content"]
        parts = whole.get("content") or [part for item in whole.get("output", []) for part in item["content"]]
        return "".join(part.get("text", "") for part in parts)
    events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    deltas = [event.get("choices", [event])[0].get("delta", "") for event in events]
    return "".join(
        delta if isinstance(delta, str) else delta.get("content") or delta.get("text", "") for delta in deltas
    )


def client(seed):
    rng, tally = random.Random(seed), Counter()
    while time.monotonic() < end:
        path, case, stream = rng.choice(PATHS), rng.randrange(len(solo)), rng.random() < 0.5
        action = rng.choice(["finished"] * 3 + ["left", "bad"])
        if action == "finished":
            assert text_of(path, case, stream) == solo[case], (path, case, stream)
        elif action == "left":
            connection = ask(path, case, stream)
            time.sleep(rng.random() * 2)
            connection.close()
        else:
            assert send(path, rng.choice(BAD)).getresponse().status == 400
        tally[action] += 1
    return tally


def resident_mib():
    lines = urllib.request.urlopen(URL + "/metrics").read().decode().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("moebius_resident_bytes")) / 2**20


solo = [text_of(PATHS[0], case, False) for case in range(16)]
end = time.monotonic() + SECONDS
with ThreadPoolExecutor(64) as pool:
    clients = [pool.submit(client, seed) for seed in range(64)]
    memory = []
    while time.monotonic() < end:
        memory.append(resident_mib())
        time.sleep(SECONDS / 100)
    print(sum((future.result() for future in clients), Counter()))
fifths = [statistics.median(memory[len(memory) * i // 5 : len(memory) * (i + 1) // 5]) for i in range(5)]
print("MiB in each fifth of the run:", [round(value, 1) for value in fifths])
assert fifths[-1] < 1.1 * fifths[1], "memory grows"
