"""Checks the default model against the figures that transformers gives for it."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

MIN_TOP_AGREEMENT = 0.93
MAX_MEDIAN_ERROR = 0.06


class Checker:
    def __init__(self, program: str, device: str) -> None:
        self.command = [program, "--device", device]
        self.has_failed = False

    def run(self, *arguments: str, stdin: str = "") -> str:
        return subprocess.check_output([*self.command, *arguments], input=stdin, encoding="utf-8")

    def expect(self, passed: bool, what: str) -> None:
        print("ok  " if passed else "FAIL", what, flush=True)
        self.has_failed |= not passed

    def replies(self, oracle: dict[str, Any]) -> None:
        system, user = (message["content"] for message in oracle["messages"])
        reply = self.run("run", "-p", user).strip()
        self.expect("Paris" in reply, f"reply with the default sampling: {reply!r}")
        reply = self.run("run", "-p", user, "--system", system, "--temperature", "0").strip()
        self.expect(reply == oracle["greedy_reply"], f"greedy reply: {reply!r}")

    def tokens(self, oracle: dict[str, Any]) -> None:
        for text, ids in {**oracle["tokens"], oracle["text"]: oracle["ids"]}.items():
            self.expect(json.loads(self.run("tokenize", stdin=text)) == ids, f"ids of {text[:30]!r}")

    def logits(self, oracle: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "logits.f32")
            self.run("logits", "--ids", ",".join(map(str, oracle["ids"])), "--out", str(out), "--window", "8")
            logits = np.fromfile(out, "<f4").reshape(len(oracle["ids"]), -1).astype(np.float64)
        top_ids = np.array(oracle["top_ids"])
        agreement = float(np.mean(logits.argmax(axis=1) == top_ids[:, 0]))
        self.expect(agreement >= MIN_TOP_AGREEMENT, f"{agreement:.1%} of top tokens agree")
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        error = float(np.median(np.abs(np.take_along_axis(logprobs, top_ids, axis=1) - oracle["top_logprobs"])))
        self.expect(error <= MAX_MEDIAN_ERROR, f"median error of the top log-probabilities is {error:.4f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("oracle", type=Path)
    parser.add_argument("--device", required=True)
    arguments = parser.parse_args()
    oracle = json.loads(arguments.oracle.read_text(encoding="utf-8"))
    checker = Checker(arguments.program, arguments.device)
    checker.replies(oracle)
    checker.tokens(oracle)
    checker.logits(oracle)
    return int(checker.has_failed)


if __name__ == "__main__":
    sys.exit(main())
