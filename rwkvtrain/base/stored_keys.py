"""Fields whose key in our stored files is another than their name. The formats fix the keys."""

import dataclasses
from typing import Any

_KEYS = {"data_version": "reading", "read_warnings": "findings"}
_NAMES = {key: name for name, key in _KEYS.items()}


def to_stored(record: Any) -> dict[str, Any]:
    return {_KEYS.get(name, name): value for name, value in dataclasses.asdict(record).items()}


def from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    return {_NAMES.get(key, key): value for key, value in stored.items()}
