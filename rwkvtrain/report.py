"""Chart one run, or compare several, as an HTML page or a PNG."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli, flags


def _report(argv: list[str]) -> None:
    settings = flags.parse("report", argv)
    if not settings.names:
        raise UserError("No run is named. Pass each run's folder: rwkvtrain report runs/a runs/b")
    target = Path(settings.output or "report.html").expanduser()
    if target.suffix.lower() not in (".html", ".htm", ".png"):
        raise UserError(f"--output {target} must end in .html or .png.")

    from rwkvtrain.tools.report import charts, history, page

    if target.exists():
        with target.open("rb") as file:
            if charts.MARK.encode() not in file.read(1024):
                raise UserError(f"{target} exists, and is no report. Choose another --output.")
    runs = history.read_all(settings.names)
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.publish_file(Path(os.path.realpath(target))) as draft:
        if target.suffix.lower() == ".png":
            charts.write_png(runs, draft)
        else:
            draft.write_text(page.render(runs), encoding="utf-8", errors="replace")
    console.say(f"Wrote {console.count(len(runs), 'run')} to {target}")


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_report, argv)


if __name__ == "__main__":
    sys.exit(main())
