"""Times one HTTP stream and eight, with the sampling of `moebius bench`. Usage: streams.py URL"""

import json
import statistics
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

TOKENS, REPETITIONS = 128, 3
LOAD_SECONDS = 300


def await_server(url: str) -> None:
    deadline = time.monotonic() + LOAD_SECONDS
    while True:
        try:
            urllib.request.urlopen(url + "/health").close()
            return
        except urllib.error.URLError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def stream(url: str, seed: int) -> int:
    """Returns the tokens that were generated."""
    sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": seed, "max_tokens": TOKENS}
    body = {"prompt": [seed], "stream": True, "stream_options": {"include_usage": True}, **sampling}
    with urllib.request.urlopen(url + "/v1/completions", json.dumps(body).encode()) as response:
        events = [line for line in response if line.startswith(b"data: {")]
    return int(json.loads(events[-1].removeprefix(b"data: "))["usage"]["completion_tokens"])


def rate(url: str, seeds: range) -> float:
    with ThreadPoolExecutor(len(seeds)) as pool:
        start = time.perf_counter()
        return sum(pool.map(lambda seed: stream(url, seed), seeds)) / (time.perf_counter() - start)


def main() -> None:
    url = sys.argv[1]
    await_server(url)
    for count, first in [(1, 0), (8, 100)]:
        starts = [first + run * count for run in range(1 + REPETITIONS)]
        _warm_up, *rates = (rate(url, range(start, start + count)) for start in starts)
        print(f"{count} over HTTP: {statistics.median(rates):.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})")


main()
