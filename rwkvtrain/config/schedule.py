"""How long a run is, and its learning rate, as pure functions of the step."""

import math
from dataclasses import dataclass
from fractions import Fraction

from rwkvtrain.config.settings import Settings

WSD_DECAY_SHARE = 0.2


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. Lengths are kept in windows over all processes.

    A resumed run may have another global batch, so it counts on from where it stood.
    """

    settings: Settings
    windows_per_pass: int
    tokens_per_window: float
    global_batch: int
    start_step: int = 0
    start_windows: int = 0

    @classmethod
    def of(
        cls,
        settings: Settings,
        processes: int,
        windows_per_pass: int,
        tokens_per_window: float,
        resumed_at: tuple[int, int] = (0, 0),
    ) -> "Schedule":
        """`resumed_at` is a step, and the position in the data after it."""
        return cls(
            settings=settings,
            windows_per_pass=windows_per_pass,
            tokens_per_window=tokens_per_window,
            global_batch=settings.batch_size * settings.grad_accum * processes,
            start_step=resumed_at[0],
            start_windows=resumed_at[1],
        )

    def windows_after(self, step: int) -> int:
        return self.start_windows + (step - self.start_step) * self.global_batch

    @property
    def epoch_windows(self) -> int:
        wanted = self.settings.epoch_length_fixed or self.windows_per_pass
        return _steps_for(wanted, self.global_batch) * self.global_batch

    @property
    def steps(self) -> int:
        settings = self.settings
        if settings.max_steps:
            return max(settings.max_steps, self.start_step)
        if settings.max_tokens:
            windows = math.ceil(settings.max_tokens / self.tokens_per_window)
        elif settings.passes:
            windows = math.ceil(Fraction(str(settings.passes)) * self.windows_per_pass)
        else:
            windows = (settings.n_epoch or 1) * self.epoch_windows
        return self.start_step + max(0, _steps_for(windows - self.start_windows, self.global_batch))

    @property
    def tokens(self) -> int:
        return round(self.windows_after(self.steps) * self.tokens_per_window)

    @property
    def passes(self) -> float:
        return self.windows_after(self.steps) / self.windows_per_pass

    @property
    def warmup_windows(self) -> float:
        if self.settings.warmup_steps:
            return max(0, self.windows_after(self.settings.warmup_steps))
        return (self.settings.warmup_tokens or 0) / self.tokens_per_window

    def epochs_done(self, step: int) -> int:
        return self.windows_after(step) // self.epoch_windows

    def ends_epoch(self, step: int, every: int = 1) -> bool:
        return every > 0 and self.epochs_done(step) // every > self.epochs_done(step - 1) // every

    def lr(self, step: int) -> float:
        first, last = self.settings.lr_init, self.settings.lr_final or 0.0
        seen = self.windows_after(step)
        peak = max(self.warmup_windows, self.global_batch)
        if seen <= peak:
            return first * (seen / peak)
        done = (seen - peak) / (self.windows_after(self.steps) - peak)
        match self.settings.lr_schedule:
            case "constant":
                return first
            case "exponential":
                return first ** (1 - done) * last**done
            case "linear":
                left = 1 - done
            case "wsd":
                left = min(1.0, (1 - done) / WSD_DECAY_SHARE)
            case _:
                left = (1 + math.cos(math.pi * done)) / 2
        return last + (first - last) * left


def _steps_for(windows: int, global_batch: int) -> int:
    """Rounded up, exactly: a float would lose windows of a very long run."""
    return (windows + global_batch - 1) // global_batch


def largest_divisor(number: int, limit: int) -> int:
    """The largest batch, up to `limit`, that a process's share of a step splits into."""
    return max(n for n in range(1, min(number, limit) + 1) if number % n == 0)
