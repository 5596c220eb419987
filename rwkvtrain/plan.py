"""Say what a run will cost before it starts."""

import sys
from collections.abc import Sequence
from typing import Any

from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli, flags
from rwkvtrain.data import in_memory


def run(argv: Sequence[object] = (), /, **keywords: object) -> dict[str, Any]:
    """What --json prints. The flags come as a list, as keywords or both; keywords win."""
    words = cli.words_of(argv)
    keywords = in_memory.as_files(
        keywords, lambda given: flags.parse("plan", words, keywords=given).data
    )
    return plan(words, keywords)


def plan(words: list[str], keywords: dict[str, object] | None = None) -> dict[str, Any]:
    settings = flags.parse("plan", words, keywords=keywords)
    if settings.data_tokens and not settings.gpus:
        raise UserError("--data_tokens is for --gpus. To time steps here, pass --data_file.")

    from rwkvtrain.planning import summary
    from rwkvtrain.tools.plan import offline, trial

    if settings.gpus:
        return summary.record(offline.forecast(settings), None)
    return summary.record(*trial.forecast(lambda base: flags.parse("plan", words, base, keywords)))


def _describe(result: dict[str, Any]) -> str:
    from rwkvtrain.planning import summary

    return summary.long_form(result)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(
        lambda words: cli.report("plan", words, lambda _: plan(words), _describe), argv
    )


if __name__ == "__main__":
    sys.exit(main())
