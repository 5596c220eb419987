"""The charts, drawn by matplotlib."""

import functools
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.objectives import METRICS, OBJECTIVES
from rwkvtrain.tools.report import groups as grouping
from rwkvtrain.tools.report import results, rewards, seal, tables
from rwkvtrain.tools.report.groups import Group
from rwkvtrain.tools.report.history import Run

TITLES = {
    "loss": "Training loss (nats per token)",
    "valid_loss": "Validation loss (nats per token)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Throughput (tokens/s)",
}
_METRIC_TITLES = {key: metric.title for key, metric in METRICS.items() if metric.title}
_FURTHER_TITLES = {key: f"Training {title}" for key, title in _METRIC_TITLES.items()}
_FURTHER_TITLES |= {f"valid_{key}": f"Validation {title}" for key, title in _METRIC_TITLES.items()}
_FURTHER_TITLES["valid_firing_rate"] = "Firing rate (fraction of neurons)"
MAX_CURVES = 20
MAX_POINTS = 300
MAX_SOURCES = 12
_EARLY = 0.1  # of a run: the part whose losses may lie above a chart
_MAX_DRAWN = 1e100  # matplotlib's sums overflow near the largest float
# The keys of the charts that are no curves. No measure can have such a name.
_TEST, _SWEEP = "\0test", "\0sweep"
_STUDENT, _TEACHER = "valid_ppl", "valid_teacher_ppl"
_METADATA: dict[str, dict[str, str | None]] = {  # no dates, so the same runs give the same file
    "png": {"Software": seal.BLANK},
    "svg": {"Creator": seal.BLANK, "Date": None},
    "pdf": {"Creator": seal.BLANK, "CreationDate": None},
}


class Chart(NamedTuple):
    key: str
    objective: str | None = None  # where objectives differ, each has its own charts
    task: str | None = None  # likewise for rewards, where tasks differ


def titles(groups: list[Group]) -> dict[Chart, str]:
    """The charts that these runs get."""
    runs = [run for group in groups for run in group.runs]
    swept, result = grouping.swept_setting(groups), tables.of(groups).result
    found = {Chart(_SWEEP): f"{result} against --{swept}"} if swept and result else {}
    if len(groups) > MAX_CURVES:
        return found
    found |= _reward_titles(runs)
    if any(_TEACHER in run.series for run in runs):  # runs without a teacher are in it too
        found[Chart(_STUDENT)] = "Validation perplexity, with the teacher's dashed"
    is_mixed = results.mixes_objectives(runs)
    for objective in dict.fromkeys(run.objective for run in runs):
        own = _score_titles([run for run in runs if run.objective == objective])
        for key, title in own.items():
            chart = Chart(key, objective if is_mixed else None)
            found[chart] = f"{objective}: {title}" if is_mixed else title
    return found | {Chart(key): title for key, title in TITLES.items() if "loss" not in key}


def _reward_titles(runs: list[Run]) -> dict[Chart, str]:
    """Runs of one task share these charts, whatever their objectives."""
    found = {}
    for split, prefix, title in (("valid", "valid_", "Validation"), ("train", "", "Training")):
        for run in runs:
            keys = [key for key in run.series if key.partition("/")[0] == f"{prefix}reward"]
            task = run.tasks.get(split)
            for key in keys[: 1 + MAX_SOURCES] if len(keys) > 2 else keys[:1]:
                part = key.partition("/")[2]
                text = f"{title} reward: {_label(part, 26)}" if part else f"{title} reward"
                text += ", sampled" if split == "valid" and run.sample_size else ""
                found[Chart(key, task=task)] = f"{text} ({_label(task, 40)})" if task else text
    return found


def _is_reward(key: str) -> bool:
    return key.partition("/")[0] in ("reward", "valid_reward")


