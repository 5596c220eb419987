"""The `rwkvtrain` command."""

import importlib
import sys
from collections.abc import Sequence

from rwkvtrain import __version__
from rwkvtrain.base.errors import UserError, did_you_mean
from rwkvtrain.config.cli import execute
from rwkvtrain.config.commands import COMMANDS


def main(argv: Sequence[str] | None = None) -> int:
    return execute(_dispatch, argv)


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in COMMANDS:
        return importlib.import_module(f"rwkvtrain.{name}").main(argv[1:])
    if name == "--version":
        print(f"rwkvtrain {__version__}")
    elif name in ("--help", "-h"):
        print("usage: rwkvtrain COMMAND [flags]\n")
        for word, command in COMMANDS.items():
            print(f"  {word:10}{command.summary}")
        print("\n`rwkvtrain COMMAND --help` lists a command's flags.")
    else:
        hint = did_you_mean(name, COMMANDS)
        raise UserError(f"unknown command {name!r}.{hint} The commands: {', '.join(COMMANDS)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
