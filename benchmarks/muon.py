"""Muon beside AdamW on the enwik8-small recipe, at equal steps and at equal time.

    python benchmarks/muon.py enwik8-head [TOKENS]

Each gets the best of three rates, and then three seeds. Time is that of the CPU, on one thread.
The 13 runs take over an hour; TOKENS shortens them.
"""

import contextlib
import io
import math
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import torch

from rwkvtrain import finetune

RATES, SEEDS = (1e-3, 3e-3, 9e-3), (0, 1, 2)


class Run(NamedTuple):
    bits_per_byte: float
    steps: int
    seconds: float


def train(optimizer: str, rate: float, seed: int, max_steps: int | None = None) -> Run:
    flags = {"config": "enwik8-small", "data_file": sys.argv[1], "eval_every": 0}
    flags |= {"optimizer": optimizer, "lr_init": rate, "seed": seed, "max_steps": max_steps}
    if not max_steps and len(sys.argv) > 2:
        flags["max_tokens"] = sys.argv[2]
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        result = finetune.run(**flags, proj_dir=folder)
    run = Run(result.valid_loss / math.log(2), result.steps, time.process_time() - began)
    print(f"{optimizer}, rate {rate:g}, seed {seed}: {run}", flush=True)
    return run


def summarise(label: str, runs: list[Run]) -> None:
    bits, steps, seconds = zip(*runs, strict=True)
    print(
        f"{label}: {statistics.mean(bits):.3f} bits per byte ({min(bits):.3f} to {max(bits):.3f}) "
        f"after {steps[0]:,} steps and {statistics.mean(seconds):.0f} s"
    )


def main() -> None:
    torch.set_num_threads(1)
    train("adamw", RATES[0], 0, max_steps=2)  # imports, kernels and tokens
    tried: dict[str, dict[float, Run]] = {"adamw": {}, "muon": {}}
    for rate in RATES:  # in turns, since a machine's speed drifts
        for name in tried:
            tried[name][rate] = train(name, rate, SEEDS[0])
    best = {name: min(found, key=found.__getitem__) for name, found in tried.items()}
    runs = {name: [tried[name][rate]] for name, rate in best.items()}
    for seed in SEEDS[1:]:
        for name, rate in best.items():
            runs[name].append(train(name, rate, seed))
    seconds = {name: sum(run.seconds for run in found) for name, found in runs.items()}
    steps = round(runs["muon"][0].steps * seconds["adamw"] / seconds["muon"])
    shortened = [train("muon", best["muon"], seed, steps) for seed in SEEDS]
    for name, found in runs.items():
        summarise(f"{name} at {best[name]:g}", found)
    summarise("muon in AdamW's time", shortened)


if __name__ == "__main__":
    main()
