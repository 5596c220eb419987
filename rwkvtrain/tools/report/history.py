"""What runs have recorded, read from their folders. They may still be running."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rwkvtrain.base import console, files, formats, provenance, run_record, sharing
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.provenance import Change
from rwkvtrain.base.run_record import METRICS, STATE, Line, RunRecord
from rwkvtrain.config import objectives, recipe_file
from rwkvtrain.tools.report import naming

_MAX_LINE, _MAX_FILE, _MAX_SAMPLES = 1 << 16, 2 << 30, 1 << 28
_KEY = re.compile(
    r"""step | loss | lr | grad_norm | tokens_per_s | skipped
      | valid_(loss|bits_per_byte)(/.+)? | valid_(teacher_)?ppl
      | test_(loss|bits_per_byte|word_ppl|firing_rate)(_before)?""",
    re.VERBOSE | re.DOTALL,
)
_OWN_TEST = re.compile(f"test_(ppl|{'|'.join(objectives.METRICS)})")
_UNTITLED = [key for key, metric in objectives.METRICS.items() if not metric.title]
# Any other number is charted too: rewards, firing rates, and whatever a callback logs.
_UNCHARTED = re.compile(
    r"tokens | loss_scale | (data|compute|wait|launch)_s | old_.*"
    r"| valid_reward_stderr | test_reward(_stderr|/.*)?(_before)?"
    r"| valid_firing_rate/.* | test_teacher_ppl(_before)? | on_policy"
    rf"| (valid_)?({'|'.join(_UNTITLED)})",
    re.VERBOSE | re.DOTALL,
)
_REWARD = re.compile(r"reward(_stderr|/.+)?", re.DOTALL)
DATA_FLAGS = {"train": "data_file", "valid": "valid_file", "test": "test_file"}
_TASK_FLAGS = ("reward", "reward_weights", "environment", "max_turns", "max_new_tokens")

Rewards = dict[str, dict[int, dict[str, float]]]  # by split, step and key, such as reward_stderr


@dataclass(frozen=True)
class Run:
    name: str
    series: dict[str, np.ndarray]  # by key: rows of (tokens so far, value)
    settings: dict[str, str]  # as they may be shared
    model: str
    changes: str = ""  # `settings` are the latest, and these are what resumes changed
    final_step: int | None = None  # that of its final model, if it has ended
    samples: Path | None = None
    inputs: object = None  # the fingerprints of its data and of its first weights
    # For each setting whose path has been cut: that path, and a hash of what it holds.
    origins: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    rewards: Rewards = dataclasses.field(default_factory=dict)
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)  # by flag
    # By split, its task's label, but only where the runs of the report have several tasks.
    tasks: dict[str, str] = dataclasses.field(default_factory=dict)
    may_overlap: bool = False  # whether training may have seen what was scored

    @property
    def task(self) -> str:
        """The names of its rewards and its environment."""
        return " ".join(filter(None, map(self.settings.get, ("reward", "environment"))))

    @property
    def learns_from_rewards(self) -> bool:
        return objectives.OBJECTIVES[self.objective].learns_from_rewards

    @property
    def objective(self) -> str:
        """Without a config.yaml, the keys of its lines tell as much as they can."""
        if (named := self.settings.get("objective")) in objectives.OBJECTIVES:
            return str(named)
        found = objectives.that_recorded(self.series)
        return next(name for name, own in objectives.OBJECTIVES.items() if own is found)

    @property
    def sample_size(self) -> str | None:
        """--eval_windows, unless the validation is known to cover all of its data."""
        is_validated = "valid_step" in self.series or "valid" in self.rewards
        is_whole = "valid_bits_per_byte" in self.series or not is_validated
        return None if is_whole else self.settings.get("eval_windows")

    @property
    def steps(self) -> int:
        return int(self.series["step"][-1, 1])

    @property
    def tokens(self) -> int:
        return int(self.series["step"][-1, 0])

    @property
    def sources(self) -> list[str]:
        """Those of a mixture, which are validated one by one."""
        return [key.partition("/")[2] for key in self.series if key.startswith("valid_loss/")]

    @property
    def further_keys(self) -> list[str]:
        own = [key for key in self.series if not key.endswith("valid_step")]
        return [key for key in own if not (_KEY.fullmatch(key) or _OWN_TEST.match(key))]

    def values(self, key: str) -> np.ndarray:
        return self.series[key][:, 1] if key in self.series else np.empty(0)


def read_all(names: Sequence[str]) -> list[Run]:
    """A run is called by its own folder, or by its place in the folder of runs that was named."""
    called: dict[Path, str] = {}
    for name in names:
        named = Path(name).expanduser()
        for path in _metrics_files(named):
            called.setdefault(path, _name_of(_place_of(path), named.resolve()))
    shown = naming.told_apart([*called.values()], [*map(_place_of, called)])
    return _with_tasks_told_apart(_with_inputs_told_apart([*map(_read, shown, called)]))


def _place_of(metrics: Path) -> Path:
    return metrics.parent if metrics.name == METRICS else metrics


def _name_of(run: Path, named: Path) -> str:
    if named in run.parents:
        return run.relative_to(named).as_posix()
    return run.name if run.is_file() else sharing.model_name(str(run))


def _with_inputs_told_apart(runs: list[Run]) -> list[Run]:
    """Different files of one bare name each get a short hash."""
    paths, hashes = defaultdict(set), defaultdict(set)
    for run in runs:
        for name, (path, digest) in run.origins.items():
            paths[name, run.settings[name]].add(path)
            hashes[name, run.settings[name]].add(digest)
    for run in runs:
        for name, (_, digest) in run.origins.items():
            shown = name, run.settings[name]
            if len(paths[shown]) > 1 and len(hashes[shown]) > 1:
                run.settings[name] += f" ({digest[:6]})"
    return runs


def _with_tasks_told_apart(runs: list[Run]) -> list[Run]:
    """Rewards compare only if the same code scored answers of the same limits to the same data."""
    for split, flag in DATA_FLAGS.items():
        scored = [
            run
            for run in runs
            if (run.learns_from_rewards if split == "train" else split in run.rewards)
        ]
        hashes = [_task_hash(run, flag) for run in scored]
        if len({*hashes}) > 1:
            for run, digest in zip(scored, hashes, strict=True):
                run.tasks[split] = f"{run.task or 'task'} {digest[:6]}"
    return runs


def _task_hash(run: Run, data_flag: str) -> str:
    task = run.fingerprints.get("reward") or [*map(run.settings.get, _TASK_FLAGS)]
    data = run.fingerprints.get(data_flag) or run.settings.get(data_flag)
    return files.digest(task, data)


def _read(name: str, metrics: Path) -> Run:
    run = RunRecord(metrics.parent)
    words = _read_settings(run)
    series, rewards = _read_series(metrics)
    series = _with_shared_sources(series, words)
    typed = {key: " ".join(each) for key, each in words.items()}
    settings = {key: " ".join(each) for key, each in sharing.settings(words).items()}
    recorded = provenance.read(run.path) if metrics == run.metrics else None
    hashes = recorded.data | {"load_model": recorded.first_weights or ""} if recorded else {}
    origins = {
        key: (typed[key], files.digest(hashes.get(key) or typed[key]))
        for key, shared in settings.items()
        if shared != typed[key]
    }
    if global_batch := _global_batch(run, typed):
        settings["global_batch"] = str(global_batch)
    final = provenance.read(run.final) if recorded else None
    has_ended = final and (final.last_step or final.step) == series["step"][-1, 1]
    return Run(
        name,
        series,
        settings,
        naming.model_name(typed, run),
        "; ".join(map(_shared_change, recorded.changes)) if recorded else "",
        final_step=final.step if final and has_ended else None,
        inputs=recorded and (recorded.data, recorded.first_weights),
        samples=run.samples if metrics == run.metrics and run.samples.is_file() else None,
        origins=origins,
        rewards=rewards,
        fingerprints=recorded.data if recorded else {},
        may_overlap=typed.get("overlap") == "keep" or bool(recorded and recorded.seen_earlier),
    )


def _shared_change(change: Change) -> str:
    before, after = (sharing.setting(change.name, x) for x in (change.before, change.after))
    return f"after step {change.step}: {dataclasses.replace(change, before=before, after=after)}"


def _with_shared_sources(
    series: dict[str, np.ndarray], words: dict[str, list[str]]
) -> dict[str, np.ndarray]:
    """A mixture's source is called after its file or folder, and a folder's name is not shared."""
    entries = [*words.get("data_file", ()), *words.get("valid_file", ())]
    folders = {Path(x).name for x in entries if sharing.source_name(x) == sharing.FOLDER}

    def shared(name: str) -> str:
        unnumbered = re.sub(r"^\d+-", "", name)
        return sharing.FOLDER if folders & {name, unnumbered} else name

    prefix = "valid_loss/"
    keys = [key for key in series if key.startswith(prefix)]
    names = naming.numbered([shared(key.removeprefix(prefix)) for key in keys])
    renamed = {key: prefix + name for key, name in zip(keys, names, strict=True)}
    return {renamed.get(key, key): rows for key, rows in series.items()}


def _global_batch(run: RunRecord, settings: dict[str, str]) -> int | None:
    """The settings do not say how many processes there were, but the checkpoints do."""
    for step in reversed(run.steps()):
        try:
            identity = formats.read("state", run.checkpoint(step) / STATE)["identity"]
            return int(settings["batch_size"]) * int(settings["grad_accum"]) * identity["processes"]
        except (UserError, OSError, KeyError, TypeError, ValueError):
            continue
    return None


def samples_of(run: Run) -> list[Line]:
    """The lines of samples.jsonl, up to the final model's."""
    if not run.samples or run.samples.stat().st_size > _MAX_SAMPLES:
        return []
    lines = filter(None, run_record.read_metrics(run.samples))
    return [line for line in lines if line["step"] <= (run.final_step or math.inf)]


