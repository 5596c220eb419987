"""The manual's table of the recipes' speed on one real GPU. It needs no network.

    python -m benchmarks.timed_recipes [RECIPE...]

Each is a whole run of `finetune` that stops early, with random weights of the recipe's shapes and
the stand-in data of tests/simulator/recipes.py. A 7B model takes 15 GB of temporary files.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from rwkvtrain import finetune
from rwkvtrain.training.callbacks import Event
from tests.simulator import recipes

COLUMNS = ("Recipe", "Step tokens", "Step, ms", "Range", "Launching, ms", "Tokens/s", "Peak GiB")
WARM_STEPS, MIN_STEPS, MIN_SECONDS = 2, 4, 2.0


class StepTimer:
    """A callback that ends the run when it has timed enough steps."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.ends: list[float] = []

    def on_step(self, event: Event) -> None:
        if event.step < WARM_STEPS:
            torch.cuda.reset_peak_memory_stats()  # --batch_size auto fills the card on purpose
            return
        self.events.append(event)
        self.ends.append(time.perf_counter())
        if len(self.ends) > MIN_STEPS and self.ends[-1] - self.ends[0] > MIN_SECONDS:
            event.stop()


def randomize_weights(path: Path) -> None:
    """A GPU multiplies zeros faster than real weights."""
    with safe_open(path, "pt") as blank:
        shapes = {name: blank.get_slice(name).get_shape() for name in blank.offset_keys()}
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        is_norm_scale = len(shape) == 1 and name.endswith(".weight")
        weight = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        weights[name] = weight.normal_(1.0 if is_norm_scale else 0.0, 0.02).cpu()
    save_file(weights, path)


def row(recipe: str) -> list[str]:
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        flags = recipes.flags_for(recipe, Path(folder))
        for path in Path(folder).rglob("*.safetensors"):
            randomize_weights(path)
        finetune.run(flags, callbacks=[timer])
    records = [event.record for event in timer.events]
    tokens = (records[-1]["tokens"] - records[0]["tokens"]) / (len(records) - 1)
    step_ms = [1000 * (end - start) for start, end in pairwise(timer.ends)]
    launch_ms = [1000 * record["launch_s"] for record in records[1:]]
    return [
        f"`{recipe}`",
        f"{tokens:,.0f}",
        f"{statistics.median(step_ms):,.1f}",
        f"{min(step_ms):,.0f} to {max(step_ms):,.0f}",
        f"{statistics.median(launch_ms):,.1f}",
        f"{1000 * tokens / statistics.median(step_ms):,.0f}",
        f"{torch.cuda.max_memory_reserved() / 2**30:.1f}",
    ]


if __name__ == "__main__":
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    # A process each, so that no run inherits another's memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for cells in pool.map(row, sys.argv[1:] or recipes.RECIPES):
            print(f"| {' | '.join(cells)} |", flush=True)