def _score_titles(runs: list[Run]) -> dict[str, str]:
    """By key, for runs of one objective."""
    found = {key: title for key, title in TITLES.items() if key.endswith("loss")}
    if not OBJECTIVES[runs[0].objective].has_perplexity:
        found = {key: title.partition(" (")[0] for key, title in found.items()}
    if any("valid_loss" in run.series for run in runs):
        found["loss"] += ", with the validation's dashed"
    if runs[0].learns_from_rewards:
        found = {}  # its loss is about 0 by construction
    if any("test_loss_before" in run.series for run in runs):
        measure = results.MEASURES[_test_measure(runs)].lower()
        found[_TEST] = f"Test {measure}, before (○) and after (●)"
    sources = list(dict.fromkeys(source for run in runs for source in run.sources))
    further = list(dict.fromkeys(key for run in runs for key in run.further_keys))
    further = [key for key in further if not _is_reward(key)]
    if max(len(sources), len(further)) > MAX_SOURCES:
        console.say(f"Only the first {MAX_SOURCES} sources and further measures are charted.")
    for source in sources[:MAX_SOURCES]:
        found[f"valid_loss/{source}"] = f"Validation loss: {_label(source, 26)}"
    found |= {key: _FURTHER_TITLES.get(key) or _label(key, 40) for key in further[:MAX_SOURCES]}
    if sampled := [run for run in runs if run.sample_size]:
        ending = ", sampled" if len(sampled) == len(runs) else ", some sampled"
        found = {k: x + ending if k.startswith("valid_") else x for k, x in found.items()}
    return found