def is_rewarded(sample: Line) -> bool:
    return isinstance(sample.get("rewards"), dict)


def first_and_last_samples(run: Run) -> list[tuple[Line, Line]]:
    """Each prompt's first answer, and that of the final model or else the latest."""
    by_prompt: dict[str, list[Line]] = defaultdict(list)
    for line in samples_of(run):
        if {"prompt", "output"} <= line.keys() and not is_rewarded(line):
            by_prompt[repr(line.get("messages") or line["prompt"])].append(line)
    return [(lines[0], lines[-1]) for lines in by_prompt.values()]


def _metrics_files(path: Path) -> list[Path]:
    run = RunRecord(path)
    parent = RunRecord(path.absolute().parent)
    if path.is_dir() and path.absolute() in (parent.final, parent.best, parent.last):
        run = RunRecord.holding(path)
    for found in (path, run.metrics):
        if found.is_file():
            return [found.resolve()]
    inside = sorted(path.rglob(METRICS), key=_numbers_by_value)
    begun = [found for found in inside if any(run_record.read_metrics(found, _MAX_LINE))]
    if not begun:
        raise UserError(
            f"{path} has no metrics.jsonl. Name a run's --proj_dir, or a folder of runs."
        )
    for found in inside:
        if found not in begun:
            console.warn(f"{found.parent} records no step yet, and is left out.")
    return [found.resolve() for found in begun]


