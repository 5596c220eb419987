"""What runs have recorded, read from their folders. They may still be running."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rwkvtrain.base import console, provenance, run_record
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.run_record import METRICS, Line, RunRecord
from rwkvtrain.config import recipe_file
from rwkvtrain.tools.report import naming

MAX_RUNS = 20
_MAX_LINE, _MAX_FILE = 1 << 16, 2 << 30
_KEY = re.compile(
    r"""step | loss | lr | grad_norm | tokens_per_s | skipped
      | valid_(loss|bits_per_byte)(/.+)? | test_(loss|bits_per_byte)(_before)?""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Run:
    name: str
    series: dict[str, np.ndarray]  # by key: rows of (tokens so far, value)
    settings: dict[str, str]
    model: str
    changes: str = ""  # `settings` are the latest, and these are what resumes changed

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

    def values(self, key: str) -> np.ndarray:
        return self.series[key][:, 1] if key in self.series else np.empty(0)


def read_all(names: Sequence[str]) -> list[Run]:
    paths = list(dict.fromkeys(_metrics_file(Path(name).expanduser()) for name in names))
    if len(paths) > MAX_RUNS:
        raise UserError(f"{len(paths)} runs cannot be told apart. Name at most {MAX_RUNS}.")
    folders = [path.parent if path.name == METRICS else path for path in paths]
    root = os.path.commonpath([folder.parent for folder in folders])
    return [
        _read(str(folder.relative_to(root)), path)
        for folder, path in zip(folders, paths, strict=True)
    ]


def _read(name: str, metrics: Path) -> Run:
    run = RunRecord(metrics.parent)
    series, settings = _read_series(metrics), _read_settings(run)
    recorded = provenance.read(run.path) if metrics == run.metrics else None
    changes = [f"after step {x.step}: {x}" for x in recorded.changes] if recorded else []
    return Run(name, series, settings, naming.model_name(settings, run), "; ".join(changes))


def _metrics_file(path: Path) -> Path:
    run = RunRecord(path)
    if path.is_dir() and path.absolute() == RunRecord(path.absolute().parent).final:
        run = RunRecord.holding(path)
    for found in (path, run.metrics):
        if found.is_file():
            return found.resolve()
    raise UserError(f"{path} has no metrics.jsonl. Name the --proj_dir of a run.")


def _read_series(path: Path) -> dict[str, np.ndarray]:
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    unreadable = 0
    if path.stat().st_size > _MAX_FILE:
        raise UserError(f"{path} is over 2 GiB, so it is no run's record.")
    for line in run_record.read_metrics(path, _MAX_LINE):
        try:
            for key, point in _points_of(line or {}).items():
                points[key].append(point)
        except (ValueError, KeyError, TypeError, OverflowError):
            unreadable += 1
    arrays = {key: np.array(rows) for key, rows in points.items()}
    series = {key: rows[np.isfinite(rows).all(1)] for key, rows in arrays.items()}
    if not len(series.get("step", ())):
        raise UserError(f"{path} records no step yet. Try again once the run has taken one.")
    if unreadable:
        console.warn(f"{path}: skipped {console.count(unreadable, 'unreadable line')}.")
    return {key: rows for key, rows in series.items() if len(rows)}


def _points_of(line: Line) -> dict[str, tuple[float, float]]:
    """By key: (tokens so far, value)."""
    tokens = float(line["tokens"])
    known = [key for key in line if _KEY.fullmatch(key) and line[key] is not None]
    found = {key: float(line[key]) for key in known}
    if "valid_loss" in line:
        is_finite = math.isfinite(found.get("valid_loss", math.nan))
        found["valid_step" if is_finite else "failed_valid_step"] = float(line["step"])
    return {key: (tokens, value) for key, value in found.items()}


def _read_settings(run: RunRecord) -> dict[str, str]:
    if not run.config.is_file():
        return {}
    return {name: " ".join(words) for name, (words, _) in recipe_file.read(run.config).items()}
