"""Rows from Python or Arrow, as the lines of a JSONL file would have them."""

import datetime
import decimal
import json
import operator
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError, first_line

_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)


def is_dataset(value: object) -> bool:
    return hasattr(value, "features")


def without_inner_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each object in a column the keys of all the others, as nulls."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        return [stripped(item) for item in value] if isinstance(value, list) else value

    return {name: stripped(value) for name, value in row.items()}


def encode(keyword: str, records: Iterable[Any], ascii_only: bool = False) -> Iterator[str]:
    encoder = json.JSONEncoder(ensure_ascii=ascii_only, default=_plain)
    is_arrow, index = is_dataset(records), -1
    with console.progress(f"Saving {keyword}", operator.length_hint(records)) as advance:
        for index, record in enumerate(records):
            if index == 0 and isinstance(record, str) and os.path.isfile(record):  # noqa: PTH113
                console.warn(f"{keyword}= holds texts, so the name {record!r} is not opened.")
            if is_arrow and isinstance(record, dict):
                record = without_inner_nulls(record)
            try:
                yield encoder.encode(record) + "\n"
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(
                    f"{keyword}[{index}] cannot be read: {first_line(error)}. Keep only texts, "
                    "numbers, lists and dicts."
                ) from None
            advance(1)
    if index < 0:
        raise UserError(f"{keyword}= is empty. Pass at least one text or record.")


def _plain(value: Any) -> Any:
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    raise TypeError(f"it has a value of type {type(value).__name__}")
