"""The training loop."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM, Signals

import torch

from rwkvtrain import console, files
from rwkvtrain.checkpoint import Progress, Writer
from rwkvtrain.config import Settings
from rwkvtrain.data.loading import TrainingData
from rwkvtrain.data.rows import Rows
from rwkvtrain.data.sampler import Sampler
from rwkvtrain.engine.base import Engine, StepResult
from rwkvtrain.errors import RunError
from rwkvtrain.reporting import Reporter
from rwkvtrain.runfolder import RunFolder
from rwkvtrain.schedule import Schedule
from rwkvtrain.scoring import Score, score_share
from rwkvtrain.stopping import StopRequest

MOST_STUCK_STEPS = 10


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    proj_dir: Path
    final: Path | None  # None if it was stopped early
    steps: int
    tokens: int
    valid_loss: float | None
    test_loss: float | None = None
    signal: int = 0  # the signal that stopped it, if any


@dataclass
class Trainer:
    settings: Settings
    schedule: Schedule
    data: TrainingData
    engine: Engine
    progress: Progress
    folder: RunFolder
    writer: Writer
    reporter: Reporter
    started: float  # on the monotonic clock

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        self._proven_step = 0  # the newest checkpoint whose weights have given a finite loss
        self._saved_step = self.progress.step

    def train(self, stop: StopRequest) -> Result:
        settings, schedule, progress = self.settings, self.schedule, self.progress
        if progress.step == 0 and self.data.valid:
            self._validate(self.data.valid)
        while progress.step < schedule.steps:
            result = self._step()
            last = progress.step == schedule.steps
            sound = self._check_health(result, last)
            best = (
                sound
                and self.data.valid
                and self._due_validation()
                and self._validate(self.data.valid)
            )
            signal, out_of_time, timer = self._shared_wishes(stop)
            leaving = bool(signal or out_of_time) and not last
            if last or (sound and (leaving or best or timer or self._due_save())):
                self._save()
            if leaving:
                return self._stop(signal)
        self._prune()
        self.writer.save_final(self.folder.final)
        test_loss = self._score("test", self.data.test).loss if self.data.test else None
        counts = progress.step, progress.tokens, progress.valid_loss
        return Result(Path(settings.proj_dir), self.folder.final, *counts, test_loss)

    def _step(self) -> StepResult:
        settings, progress, engine = self.settings, self.progress, self.engine
        began, world = time.monotonic(), engine.world
        step, scale = progress.step + 1, engine.loss_scale()
        # Dropout is a function of the step too, so there is no generator state to save.
        torch.manual_seed(int(files.digest(settings.seed, step, world.rank)[:15], 16))
        shape = settings.batch_size, settings.grad_accum, world.rank, world.size
        batches = Sampler(self.data.rows, settings.seed, *shape).batches(progress.windows)
        result = engine.train_step(batches, lr := self.schedule.lr(step))

        progress.step, progress.windows = step, self.schedule.windows_after(step)
        progress.tokens += result.tokens
        progress.skipped += result.skipped
        lowered = scale and (now := engine.loss_scale()) and 1 <= now.scale < scale.scale
        curable = lowered and math.isfinite(result.loss)
        progress.stuck = progress.stuck + 1 if result.skipped and not curable else 0
        self.reporter.step(result, lr, time.monotonic() - began, scale)
        return result

    def _check_health(self, result: StepResult, last: bool) -> bool:
        """Whether the weights are fit to be saved. Stops a run that cannot recover."""
        progress, sound = self.progress, math.isfinite(result.loss)
        if sound and not result.skipped and self._proven_step != self._saved_step:
            self._proven_step = self._saved_step
            self._prune()
        never_updated = progress.skipped == progress.step
        if progress.stuck >= MOST_STUCK_STEPS or (last and (never_updated or progress.stuck > 1)):
            raise RunError(self._divergence_advice(sound))
        return sound

    def _divergence_advice(self, finite_loss: bool) -> str:
        cures = "a lower --lr_init or a longer --warmup_steps"
        if self.settings.precision == "fp16":
            cures += ", or with --precision bf16 or fp32, which do not overflow"
        good = self.folder.checkpoint(self._proven_step)
        again = (
            f"The last good checkpoint is intact: pass --resume {good}"
            if good.is_dir()
            else ("Start again in a new --proj_dir")
        )
        what = "gradient overflows" if finite_loss else "loss is NaN or infinite"
        skipped = console.count(self.progress.skipped, "step")
        return (
            f"Stopped at step {self.progress.step}: the {what} on every step ({skipped} skipped). "
            f"{again}, with {cures}."
        )

    def _due_validation(self) -> bool:
        step, every = self.progress.step, self.settings.eval_every
        if step == self.schedule.steps:
            return True
        return (
            self.schedule.ends_epoch(step) if every is None else bool(every) and step % every == 0
        )

    def _due_save(self) -> bool:
        step, every = self.progress.step, self.settings.save_every
        by_step = bool(every) and step % every == 0
        return by_step or self.schedule.ends_epoch(step, self.settings.epoch_save_frequency)

    def _shared_wishes(self, stop: StopRequest) -> tuple[int, bool, bool]:
        """(signal, out of time, time to save). What one process wants, all do at the same step."""
        now, limit, interval = (
            time.monotonic(),
            self.settings.time_limit,
            self.settings.save_interval,
        )
        wishes = (
            bool(stop.number),
            0 < limit <= now - self.started,
            0 < interval <= now - self._saved_at,
        )
        signalled, out_of_time, timer = self.engine.total(*wishes)
        return (stop.number or SIGTERM) if signalled else 0, out_of_time > 0, timer > 0

    def _validate(self, rows: Rows) -> bool:
        """Return whether this is the best score of the run."""
        progress = self.progress
        loss = self._score("valid", rows, self.settings.eval_windows).loss
        progress.valid_loss = loss if math.isfinite(loss) else None
        to_beat = math.inf if progress.best_valid_loss is None else progress.best_valid_loss
        if best := progress.step > 0 and loss < to_beat:
            progress.best_valid_loss, progress.best_step = loss, progress.step
        return best

    def _score(self, split: str, rows: Rows, most_rows: int | None = None) -> Score:
        engine = self.engine
        with console.progress(
            f"Scoring {split}", min(len(rows), most_rows or len(rows))
        ) as advance:
            share = score_share(
                rows, engine.entropy, self.settings.batch_size, engine.world, most_rows, advance
            )
        nats, tokens = engine.total(share.nats, share.tokens)
        self.reporter.score(split, score := Score(nats, round(tokens)))
        return score

    def _save(self) -> None:
        self.reporter.sync()
        self.writer.save_checkpoint(self.folder.checkpoint(self.progress.step), self.progress)
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step

    def _prune(self) -> None:
        # Not at once after a save: the update before it may have ruined the weights.
        if self.engine.world.rank == 0:
            self.folder.prune(self.settings.keep_last, self.progress.best_step)

    def _stop(self, signal: int) -> Result:
        progress = self.progress
        why = Signals(signal).name if signal else "--time_limit"
        if self.engine.world.rank == 0:
            files.write_atomically(self.folder.stopped, f"{why}\n")
        console.say(f"Stopped by {why}; saved at step {self._saved_step}. Continue with --resume.")
        counts = progress.step, progress.tokens, progress.valid_loss
        return Result(Path(self.settings.proj_dir), None, *counts, signal=signal)
