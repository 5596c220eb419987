"""Where a run's numbers go: the terminal, metrics.jsonl, wandb and TensorBoard."""

import json
import math
import os
import shutil
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import takewhile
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
from rwkvtrain.training.tensorboard_log import TensorBoardLog

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {desc}"
_PARTS = {"data": "data", "compute": "compute", "wait": "waiting"}

Record = dict[str, Any]  # a line of metrics.jsonl


class Reporter(ExitStack):
    """Only rank 0 writes or shows anything."""

    def __init__(
        self,
        metrics: Path,
        schedule: Schedule,
        progress: Progress,
        on_step: Callable[[dict[str, float]], None],
        test_before: Record | None = None,
    ) -> None:
        """`test_before` is the line that a resumed run has of its test score before training."""
        super().__init__()
        self.test_before = test_before or {}
        self.test_after: Record = {}
        self._on_step = on_step
        self._schedule, self._progress, self._settings = schedule, progress, schedule.settings
        self._active = console.rank() == 0
        self._wandb: Any = None
        self._tensorboard: TensorBoardLog | None = None
        self._bar: tqdm[Any] | None = None
        # Steps only, without validation and saves: since the last record, and since the start.
        self._unlogged: dict[str, float] = defaultdict(float)
        self._whole: dict[str, float] = defaultdict(float)
        self._printed = -math.inf
        self._step_ends: deque[float] = deque(maxlen=200)
        if not self._active:
            return
        kept = _rewind(metrics, progress.step, test_before)
        self._file = self.enter_context(metrics.open("a", encoding="utf-8"))
        if self._settings.wandb:
            self._wandb = self.enter_context(_start_wandb(self._settings, progress.wandb_id))
            progress.wandb_id = self._wandb.id
            # wandb's own step never goes back, so it would drop what a resumed run repeats.
            self._wandb.define_metric("*", step_metric="step")
        if self._settings.tensorboard:
            self._start_tensorboard(metrics.with_name("tensorboard"), kept)
        self._bar = console.open_bar(
            sys.stdout, total=schedule.steps, initial=progress.step, bar_format=_BAR
        )
        self.callback(self.end_bar)

    def _start_tensorboard(self, folder: Path, kept: list[Record]) -> None:
        step = self._progress.step
        if not any(folder.glob("events.out.tfevents.*")):
            first = 0  # the flag is new to this run, so the steps so far are missing
        elif step in (0, self._schedule.steps):
            first = step  # this step's scores will be taken again
        else:
            first = step + 1
        self._tensorboard = self.enter_context(closing(TensorBoardLog(folder, first)))
        for record in kept:
            if record["step"] >= first:
                self._tensorboard.log(record)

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

    def score(
        self, split: str, score: Score, text_bytes: int | None, by_source: dict[str, Score]
    ) -> None:
        """`text_bytes` is the size of just the text that was scored, where that is known."""
        step, ppl = self._progress.step, perplexity(score.loss)
        figures = {"loss": score.loss, "ppl": ppl}
        if text_bytes:
            figures["bits_per_byte"] = score.nats / math.log(2) / text_bytes
        figures |= {f"loss/{name}": own.loss for name, own in by_source.items()}
        # Programs take `test_loss` to be the final score, so the first has other keys.
        ending = "_before" if split == "test" and step == 0 else ""
        record = self._record({f"{split}_{key}{ending}": value for key, value in figures.items()})
        if ending:
            self.test_before = record
        elif split == "test":
            self.test_after = record
        shown = f"{split} loss {score.loss:.4f}  ppl {ppl or math.inf:,.2f}"
        if by_source:
            shown += f"  ({', '.join(f'{name} {own.loss:.4f}' for name, own in by_source.items())})"
        console.say(f"step {step}/{self._schedule.steps}  {shown}")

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
        if self._tensorboard:
            self._tensorboard.flush()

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

    def _record(self, values: dict[str, Any]) -> Record:
        progress = self._progress
        record: Record = {"step": progress.step, "tokens": progress.tokens}
        record |= {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
        if self._active:
            self._file.write(json.dumps(record) + "\n")
            self._file.flush()
        if self._wandb:
            self._wandb.log(record)
        if self._tensorboard:
            self._tensorboard.log(record)
        return record


def _rewind(metrics: Path, step: int, test_before: Record | None) -> list[Record]:
    """Drop the lines that a resumed run will write again, and any that a kill has torn."""
    *whole_lines, _ = (metrics.read_bytes() if metrics.is_file() else b"").split(b"\n")
    records = [_our_record(line) for line in whole_lines if line.strip()]
    if None in records:
        copy = shutil.copy(metrics, files.spare_name(metrics))
        console.say(
            f"{metrics} has lines that are not this run's, and is kept as {Path(copy).name}"
        )
    reached = [record for record in records if record and step and record["step"] <= step]
    kept = [r for r in reached if "test_loss" not in r and "test_loss_before" not in r]
    if test_before:
        kept.insert(sum(record["step"] == 0 for record in kept), test_before)
    files.write_atomically(metrics, "".join(json.dumps(record) + "\n" for record in kept))
    return kept


def first_valid_loss(metrics: Path) -> float | None:
    """From before any training. Checkpoints of the first release do not record it."""
    return (line_of_step_0(metrics, "valid_loss") or {}).get("valid_loss")


def line_of_step_0(metrics: Path, key: str) -> Record | None:
    if not metrics.is_file():
        return None
    with metrics.open("rb") as file:
        records = filter(None, map(_our_record, file))
        first = takewhile(lambda record: record["step"] == 0, records)
        return next((record for record in first if key in record), None)


def _our_record(line: bytes) -> Record | None:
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
