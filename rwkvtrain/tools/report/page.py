"""One HTML page that needs no script and no other file."""

from collections.abc import Iterable
from html import escape

import numpy as np

from rwkvtrain.base import console
from rwkvtrain.tools.report import charts
from rwkvtrain.tools.report.history import Run

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff;
       max-width: 96em; margin: 0 auto; padding: 1em 1.5em 3em }
h1 { font-size: 1.5em } h2, figcaption { font-size: 1em; font-weight: 600 }
.charts { display: grid; gap: 1.5em; margin-top: 2em;
          grid-template-columns: repeat(auto-fill, minmax(min(26em, 100%), 1fr)) }
figure { margin: 0 } svg { width: 100%; height: auto }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em 1.4em .3em 0; border-bottom: 1px solid #ddd; text-align: left }
td { overflow-wrap: break-word; max-width: 28em }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 50% }
p { color: #555 } details { margin-top: 1.5em } summary { cursor: pointer; font-weight: 600 }
"""


def render(runs: list[Run]) -> str:
    title = escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs"
    names = [
        f'<i style="background:{charts.colour(index)}"></i>{escape(run.name)}'
        for index, run in enumerate(runs)
    ]
    results = [_results(run) for run in runs]
    shown = [key for key in results[0] if any(result[key] for result in results)]
    rows = [(name, [r[key] for key in shown]) for name, r in zip(names, results, strict=True)]
    figures = "".join(
        f"<figure><figcaption>{caption}</figcaption>{charts.svg(runs, key)}</figure>"
        for key, caption in charts.TITLES.items()
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="generator" content="{charts.MARK}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<h1>{title}</h1>
{_table(["Run", *shown], rows)}
<div class="charts">{figures}</div>
<p>Curves of over {charts.MOST_POINTS} points show means of neighbouring steps. Losses compare only
between runs with the same tokenizer and data.</p>
{_settings(runs, names)}
</html>
"""


def _results(run: Run) -> dict[str, str]:
    def figure(values: np.ndarray, form: str) -> str:
        return format(values.mean(), form) if len(values) else ""

    settings, rates = run.settings, run.series.get("tokens_per_s", np.empty((0, 2)))
    rates = rates[rates[:, 1] > 0]
    seconds = (np.diff(rates[:, 0], prepend=0) / rates[:, 1]).sum()
    model = [settings.get(name) for name in ("model_type", "n_layer", "n_embd")]
    skipped = run.values("skipped")[-1:]
    return {
        "Model": "{} {} × {}".format(*model) if all(model) else "",
        "Steps": figure(run.values("step")[-1:], ",.0f"),
        "Tokens": figure(run.series["step"][-1:, 0], ",.0f"),
        "Loss, last 10": figure(run.values("loss")[-10:], ".4f"),
        "Best validation": _best_validation(run),
        "Test loss": figure(run.values("test_loss")[-1:], ".4f"),
        "Tokens/s": f"{rates[-1, 0] / seconds:,.0f}" if seconds > 0 else "",
        "Time in steps": console.duration(seconds) if 0 < seconds < 1e12 else "",
        "Skipped steps": figure(skipped[skipped > 0], ",.0f"),
    }


def _best_validation(run: Run) -> str:
    losses, steps, failed = map(run.values, ("valid_loss", "valid_step", "failed_valid_step"))
    parts = []
    if len(losses):
        step = steps[losses.argmin()]
        when = f"step {step:,.0f}" if step else "step 0, before training"
        if not step and len(losses) > 1:
            when += f"; after it, {losses[1:].min():.4f} at best"
        parts.append(f"{losses.min():.4f} ({when})")
    if len(failed):
        parts.append(f"NaN at step {failed[-1]:,.0f}")
    return "; ".join(parts)


def _settings(runs: list[Run], names: list[str]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = [(f"--{key}", [run.settings.get(key, "") for run in runs]) for key in keys]
    differing = [row for row in rows if len(set(row[1])) > 1 and row[0] != "--proj_dir"]
    heads = ["Setting", *names]
    text = f"<h2>Settings that differ</h2>{_table(heads, differing)}" if differing else ""
    if rows:
        text += f"<details><summary>All settings</summary>{_table(heads, rows)}</details>"
    return text


def _table(heads: list[str], rows: Iterable[tuple[str, list[str]]]) -> str:
    """Heads and each row's first cell are HTML; the other cells are text."""
    lines = ["".join(f"<th>{head}</th>" for head in heads)]
    lines += [
        f"<th>{label}</th>" + "".join(f"<td>{escape(cell) or '–'}</td>" for cell in cells)
        for label, cells in rows
    ]
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<div class="table"><table>{body}</table></div>'
