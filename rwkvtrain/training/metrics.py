"""Where a run's numbers go: the terminal, metrics.jsonl and wandb."""

import json
import math
import os
import shutil
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config import recipe_file
from rwkvtrain.config.schedule import Schedule
from rwkvtrain.config.settings import Settings
from rwkvtrain.engine.base import LossScale, StepResult
from rwkvtrain.inference.scoring import Score, perplexity
from rwkvtrain.planning.watch import HOST_BOUND
from rwkvtrain.training.checkpoint import Progress

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {desc}"
_PARTS = {"data": "data", "compute": "compute", "wait": "waiting"}


class Reporter(ExitStack):
    """Does nothing on ranks other than 0."""

    def __init__(
        self,
        metrics: Path,
        schedule: Schedule,
        progress: Progress,
        on_step: Callable[[dict[str, float]], None],
    ) -> None:
        super().__init__()
        self._on_step = on_step
        self._schedule, self._progress, self._settings = schedule, progress, schedule.settings
        self._active = console.rank() == 0
        self._wandb: Any = None
        self._bar: tqdm[Any] | None = None
        # Steps only, without validation and saves: since the last record, and since the start.
        self._unlogged: dict[str, float] = defaultdict(float)
        self._whole: dict[str, float] = defaultdict(float)
        self._printed = -math.inf
        self._step_ends: deque[float] = deque(maxlen=200)
        if not self._active:
            return
        _rewind(metrics, progress.step)
        self._file = self.enter_context(metrics.open("a", encoding="utf-8"))
        if self._settings.wandb:
            self._wandb = self.enter_context(_start_wandb(self._settings, progress.wandb_id))
            progress.wandb_id = self._wandb.id
            # wandb's own step never goes back, so it would drop what a resumed run repeats.
            self._wandb.define_metric("*", step_metric="step")
        if sys.stdout.isatty():
            self._bar = self.enter_context(
                tqdm(
                    total=schedule.steps,
                    initial=progress.step,
                    file=sys.stdout,
                    bar_format=_BAR,
                    dynamic_ncols=True,
                )
            )

    def step(
        self, result: StepResult, lr: float, seconds: float, on_data: float, scale: LossScale | None
    ) -> None:
        if not self._active:
            return
        progress, every = self._progress, self._settings.log_every
        split = {"data": on_data, "compute": result.compute_seconds}
        split["wait"] = max(0.0, seconds - sum(split.values()))
        split |= {"steps": 1, "tokens": result.tokens, "seconds": seconds}
        if result.launch_seconds is not None:
            split["launch"] = result.launch_seconds
        self._on_step(split)
        for key, amount in split.items():
            self._unlogged[key] += amount
            self._whole[key] += amount
        tally = self._unlogged
        rate = tally["tokens"] / tally["seconds"]
        last = progress.step == self._schedule.steps
        due = last or progress.step % (every or 1) == 0
        if due:
            record = {"loss": result.loss, "lr": lr, "grad_norm": result.grad_norm}
            record |= {"tokens_per_s": round(rate, 1), "skipped": progress.skipped}
            parts = [*_PARTS, "launch"] if "launch" in tally else _PARTS
            record |= {f"{part}_s": round(tally[part] / tally["steps"], 5) for part in parts}
            self._record(record | ({"loss_scale": scale.scale} if scale else {}))
            tally.clear()
        status = self._status(result.loss, lr, rate)
        if self._bar is not None:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update()
        elif due and (every or last or time.monotonic() - self._printed >= console.LINE_SECONDS):
            console.say(f"step {progress.step}/{self._schedule.steps}  {status}")
            self._printed = time.monotonic()

    def score(self, split: str, score: Score) -> None:
        if self._active:
            ppl = perplexity(score.loss)
            self._record({f"{split}_loss": score.loss, f"{split}_ppl": ppl})
            shown = f"{split} loss {score.loss:.4f}  ppl {ppl or math.inf:,.2f}"
            console.say(f"step {self._progress.step}/{self._schedule.steps}  {shown}")

    def summary(self) -> str:
        """The speed of this launch's steps, and where their time went."""
        if not (seconds := self._whole["seconds"]):
            return ""
        split = ", ".join(
            f"{self._whole[key] / seconds:.0%} {word}" for key, word in _PARTS.items()
        )
        if self._whole["launch"] > HOST_BOUND * self._whole["compute"]:
            split += "; Python set the pace, not the GPU"
        return f" at {self._whole['tokens'] / seconds:,.0f} tokens/s ({split})"

    def end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def sync(self) -> None:
        """Before a checkpoint, so that no line of the steps in it can be lost."""
        if self._active:
            os.fsync(self._file.fileno())

    def _status(self, loss: float, lr: float, rate: float) -> str:
        progress, ends = self._progress, self._step_ends
        ends.append(time.monotonic())
        if len(ends) == 1:
            ends.appendleft(ends[0] - self._whole["seconds"])
        if progress.step == self._schedule.start_step + 2:
            ends.popleft()  # the first step is slow
        left = (ends[-1] - ends[0]) / (len(ends) - 1) * (self._schedule.steps - progress.step)
        parts = [f"loss {loss:.4f}", f"lr {lr:.2e}", f"{rate:,.0f} tokens/s"]
        if progress.skipped:
            parts.append(f"{progress.skipped} skipped")
        return "  ".join([*parts, f"{console.duration(left)} left"])

    def _record(self, values: dict[str, Any]) -> None:
        progress = self._progress
        record: dict[str, Any] = {"step": progress.step, "tokens": progress.tokens}
        record |= {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
        self._file.write(json.dumps(record) + "\n")
        self._file.flush()
        if self._wandb:
            self._wandb.log(record)


def _rewind(metrics: Path, step: int) -> None:
    """Drop the lines that a resumed run will write again, and any that a kill has torn."""
    *whole_lines, _ = (metrics.read_bytes() if metrics.is_file() else b"").split(b"\n")
    records = [_our_record(line) for line in whole_lines if line.strip()]
    if None in records:
        copy = shutil.copy(metrics, files.spare_name(metrics))
        console.say(
            f"{metrics} has lines that are not this run's, and is kept as {Path(copy).name}"
        )
    kept = [r for r in records if r and step and r["step"] <= step and "test_loss" not in r]
    files.write_atomically(metrics, "".join(json.dumps(record) + "\n" for record in kept))


def first_valid_loss(metrics: Path) -> float | None:
    """From before any training. Checkpoints of the first release do not record it."""
    if not metrics.is_file():
        return None
    with metrics.open("rb") as file:
        record = _our_record(file.readline())
    return record.get("valid_loss") if record and record["step"] == 0 else None


def _our_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) and "tokens" in record else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _start_wandb(settings: Settings, run_id: str | None) -> Any:
    import wandb

    try:
        return wandb.init(
            project=settings.wandb,
            id=run_id,
            resume="allow" if run_id else None,
            name=Path(settings.proj_dir).name,
            dir=settings.proj_dir,
            config=yaml.safe_load(recipe_file.dump(settings)),
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb does not start: {first_line(error)}. Run `wandb login`, or set "
            "WANDB_MODE=offline to log to disk."
        ) from None
