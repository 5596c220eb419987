"""How a setting is declared: its type, its help, and what may happen to it during a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from rwkvtrain.config import values


class OnResume(Enum):
    FREE = "may change"
    REPORTED = "may change, and the run says so"
    FIXED = "may not change"


@dataclass(frozen=True)
class Flag:
    group: str  # decides which commands take it, and its place in the help
    parse: Callable[[str], object]
    help: str
    metavar: str = "N"
    aliases: tuple[str, ...] = ()
    many: bool = False
    bare: str | None = None  # the value when the flag stands alone
    on_resume: OnResume = OnResume.FREE
    # It describes a machine or a launch. A resume with its own data flags does not inherit it.
    per_launch: bool = False
    # Nodes may differ in it. Where it names data or weights, their contents are compared instead.
    per_node: bool = False


def flag(
    group: str, default: object, parse: Callable[[str], object], text: str, **more: Any
) -> Any:
    return field(default=default, metadata={"flag": Flag(group, parse, text, **more)})


def sources(group: str, text: str, **more: Any) -> Any:
    return flag(group, (), values.name, text, metavar="SOURCE", many=True, **more)


def name(group: str, default: str | None, metavar: str, text: str, **more: Any) -> Any:
    return flag(group, default, values.name, text, metavar=metavar, **more)


def choice(
    group: str, default: str | None, choices: tuple[str, ...], text: str, **more: Any
) -> Any:
    return flag(group, default, values.one_of(*choices), text, metavar="|".join(choices), **more)


def switch(group: str, text: str, **more: Any) -> Any:
    return flag(group, False, values.switch, text, metavar="BOOL", bare="true", **more)
