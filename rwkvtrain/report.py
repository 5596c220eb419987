"""Chart one run, or compare several, as an HTML page, a figure or a table."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli, flags
from rwkvtrain.config.settings import Settings

_KINDS = ("html", "md", "tex", "png", "svg", "pdf", "csv")
_MAX_REPORT = 32 << 20


def run(argv: Sequence[object] = (), /, runs: object = (), **keywords: object) -> dict[str, Any]:
    """Write the report on `runs`: a run, a folder of runs, or a list of either.

    They and the flags may also come as a list of words. The result has `output` and `rows`.
    """
    if isinstance(argv, str | os.PathLike):
        argv = [argv]
    settings = flags.parse("report", cli.words_of(argv), keywords=keywords)
    named = runs if isinstance(runs, list | tuple) else [runs]
    return _report(settings.with_overrides(names=(*settings.names, *map(str, named))))


def _report(settings: Settings) -> dict[str, Any]:
    if not settings.names:
        raise UserError("No run is named. Pass each run's folder: rwkvtrain report runs/a runs/b")
    target = Path(settings.output or "report.html").expanduser()
    kind = "html" if target.suffix.lower() == ".htm" else target.suffix.lower()[1:]
    if kind not in _KINDS:
        raise UserError(
            f"--output {target} must end in .html, .md, .tex, .png, .svg, .pdf or .csv."
        )

    from rwkvtrain.tools.report import charts, groups, history, page, spreadsheet, tables

    if target.exists() and not _is_a_report(target, kind):
        raise UserError(f"{target} exists, and is no report. Choose another --output.")
    runs = history.read_all(settings.names)
    table = tables.of(grouped := groups.by_seed(runs))
    target.parent.mkdir(parents=True, exist_ok=True)
    texts = {
        "html": lambda: page.render(grouped, table),
        "md": lambda: tables.as_markdown(table),
        "tex": lambda: tables.as_latex(table),
    }
    with files.publish_file(Path(os.path.realpath(target))) as draft:
        if kind in texts:
            draft.write_text(texts[kind](), encoding="utf-8", errors="replace")
        elif kind == "csv":
            spreadsheet.write(runs, draft)
        else:
            charts.write(grouped, draft, kind)
    console.say(f"{tables.as_text(table)}\n")
    if groups.may_differ_in_unit(grouped):
        console.say("Losses compare only where the data, tokenizer and objective are the same.")
    console.say(f"Wrote {console.count(len(runs), 'run')} to {target}")
    rows = [
        {"name": group.name, "runs": [run.name for run in group.runs]}
        | {title: x._asdict() for title, column in table.figures.items() if (x := column[index])}
        for index, group in enumerate(grouped)
    ]
    return {"output": str(target), "rows": rows}


def _is_a_report(path: Path, kind: str) -> bool:
    from rwkvtrain.tools.report import charts, spreadsheet, tables

    with path.open("rb") as file:
        data = file.read(_MAX_REPORT)
    if kind == "csv":
        return data.startswith(spreadsheet.START.encode("utf-8-sig"))
    if kind == "pdf":  # a paper that includes one of our figures may have its signature too
        return (
            data.startswith(charts.PDF_START) and f"/Creator ({tables.SIGNATURE})".encode() in data
        )
    if kind in ("md", "tex"):
        return tables.is_ours(data.decode(errors="replace"))
    return tables.SIGNATURE.encode() in data[:1024]


def _print_report(argv: list[str]) -> None:
    _report(flags.parse("report", argv))


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_print_report, argv)


if __name__ == "__main__":
    sys.exit(main())
