"""Runs that differ only in their seed, as one; and the number that a study has swept."""

import math
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rwkvtrain.config.learning_rates import default_lr_final
from rwkvtrain.tools.report.history import DATA_FLAGS, Run

# These change no result, or only its last bits.
_INCIDENTAL = {"seed", "proj_dir", "cache_dir", "wandb", "tensorboard", "timeout", "time_limit"}
_INCIDENTAL |= {"save_every", "save_interval", "epoch_save_frequency", "keep_last", "sample_file"}
_INCIDENTAL |= {"device", "kernel", "t_max", "cuda_graphs", "max_new_tokens"}
_TOKENS_BY_SEED = 0.1  # how much the order of the examples may change a step's mean size
_UNSET = {"warmup_steps": "0", "warmup_tokens": "0"}


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample's standard deviation; a lone run has none


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, str]:
        return _decisive(self.runs[0])

    def spread(self, figure: Callable[[Run], float | None]) -> Spread | None:
        """None unless every run has that figure."""
        values = [value for run in self.runs if (value := figure(run)) is not None]
        if len(values) < len(self.runs) or not all(map(math.isfinite, values)):
            return None
        return Spread(statistics.mean(values), statistics.stdev(values) if values[1:] else None)

    def curves(self, key: str) -> np.ndarray | None:
        """Shaped (runs, points, 2), as far as all runs have come."""
        if not (each := [run.series[key] for run in self.runs if key in run.series]):
            return None
        return np.stack([rows[: min(map(len, each))] for rows in each])


def by_seed(runs: list[Run]) -> list[Group]:
    members: list[list[Run]] = []
    for run in runs:
        if alike := next((own for own in members if _is_another_seed(run, own)), None):
            alike.append(run)
        else:
            members.append([run])
    names = [_pattern_of([run.name for run in own]) for own in members]
    return [
        Group(name if names.count(name) == 1 else ", ".join(run.name for run in own), own)
        for name, own in zip(names, members, strict=True)
    ]


def _is_another_seed(run: Run, others: list[Run]) -> bool:
    first, seeds = others[0], {other.settings.get("seed") for other in others}
    if not run.settings or run.settings.get("seed") in seeds:
        return False
    # A run that is under way would pull the mean. --patience ends each seed at its own step.
    have_ended = "patience" in run.settings and None not in (run.final_step, first.final_step)
    ours, theirs = ((_decisive(x), x.changes, x.inputs) for x in (run, first))
    return ours == theirs and (run.steps == first.steps or have_ended) and _same_batch(run, first)


def _same_batch(run: Run, other: Run) -> bool:
    """Where no checkpoint records the processes, the tokens in a step give them away."""
    if "global_batch" in run.settings:
        return True  # it has been compared with the other settings
    ours, theirs = (x.tokens / max(1, x.steps) for x in (run, other))
    return math.isclose(ours, theirs, rel_tol=_TOKENS_BY_SEED)


def _decisive(run: Run) -> dict[str, str]:
    found = {name: value for name, value in run.settings.items() if name not in _INCIDENTAL}
    if run.task and "max_new_tokens" in run.settings:  # it limits the answers that are rewarded
        found["max_new_tokens"] = run.settings["max_new_tokens"]
    if "global_batch" in found:  # how it is split changes only the last bits
        found = {name: x for name, x in found.items() if name not in ("batch_size", "grad_accum")}
    first, last = (as_number(found.get(name, "")) for name in ("lr_init", "lr_final"))
    if first is not None and last and math.isclose(last, default_lr_final(first)):
        del found["lr_final"]  # it only follows
    return found


def _pattern_of(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{start}*{end.lstrip('0123456789')}"


def differing_settings(groups: list[Group]) -> dict[str, list[str]]:
    """By setting, each group's value."""
    each = [group.settings for group in groups]
    table = {
        name: [x.get(name, _UNSET.get(name, "")) for x in each] for own in each for name in own
    }
    return {name: values for name, values in table.items() if len({*values}) > 1}


def may_differ_in_unit(groups: list[Group]) -> bool:
    """Whether one group's loss may measure something else than another's."""
    recorded = [group.runs[0].fingerprints for group in groups]
    if all(recorded):  # they are of the tokens, whichever flag or model chose the tokenizer
        return any(len({own.get(flag) for own in recorded}) > 1 for flag in DATA_FLAGS.values())
    deciding = {"tokenizer", "load_model", "teacher_model", *DATA_FLAGS.values()}
    return not deciding.isdisjoint(differing_settings(groups))


def swept_setting(groups: list[Group]) -> str | None:
    """The one number that differs, if there is just one, and two groups differ in nothing else."""
    others = differing_settings(groups)
    numbers = [
        name
        for name, values in others.items()
        if all(as_number(value) is not None for value in values)
    ]
    if len(numbers) != 1:
        return None
    del others[numbers[0]]
    choices = {tuple(values[row] for values in others.values()) for row in range(len(groups))}
    return numbers[0] if len(choices) < len(groups) else None


def as_number(word: str) -> float | None:
    try:
        return number if math.isfinite(number := float(word)) else None
    except ValueError:
        return None
