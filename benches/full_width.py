"""Compares a GPU's logits with the CPU's, on a model of real width. Usage: full_width.py MOEBIUS MODEL"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TOKENS = 24
# Low enough for any vocabulary.
IDS = ",".join(map(str, np.random.default_rng(0).integers(500, size=TOKENS)))
# As for the small parity cases, since a near-tie in routing can spoil a few positions.
MOST_MEDIAN, MOST_NINTH_DECILE = 0.01, 0.04


def logits(device: str, window: int) -> NDArray[np.float32]:
    program, model = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits.f32")
        options = ["--ids", IDS, "--out", str(out), "--device", device, "--window", str(window)]
        subprocess.run([program, "logits", model, *options], check=True)
        return np.fromfile(out, np.float32).reshape(TOKENS, -1)


def main() -> None:
    expected, single = logits("cpu", 8), logits("gpu", 1)
    if single.tobytes() != logits("gpu", 8).tobytes():
        sys.exit("Windows of 1 and of 8 differ.")
    for name, ours in [("windows", single), ("a chunk", logits("gpu", TOKENS))]:
        errors = np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)
        median, upper = np.quantile(errors, [0.5, 0.9])
        print(f"{name}: median error {median:.1e}, worst {errors.max():.1e}")
        if not (median < MOST_MEDIAN and upper < MOST_NINTH_DECILE):
            sys.exit("That is too far from the CPU.")


main()
