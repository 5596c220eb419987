"""The charts, drawn by matplotlib."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rwkvtrain.tools.report.history import Run

MARK = "rwkvtrain report"  # near the start of every file that we write
TITLES = {
    "loss": "Training loss (nats per token)",
    "valid_loss": "Validation loss (nats per token)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Throughput (tokens/s)",
}
MOST_POINTS = 300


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


def write_png(runs: list[Run], path: Path) -> None:
    with _style():
        figure = Figure((15, 7.5), layout="constrained")
        *panels, corner = figure.subplots(2, 3).flat
        for axes, (key, title) in zip(panels, TITLES.items(), strict=True):
            _draw(axes, runs, key)
            axes.set_title(title, loc="left")
        lines = [Line2D([], [], color=colour(index), lw=3) for index in range(len(runs))]
        labels = [run.name if len(run.name) < 48 else f"…{run.name[-46:]}" for run in runs]
        corner.legend(lines, labels, loc="center", frameon=False)
        corner.set_axis_off()
        figure.savefig(path, format="png", dpi=110, metadata={"Software": MARK})


def _draw(axes: Axes, runs: list[Run], key: str) -> None:
    if not any(key in run.series for run in runs):
        axes.text(0.5, 0.5, "Not recorded", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    for index, run in enumerate(runs):
        if key in run.series:
            rows = run.series[key]
            x, y = np.array(
                [part.mean(0) for part in np.array_split(rows, min(len(rows), MOST_POINTS))]
            ).T
            axes.plot(x, y, color=colour(index), lw=1.3, marker="o" if len(x) < 30 else "", ms=3)
    axes.set_xlabel("tokens")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if key == "grad_norm" and all((run.values(key) > 0).all() for run in runs):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
    elif key.endswith("loss"):  # a run that diverged would flatten all others
        highest = 2 * max(run.values(key)[0] for run in runs if key in run.series)
        if axes.dataLim.ymax > highest > 0:
            axes.set_ylim(0, highest)
    elif key in ("lr", "tokens_per_s"):
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax or 1)
        axes.yaxis.set_major_formatter("{x:g}" if key == "lr" else "{x:,.0f}")


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False)  # a $ in a run's name is a dollar sign
        matplotlib.rc("svg", fonttype="none", hashsalt=MARK)
        matplotlib.rc("axes.spines", top=False, right=False)
        warnings.filterwarnings("ignore", "Glyph")
        yield