def _numbers_by_value(path: Path) -> list[Any]:
    """So that lr-0.003 comes before lr-0.01, and 3e-4 before 1e-3."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", str(path))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _read_series(path: Path) -> tuple[dict[str, np.ndarray], Rewards]:
    rewards: Rewards = {}
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    unreadable = 0
    if path.stat().st_size > _MAX_FILE:
        raise UserError(f"{path} is over 2 GiB, so it is no run's record.")
    for line in run_record.read_metrics(path, _MAX_LINE):
        try:
            for key, point in _points_of(line or {}).items():
                points[key].append(point)
            for split in provenance.SPLITS:
                if line and "reward" in (figures := _rewards_in(line, split)):
                    rewards.setdefault(split, {})[line["step"]] = figures
        except (ValueError, KeyError, TypeError, OverflowError):
            unreadable += 1
    arrays = {key: np.array(rows) for key, rows in points.items()}
    series = {key: rows[np.isfinite(rows).all(1)] for key, rows in arrays.items()}
    if not len(series.get("step", ())):
        raise UserError(f"{path} records no step yet. Try again once the run has taken one.")
    if unreadable:
        console.warn(f"{path}: skipped {console.count(unreadable, 'unreadable line')}.")
    return {key: rows for key, rows in series.items() if len(rows)}, rewards


def _rewards_in(line: Line, split: str) -> dict[str, float]:
    # Only at step 0 is that ending ours. Later, it would be part of a reward's own name.
    ending = run_record.BEFORE if split == "test" and not line["step"] else ""
    found = {
        key.removeprefix(f"{split}_").removesuffix(ending): float(value)
        for key, value in line.items()
        if key.startswith(f"{split}_reward") and isinstance(value, int | float)
    }
    return {key: x for key, x in found.items() if _REWARD.fullmatch(key) and math.isfinite(x)}


def _points_of(line: Line) -> dict[str, tuple[float, float]]:
    """By key: (tokens so far, value)."""
    tokens = float(line["tokens"])
    known = [key for key in line if _KEY.fullmatch(key) and line[key] is not None]
    known += [
        k for k, x in line.items() if isinstance(x, int | float) and not _UNCHARTED.fullmatch(k)
    ]
    found = {key: float(line[key]) for key in known}
    if "valid_loss" in line:
        is_finite = math.isfinite(found.get("valid_loss", math.nan))
        found["valid_step" if is_finite else "failed_valid_step"] = float(line["step"])
    return {key: (tokens, value) for key, value in found.items()}


def _read_settings(run: RunRecord) -> dict[str, list[str]]:
    if not run.config.is_file():
        return {}
    return {name: words for name, (words, _) in recipe_file.read(run.config).items()}
