"""Chart one run, or compare several, as an HTML page, a figure or a table."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli, flags

_KINDS = ("html", "png", "svg", "pdf", "csv")
_MAX_REPORT = 32 << 20


def _report(argv: list[str]) -> None:
    settings = flags.parse("report", argv)
    if not settings.names:
        raise UserError("No run is named. Pass each run's folder: rwkvtrain report runs/a runs/b")
    target = Path(settings.output or "report.html").expanduser()
    kind = "html" if target.suffix.lower() == ".htm" else target.suffix.lower()[1:]
    if kind not in _KINDS:
        raise UserError(f"--output {target} must end in .html, .png, .svg, .pdf or .csv.")

    from rwkvtrain.tools.report import charts, history, page, spreadsheet

    if target.exists() and not _is_a_report(target, kind):
        raise UserError(f"{target} exists, and is no report. Choose another --output.")
    runs = history.read_all(settings.names)
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.publish_file(Path(os.path.realpath(target))) as draft:
        if kind == "html":
            draft.write_text(page.render(runs), encoding="utf-8", errors="replace")
        elif kind == "csv":
            spreadsheet.write(runs, draft)
        else:
            charts.write(runs, draft, kind)
    console.say(f"Wrote {console.count(len(runs), 'run')} to {target}")


def _is_a_report(path: Path, kind: str) -> bool:
    from rwkvtrain.tools.report import charts, spreadsheet

    with path.open("rb") as file:
        data = file.read(_MAX_REPORT)
    if kind == "csv":
        return data.startswith(spreadsheet.START.encode("utf-8-sig"))
    if kind == "pdf":  # a paper that includes one of our figures may have its mark too
        return data.startswith(charts.PDF_START) and f"/Creator ({charts.MARK})".encode() in data
    return charts.MARK.encode() in data[:1024]


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_report, argv)


if __name__ == "__main__":
    sys.exit(main())
