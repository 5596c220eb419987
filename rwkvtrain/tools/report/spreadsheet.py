"""The results as CSV, with a row for each run."""

import csv
import re
from pathlib import Path
from typing import Any

from rwkvtrain.tools.report import results
from rwkvtrain.tools.report.history import Run

START = '"run","model","steps","tokens","train_loss_last_10",'  # of every file that we write
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")


def write(runs: list[Run], path: Path) -> None:
    rows = [_row(run) for run in runs]
    names = list(dict.fromkeys(name for row in rows for name in row))
    table: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    for setting, values in results.settings_table(runs, differing=True).items():
        for line, value in zip(table, [setting, *values], strict=True):
            line.append(value)
    # Excel takes a file without a byte order mark for the local code page.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_no_formula(cell) for cell in line] for line in table)


def _row(run: Run) -> dict[str, object]:
    row: dict[str, object] = {"run": run.name, "model": run.model}
    row |= {"steps": run.steps, "tokens": run.tokens}
    row["train_loss_last_10"] = results.mean_of_last(run, "loss", 10)
    row["best_valid_loss"], row["best_valid_step"] = results.best_validation(run)
    row["tokens_per_s"], row["seconds_in_steps"] = results.speed(run)
    row["skipped_steps"] = int(results.mean_of_last(run, "skipped") or 0)
    for found in results.comparisons(run):
        for measure in results.measures_of(run):
            for moment in results.MOMENTS:
                name = results.key_of(f"{found.split}_{measure}_{moment}", found.source)
                row[name] = found.scores.get((measure, moment))
    if run.changes:
        row["changed_on_resume"] = run.changes
    return row


def _no_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