def colour(index: int) -> str:
    """Ten strong colours, then their pale twins."""
    return to_hex(matplotlib.colormaps["tab20"](2 * (index % 10) + index // 10))


def svg(groups: list[Group], chart: Chart) -> str:
    with _style():
        figure, text = Figure((5.4, 3.3), layout="constrained"), io.StringIO()
        _draw(figure.subplots(), groups, *chart)
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=nothing)
    return "<svg" + text.getvalue().partition("<svg")[2]


def write(groups: list[Group], path: Path, kind: str) -> None:
    """All the charts that have something to show, as one figure."""
    recorded = {_SWEEP, _TEST, "loss"}
    recorded |= {key for group in groups for run in group.runs for key in run.series}
    shown = {chart: title for chart, title in titles(groups).items() if chart.key in recorded}
    if not shown:
        raise UserError(
            f"{len(groups)} curves cannot be told apart. Name at most {MAX_CURVES}, not counting "
            "seeds, or write a table: .md, .tex, .csv or .html."
        )
    columns = 2 if len(shown) == 4 else min(3, len(shown))
    rows = math.ceil(len(shown) / columns)
    in_legend = groups if len(groups) <= MAX_CURVES else []
    with _style() as caught:
        size = 4.2 * max(2, columns), 2.7 * rows + 0.25 * len(in_legend)
        figure = Figure(size, layout="constrained")
        for place, (chart, title) in enumerate(shown.items(), 1):
            _draw(axes := figure.add_subplot(rows, columns, place), groups, *chart)
            axes.set_title(textwrap.fill(title, 43), loc="left", fontsize=11)
        if in_legend:
            lines = [Line2D([], [], color=colour(index), lw=3) for index in range(len(groups))]
            legend = figure.legend(lines, ["run"] * len(lines), loc="outside lower left")
            _name_entries(legend, [*map(_legend_entry, groups)])
        figure.savefig(path, format=kind, dpi=130, metadata=_METADATA[kind])
    if kind != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        console.warn("The font lacks some characters of the names. An .svg or .html has them all.")


def _legend_entry(group: Group) -> str:
    model = f": {_label(group.runs[0].model, 64)}" if group.runs[0].model else ""
    seeds = f" (mean ± deviation of {len(group.runs)} seeds)" if group.runs[1:] else ""
    sample = results.scope(group.runs[0], "valid", "", is_mixed=False)
    return _label(group.name, 40) + model + seeds + (f"; validation{sample}" if sample else "")


def _name_entries(legend: Legend, names: list[str]) -> None:
    """Set afterwards, because a legend leaves out a label that starts with an underscore."""
    legend.set_frame_on(False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _label(name: str, most: int) -> str:
    """One line that any font and XML can take."""
    name = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
    return name if len(name) <= most else f"…{name[1 - most :]}"


def _draw(
    axes: Axes, groups: list[Group], key: str, objective: str | None = None, task: str | None = None
) -> None:
    split = "valid" if key.startswith("valid_") else "train"
    inks = {
        colour(index): group
        for index, group in enumerate(groups[:MAX_CURVES])
        if objective in (None, group.runs[0].objective)
        if task in (None, group.runs[0].tasks.get(split))
    }
    if key == _SWEEP:
        _draw_sweep(axes, groups)
    elif key == _TEST:
        _draw_test_scores(axes, inks)
    else:
        _draw_curves(axes, inks, key)


def _draw_sweep(axes: Axes, groups: list[Group]) -> None:
    """A line for each choice of the other settings."""
    swept, others = grouping.swept_setting(groups) or "", grouping.differing_settings(groups)
    values = [float(value) for value in others.pop(swept)]
    lines: dict[str, list[tuple[float, float, float]]] = {}
    table = tables.of(groups)
    for index, spread in enumerate(table.figures[table.result or ""]):
        assert spread
        point = np.clip(
            [values[index], spread.mean, spread.deviation or 0], -_MAX_DRAWN, _MAX_DRAWN
        )
        choice = ", ".join(own[index] or "default" for own in others.values())
        lines.setdefault(choice, []).append(tuple(point))
        if len(groups) <= MAX_CURVES:
            axes.plot(*point[:2], "o", color=colour(index), ms=7, zorder=3)
    styles = itertools.cycle(("-", "--", ":", "-."))
    drawn = []
    for points, style in zip(lines.values(), styles, strict=False):
        x, y, deviations = np.array(sorted(points)).T
        drawn.append(axes.errorbar(x, y, deviations, color="grey", ls=style, marker=".", capsize=3))
    if len(lines) > 1:
        names = [_label(x, 30) for x in lines]
        _name_entries(axes.legend(drawn, ["line"] * len(drawn)), names)
    if 0 < 8 * min(values) <= max(values):
        axes.set_xscale("log")
    if len(ticks := sorted({*values})) <= 8:
        axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
        axes.set_xticks([], minor=True)
    axes.set_xlabel(swept)
    axes.grid(alpha=0.3)


def _test_measure(runs: list[Run]) -> str:
    """Bits per byte compare across tokenizers, but chat data has none."""
    if any("ppl" not in results.measures_of(run) for run in runs):
        return "loss"
    tested = [scores for run in runs if (scores := results.test_scores(run).scores)]
    has_bits = all(any(measure == "bits_per_byte" for measure, _ in scores) for scores in tested)
    return "bits_per_byte" if has_bits else "ppl"


def _test_score(key: tuple[str, str], run: Run) -> float | None:
    return results.test_scores(run).scores.get(key)


def _draw_test_scores(axes: Axes, groups: dict[str, Group]) -> None:
    """The groups come by their colours."""
    measure = _test_measure([run for group in groups.values() for run in group.runs])
    names: list[str] = []
    for ink, group in groups.items():
        row = len(names)
        found = {
            moment: min(spread.mean, _MAX_DRAWN)
            for moment in results.MOMENTS
            if (spread := group.spread(functools.partial(_test_score, (measure, moment))))
        }
        if not found:
            continue
        names.append(_label(group.name, 16))
        axes.plot(list(found.values()), [row] * len(found), color=ink, lw=1.3)
        for moment, value in found.items():
            fill, offset = ("white", 9) if moment == "before" else (ink, -10)
            axes.plot(value, row, "o", color=ink, markerfacecolor=fill, ms=7)
            if len(groups) <= 4:  # more leave no room for figures
                place: dict[str, Any] = {"textcoords": "offset points", "va": "center"}
                axes.annotate(f"{value:#.4g}", (value, row), (0, offset), ha="center", **place)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", alpha=0.3)


def _draw_curves(axes: Axes, groups: dict[str, Group], key: str) -> None:
    runs = [run for group in groups.values() for run in group.runs]
    if not any(key in run.series for run in runs):
        axes.text(0.5, 0.5, "Not recorded", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    is_positive = all((run.values(key) > 0).all() for run in runs)
    is_logarithmic = key in ("grad_norm", _STUDENT) and is_positive
    for ink, group in groups.items():
        if key == _STUDENT and (taught := _thinned(group, _TEACHER)) is not None:
            axes.plot(*taught.mean(0).T, "--", color=ink, lw=1.3)
        if key == "loss" and (validated := _thinned(group, "valid_loss")) is not None:
            x, y = validated.mean(0).T
            marker = "o" if len(x) < 30 else ""
            axes.plot(x, y, "--", color=ink, lw=1.3, marker=marker, ms=4, mfc="white", zorder=3)
        if (points := _thinned(group, key)) is None:
            continue
        x, y = points.mean(0).T
        is_behind = key == "loss" and "valid_loss" in group.runs[0].series
        marker = "o" if len(x) < 30 else ""
        axes.plot(x, y, color=ink, lw=1.3, marker=marker, ms=3, alpha=0.55 if is_behind else 1)
        if len(points) > 1:
            seeds = points[:, :, 1]
            deviation = seeds.std(0, ddof=1)
            # One seed's spike takes the band below zero, which a logarithmic axis cannot show.
            lower = np.maximum(y - deviation, seeds.min(0)) if is_logarithmic else y - deviation
            axes.fill_between(x, lower, y + deviation, color=ink, alpha=0.25, lw=0)
        elif key == "valid_reward":
            _draw_standard_errors(axes, group.runs[0], ink)
    axes.set_xlabel("tokens")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        if high > 4 * low:
            axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.yaxis.set_minor_formatter("{x:g}" if high < 300 * low else "")
    elif key.partition("/")[0] in ("loss", "valid_loss"):
        _fit_losses(axes)
    elif key in ("lr", "tokens_per_s"):
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax or 1)
        axes.yaxis.set_major_formatter("{x:g}" if key == "lr" else "{x:,.0f}")


def _draw_standard_errors(axes: Axes, run: Run, ink: str) -> None:
    points = run.series["valid_reward"].clip(-_MAX_DRAWN, _MAX_DRAWN)
    errors = [figures.get(rewards.ERROR, 0) for figures in run.rewards.get("valid", {}).values()]
    if len(errors) == len(points) <= MAX_POINTS:
        x, y = points.T
        axes.errorbar(x, y, np.clip(errors, 0, _MAX_DRAWN), fmt="none", color=ink, alpha=0.5)


def _thinned(group: Group, key: str) -> np.ndarray | None:
    """Shaped (runs, points, 2). A point of a long curve is the mean of its neighbours."""
    if (curves := group.curves(key)) is None:
        return None
    count = min(curves.shape[1], MAX_POINTS)
    parts = np.array_split(curves.clip(-_MAX_DRAWN, _MAX_DRAWN), count, 1)
    return np.stack([part.mean(1) for part in parts], axis=1)


def _fit_losses(axes: Axes) -> None:
    """Neither the fall from the first loss nor a run that diverged may flatten the rest."""
    curves = [np.asarray(line.get_xydata()) for line in axes.lines]
    later = np.concatenate([rows[rows[:, 0] >= _EARLY * rows[-1, 0], 1] for rows in curves])
    diverged = 2 * max(rows[0, 1] for rows in curves)
    later = later[later <= diverged]
    lowest, highest = axes.dataLim.ymin, diverged
    if len(later) and later.max() > later.min():
        highest = later.max() + 0.3 * (later.max() - lowest)
    if lowest < highest < axes.dataLim.ymax:
        axes.set_ylim(lowest - 0.05 * (highest - lowest), highest)


@contextmanager
def _style() -> Iterator[list[warnings.WarningMessage]]:
    with matplotlib.rc_context(), warnings.catch_warnings(record=True) as caught:
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False)  # a $ in a run's name is a dollar sign
        matplotlib.rc("svg", fonttype="none", hashsalt=seal.SIGNATURE)
        matplotlib.rc("pdf", fonttype=42)  # publishers refuse the default, Type 3
        matplotlib.rc("axes.spines", top=False, right=False)
        warnings.filterwarnings("always", "Glyph")
        yield caught
