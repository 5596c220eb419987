"""The charts, drawn by matplotlib."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator

from rwkvtrain.base import console
from rwkvtrain.tools.report import results
from rwkvtrain.tools.report.history import Run

MARK = "rwkvtrain report"  # in every page and figure that we write
PDF_START = b"%PDF-1.4\n%\xac\xdc \xab\xba\n"  # matplotlib's own
TITLES = {
    "loss": "Training loss (nats per token)",
    "valid_loss": "Validation loss (nats per token)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Throughput (tokens/s)",
}
MAX_POINTS = 300
MAX_SOURCES = 12
_MAX_DRAWN = 1e100  # matplotlib's sums overflow near the largest float
_TEST = "test"  # the key of the one chart that is no curve
_METADATA: dict[str, dict[str, str | None]] = {  # no dates, so the same runs give the same file
    "png": {"Software": MARK},
    "svg": {"Title": MARK, "Date": None},
    "pdf": {"Creator": MARK, "CreationDate": None},
}


def titles(runs: list[Run]) -> dict[str, str]:
    """By key, the charts that these runs get."""
    losses = {key: title for key, title in TITLES.items() if key.endswith("loss")}
    if any("test_loss_before" in run.series for run in runs):
        measure = results.MEASURES[_test_measure(runs)].lower()
        losses[_TEST] = f"Test {measure}, before (○) and after (●)"
    sources = list(dict.fromkeys(source for run in runs for source in run.sources))
    if len(sources) > MAX_SOURCES:
        console.say(f"The first {MAX_SOURCES} sources are charted. The tables have them all.")
    for source in sources[:MAX_SOURCES]:
        losses[f"valid_loss/{source}"] = f"Validation loss: {_label(source, 26)}"
    return losses | TITLES


def colour(index: int) -> str:
    """Ten strong colours, then their pale twins."""
    return to_hex(matplotlib.colormaps["tab20"](2 * (index % 10) + index // 10))


def svg(runs: list[Run], key: str) -> str:
    with _style():
        figure, text = Figure((5.4, 3.3), layout="constrained"), io.StringIO()
        _draw(figure.subplots(), runs, key)
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=nothing)
    return "<svg" + text.getvalue().partition("<svg")[2]


def write(runs: list[Run], path: Path, kind: str) -> None:
    """All the charts that have something to show, as one figure."""
    recorded = {_TEST, "loss", *(key for run in runs for key in run.series)}
    shown = {key: title for key, title in titles(runs).items() if key in recorded}
    columns = 2 if len(shown) == 4 else min(3, len(shown))
    rows = math.ceil(len(shown) / columns)
    with _style() as caught:
        size = 4.2 * max(2, columns), 2.7 * rows + 0.25 * len(runs)
        figure = Figure(size, layout="constrained")
        for place, (key, title) in enumerate(shown.items(), 1):
            _draw(axes := figure.add_subplot(rows, columns, place), runs, key)
            axes.set_title(title, loc="left", fontsize=11)
        _add_legend(figure, runs)
        figure.savefig(path, format=kind, dpi=130, metadata=_METADATA[kind])
    if kind != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        console.warn("The font lacks some characters of the names. An .svg or .html has them all.")


def _add_legend(figure: Figure, runs: list[Run]) -> None:
    lines = [Line2D([], [], color=colour(index), lw=3) for index in range(len(runs))]
    legend = figure.legend(lines, ["run"] * len(runs), loc="outside lower left", frameon=False)
    # Set afterwards, because a legend leaves out a label that starts with an underscore.
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set_text(_label(run.name, 40) + (f": {_label(run.model, 64)}" if run.model else ""))


def _label(name: str, most: int) -> str:
    """One line that any font and XML can take."""
    name = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
    return name if len(name) <= most else f"…{name[1 - most :]}"


def _draw(axes: Axes, runs: list[Run], key: str) -> None:
    if key == _TEST:
        _draw_test_scores(axes, runs)
    else:
        _draw_curves(axes, runs, key)


def _test_measure(runs: list[Run]) -> str:
    """Bits per byte compare across tokenizers, but chat data has none."""
    tested = [scores for run in runs if (scores := results.test_scores(run).scores)]
    has_bits = all(any(measure == "bits_per_byte" for measure, _ in scores) for scores in tested)
    return "bits_per_byte" if has_bits else "ppl"


def _draw_test_scores(axes: Axes, runs: list[Run]) -> None:
    measure, names = _test_measure(runs), list[str]()
    for index, run in enumerate(runs):
        scores, row, ink = results.test_scores(run).scores, len(names), colour(index)
        found = {
            when: min(value, _MAX_DRAWN)
            for (name, when), value in scores.items()
            if name == measure
        }
        if not found:
            continue
        names.append(_label(run.name, 16))
        axes.plot(list(found.values()), [row] * len(found), color=ink, lw=1.3)
        for moment, value in found.items():
            fill, offset = ("white", 9) if moment == "before" else (ink, -10)
            axes.plot(value, row, "o", color=ink, markerfacecolor=fill, ms=7)
            if len(runs) <= 4:  # more leave no room for figures
                place: dict[str, Any] = {"textcoords": "offset points", "va": "center"}
                axes.annotate(f"{value:#.4g}", (value, row), (0, offset), ha="center", **place)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", alpha=0.3)


def _draw_curves(axes: Axes, runs: list[Run], key: str) -> None:
    if not any(key in run.series for run in runs):
        axes.text(0.5, 0.5, "Not recorded", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    for index, run in enumerate(runs):
        if key in run.series:
            rows = run.series[key].clip(-_MAX_DRAWN, _MAX_DRAWN)
            x, y = np.array(
                [part.mean(0) for part in np.array_split(rows, min(len(rows), MAX_POINTS))]
            ).T
            axes.plot(x, y, color=colour(index), lw=1.3, marker="o" if len(x) < 30 else "", ms=3)
    axes.set_xlabel("tokens")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if key == "grad_norm" and all((run.values(key) > 0).all() for run in runs):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        if high > 4 * low:
            axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        axes.yaxis.set_minor_formatter("{x:g}" if high < 300 * low else "")
    elif "loss" in key:  # a run that diverged would flatten all others
        highest = 2 * max(min(run.values(key)[0], _MAX_DRAWN) for run in runs if key in run.series)
        if axes.dataLim.ymax > highest > 0:
            axes.set_ylim(0, highest)
    elif key in ("lr", "tokens_per_s"):
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax or 1)
        axes.yaxis.set_major_formatter("{x:g}" if key == "lr" else "{x:,.0f}")


@contextmanager
def _style() -> Iterator[list[warnings.WarningMessage]]:
    with matplotlib.rc_context(), warnings.catch_warnings(record=True) as caught:
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False)  # a $ in a run's name is a dollar sign
        matplotlib.rc("svg", fonttype="none", hashsalt=MARK)
        matplotlib.rc("pdf", fonttype=42)  # publishers refuse the default, Type 3
        matplotlib.rc("axes.spines", top=False, right=False)
        warnings.filterwarnings("always", "Glyph")
        yield caught
