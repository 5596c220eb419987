"""The training loop."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import RunError
from rwkvtrain.base.provenance import Provenance
from rwkvtrain.config.schedule import Schedule
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.rows import Rows
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.engine.base import Engine, StepResult
from rwkvtrain.engine.prefetch import Prefetcher
from rwkvtrain.inference import scoring
from rwkvtrain.inference.scoring import Score, score_shard
from rwkvtrain.training.checkpoint import Checkpoint, Progress
from rwkvtrain.training.metrics import Reporter
from rwkvtrain.training.reference import Reference
from rwkvtrain.training.run_folder import RunFolder
from rwkvtrain.training.saver import Saver
from rwkvtrain.training.signals import STOP_SIGNALS, StopRequest

MAX_STUCK_STEPS = 10
_TIMER, _FAILED_SAVE = "--save_interval", "a failed save"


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
    test_loss_before: float | None = None  # of a loaded model, before training
    test_bits_per_byte: float | None = None  # chat data has none
    test_bits_per_byte_before: float | None = None


@dataclass
class Trainer:
    settings: Settings
    schedule: Schedule
    data: TrainingData
    prefetcher: Prefetcher
    engine: Engine
    progress: Progress
    provenance: Provenance
    start: Checkpoint | None
    folder: RunFolder
    saver: Saver
    reporter: Reporter
    started: float  # on the monotonic clock
    text_bytes: dict[str, int | None]  # by split: the size of the text that a score covers
    reference: Reference | None  # for DPO

    def __post_init__(self) -> None:
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step
        self._pruning_due, self._has_begun = True, False
        self._validated_step: int | None = None
        self.test_score: Score | None = None

    def train(self, stop: StopRequest) -> Result:
        progress, steps, valid = self.progress, self.schedule.steps, self.data.valid
        if self.reference and progress.step == 0:
            packer = self.prefetcher.sampler.packer
            if why := self.reference.complete(
                self.engine, packer, lambda: self._stop_reasons(stop)
            ):
                return self._stop(why)
        if valid and progress.step == 0:
            self._validate(valid)
        if self.data.test and self.settings.load_model and progress.step == 0:
            self._score("test", self.data.test)
        while progress.step < steps:
            result = self._step(stop)
            if _FAILED_SAVE in result.stop_votes:
                self.saver.wait()  # which raises its error on every process
            self._stop_if_diverged(result)
            if not result.skipped:
                self._prune()  # only now has the newest checkpoint proved that it trains
            last, finite_loss = progress.step == steps, math.isfinite(result.loss)
            if last:
                progress.valid_loss = None  # an earlier score says nothing of the end
            best = valid and finite_loss and self._due_validation() and self._validate(valid)
            reasons = [vote for vote in result.stop_votes if vote != _TIMER]  # that one only saves
            if last or (finite_loss and (result.stop_votes or best or self._due_save())):
                self._save(run_goes_on=not (last or reasons))
            if reasons and not last:
                return self._stop(reasons[0])
            if not last:
                self.saver.preallocate_snapshot()
        if valid and self.provenance.after.get("valid_loss") is None:
            self._require_finite_validation(valid)
        self._begin_record()
        self._prune()
        self.saver.save_final(self.folder.final, progress.step)
        if self.data.test:
            self.test_score = self._score("test", self.data.test)
            if self.engine.world.rank == 0:
                self.provenance.write(self.folder.final)
        test_loss = self.test_score.loss if self.test_score else None
        if test_loss is not None and not math.isfinite(test_loss):
            raise RunError(
                f"The test loss is NaN or infinite. The model is in {self.folder.final}: score it "
                "with `rwkvtrain evaluate`, and if that fails too, train with a lower --lr_init."
            )
        return self._result(final=self.folder.final, test_loss=test_loss)

    def _step(self, stop: StopRequest) -> StepResult:
        settings, progress, engine = self.settings, self.progress, self.engine
        began, world, step = time.monotonic(), engine.world, progress.step + 1
        data, lr = self.prefetcher.take(progress.windows), self.schedule.lr(step)
        data_seconds = time.monotonic() - began
        while True:
            # Dropout is a function of the step too, so there is no generator state to save.
            torch.manual_seed(int(files.digest(settings.seed, step, world.rank)[:15], 16))
            scale = engine.loss_scale()
            result = engine.train_step(data, lr, lambda: self._stop_votes(stop))
            may_recover = (
                math.isfinite(result.loss) and scale and scale.scale_decreased(engine.loss_scale())
            )
            # The first step is repeated until the loss scale fits, so the search costs no data.
            if not (step == 1 and result.skipped and may_recover):
                break
        seconds = time.monotonic() - began
        self._begin_record()
        progress.step, progress.windows = step, self.schedule.windows_after(step)
        self.provenance.step, self.provenance.after = step, {}
        progress.tokens += data.tokens
        if result.skipped:
            progress.skipped += 1
        else:
            progress.last_update = step
        progress.stuck = progress.stuck + 1 if result.skipped and not may_recover else 0
        self.reporter.step(result, data.tokens, lr, seconds, data_seconds, scale)
        return result

    def _begin_record(self) -> None:
        if not self._has_begun and self.engine.world.rank == 0:
            takes_steps = self.progress.step < self.schedule.steps
            earlier = self.folder.begin(self.provenance, self.start, takes_steps)
            self.reporter.open_files(self.folder, earlier)
        self._has_begun = True

    def _stop_if_diverged(self, result: StepResult) -> None:
        progress, finite = self.progress, math.isfinite(result.loss)
        steps_since_update = progress.step - progress.last_update
        in_doubt = progress.stuck > 1 or steps_since_update >= min(progress.step, MAX_STUCK_STEPS)
        ends_badly = in_doubt and progress.step == self.schedule.steps
        if progress.stuck < MAX_STUCK_STEPS and not ends_badly:
            return
        self.saver.wait()
        # Weights that give no finite loss were ruined by the last update.
        last_good = progress.last_update if finite else progress.last_update - 1
        good = [step for step in self.folder.steps() if step <= last_good]
        again = "Start again in a new --proj_dir"
        if good:
            folder = console.quoted(self.folder.checkpoint(good[-1]))
            again = f"The last good checkpoint is intact: pass --resume {folder}"
        cures = "a lower --lr_init or a longer --warmup_steps"
        if self.settings.precision == "fp16":
            cures += ", or with --precision bf16 or fp32, which have more range"
        what = "gradient overflows" if finite else "loss is NaN or infinite"
        raise RunError(
            f"Stopped at step {progress.step}: the {what} on every step since step "
            f"{progress.last_update + 1}. {again}, with {cures}."
        )

    def _require_finite_validation(self, valid: Rows) -> None:
        progress = self.progress
        if self._validated_step != progress.step:  # it was resumed at its end
            self._validate(valid)
        if progress.valid_loss is not None:
            return
        intact = f"The last weights are in {self.folder.checkpoint(progress.step)}"
        if progress.best_step in self.folder.steps():
            intact = f"The best checkpoint is {self.folder.checkpoint(progress.best_step or 0)}"
        wider = ", or with --precision bf16 or fp32" if self.settings.precision == "fp16" else ""
        raise RunError(
            "The last validation loss is NaN or infinite, so no final model was written. "
            f"{intact}. Train again with a lower --lr_init{wider}."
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

    def _stop_votes(self, stop: StopRequest) -> dict[str, bool]:
        """Reasons to stop, and to save. What one process wants, all do at the same step."""
        return self._stop_reasons(stop) | {
            _TIMER: 0 < self.settings.save_interval <= time.monotonic() - self._saved_at,
            _FAILED_SAVE: self.saver.has_failed,
        }

    def _stop_reasons(self, stop: StopRequest) -> dict[str, bool]:
        return {
            **{signal.name: stop.number == signal for signal in STOP_SIGNALS},
            "--time_limit": 0 < self.settings.time_limit <= time.monotonic() - self.started,
            "its stop file": self.engine.world.rank == 0 and self.folder.stop_request.exists(),
        }

    def _validate(self, rows: Rows) -> bool:
        """Return whether this is the best score of the run."""
        progress = self.progress
        loss = self._score("valid", rows, self.settings.eval_windows).loss
        progress.valid_loss = loss if math.isfinite(loss) else None
        self._validated_step = progress.step
        if progress.step == 0:
            progress.first_valid_loss = progress.valid_loss
        if progress.valid_loss is None and progress.step < self.schedule.steps:
            console.warn(f"The validation loss at step {progress.step} is NaN or infinite.")
        to_beat = math.inf if progress.best_valid_loss is None else progress.best_valid_loss
        if best := progress.step > 0 and loss < to_beat:
            progress.best_valid_loss, progress.best_step = loss, progress.step
        return best

    def _score(self, split: str, rows: Rows, max_rows: int | None = None) -> Score:
        """The sources of a mixture are scored one by one, and share `max_rows` evenly."""
        sources = self.data.valid_by_source if split == "valid" else {}
        max_each = max_rows and max(1, max_rows // max(1, len(sources)))
        each = {name: self._score_rows(name, own, max_each) for name, own in sources.items()}
        score = scoring.total([*each.values()]) if each else self._score_rows(split, rows, max_rows)
        self._begin_record()
        scores = self.reporter.score(split, score, self.text_bytes.get(split), each)
        (self.provenance.after if self.progress.step else self.provenance.before).update(scores)
        return score

    def _score_rows(self, label: str, rows: Rows, max_rows: int | None) -> Score:
        engine = self.engine
        with console.progress(f"Scoring {label}", min(len(rows), max_rows or len(rows))) as advance:
            size, packer = self.settings.batch_size, self.prefetcher.sampler.packer
            if not packer:  # the memory was planned for the rows of training, which may be shorter
                size = max(1, min(size, size * self.data.rows.max_length // rows.max_length))
            local = score_shard(
                rows,
                engine.objective,
                engine.eval_step,
                size,
                engine.world,
                packer,
                max_rows,
                advance,
            )
        return local.with_numbers(engine.all_reduce_sum(*local.numbers))

    def _save(self, run_goes_on: bool) -> None:
        self.reporter.sync()
        target = self.folder.checkpoint(self.progress.step)
        self.saver.save_checkpoint(target, self.progress, run_goes_on)
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step
        self._pruning_due = True

    def _prune(self) -> None:
        if self._pruning_due:
            spared = [self.progress.best_step, *self.progress.earlier_best_steps]
            self.saver.once_saved(lambda: self.folder.prune(self.settings.keep_last, spared))
        self._pruning_due = False

    def _stop(self, why: str) -> Result:
        self.saver.wait()
        if self.engine.world.rank == 0:
            files.write_atomically(self.folder.stopped, f"{why}\n")
            self.folder.stop_request.unlink(missing_ok=True)
        self.reporter.end_bar()
        if self.progress.step:
            console.say(
                f"Stopped by {why}; saved at step {self._saved_step}. Continue with --resume."
            )
        else:
            console.say(f"Stopped by {why}. The same command goes on scoring the reference.")
        signal = next((signal.value for signal in STOP_SIGNALS if signal.name == why), 0)
        return self._result(final=None, signal=signal)

    def _result(
        self, final: Path | None, test_loss: float | None = None, signal: int = 0
    ) -> Result:
        before, after = self.provenance.before, self.provenance.after
        return Result(
            proj_dir=self.folder.path,
            final=final,
            steps=self.progress.step,
            tokens=self.progress.tokens,
            valid_loss=self.progress.valid_loss,
            test_loss=test_loss,
            signal=signal,
            test_loss_before=before.get("test_loss"),
            test_bits_per_byte=after.get("test_bits_per_byte"),
            test_bits_per_byte_before=before.get("test_bits_per_byte"),
        )
