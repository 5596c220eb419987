"""Records from JSONL, JSON, CSV and Parquet streams, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from rwkvtrain.data.streams import Stream, damage_reported, read_text
from rwkvtrain.errors import UserError, first_line

MAX_RECORD = 32 << 20  # characters
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines

Located = tuple[Any, str]  # a record, and its file and line
# Of a table's field names, those to read; none if the names are no usable header.
ChooseFields = Callable[[list[str]], list[str]]


def read_records(stream: Stream, choose_fields: ChooseFields) -> Iterator[Located]:
    if stream.format == "parquet":
        return _parquet(stream, choose_fields)
    if stream.format == "csv":
        return _csv(stream, choose_fields)
    return _json(stream) if stream.format == "json" else _jsonl(stream)


def _too_large(where: str) -> UserError:
    return UserError(
        f"{where}: a record is over the limit of {MAX_RECORD:,} characters. Look for a missing "
        "quote or line break. A text that long belongs in a .txt file, which has no limit."
    )


def _lines(stream: Stream) -> Iterator[str]:
    """Lines with their ends. A lone CR counts too: old Mac programs write those."""
    pending: list[str] = []
    number = 0
    for block in read_text(stream):
        *whole, rest = re.sub("\r\n?", "\n", block).split("\n")
        if sum(map(len, pending)) + len(whole[0] if whole else rest) > MAX_RECORD:
            raise _too_large(f"{stream.name}, line {number + 1}")
        if whole:
            whole[0], pending = "".join(pending) + whole[0], []
            number += len(whole)
            yield from (line + "\n" for line in whole)
        pending.append(rest)
    if last := "".join(pending):
        yield last


def _jsonl(stream: Stream) -> Iterator[Located]:
    for number, line in enumerate(_lines(stream), 1):
        # Joined Windows files have a BOM at each seam.
        if line := line.strip().strip("\ufeff\x1a"):
            where = f"{stream.name}, line {number}"
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{where} is not valid JSON ({getattr(error, 'msg', 'nested too deeply')}). "
                    "Mend or remove that line. A .jsonl file has one record on each line; name a "
                    "file with indented records .json."
                ) from None
            yield record, where


class _JsonScanner:
    """Takes JSON values off the front of a stream without holding more than one."""

    _GAP = re.compile(r"[\s\ufeff\x1a]*")

    def __init__(self, stream: Stream) -> None:
        self._name, self._blocks = stream.name, read_text(stream)
        self._decoder = json.JSONDecoder(strict=False)
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            gap = self._GAP.match(self._text, self._at)
            self._move_to(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._at += 1
        return found

    def value(self) -> Located:
        self.peek()
        where = self.where
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = "Unterminated" in error.msg or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > MAX_RECORD:
                    raise _too_large(where) from None
                if cut_off and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(first_line(error)) from None
            if end - self._at > MAX_RECORD:
                raise _too_large(where)
            self._move_to(end)
            return value, where

    def invalid(self, problem: str) -> UserError:
        return UserError(f"{self.where} is not valid JSON ({problem}). Mend the file there.")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of a long record linear.
        parts = [self._text[self._at :]]
        wanted = max(1, min(len(parts[0]), MAX_RECORD - len(parts[0]) + 1))
        while wanted > 0 and (block := next(self._blocks, "")):
            parts.append(block)
            wanted -= len(block)
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _json(stream: Stream) -> Iterator[Located]:
    """An array of records, or records one after another."""
    scanner = _JsonScanner(stream)
    while scanner.peek():
        if not scanner.skip("["):
            yield scanner.value()
            continue
        while not scanner.skip("]"):
            yield scanner.value()
            if not scanner.skip(",") and scanner.peek() != "]":
                raise scanner.invalid("expecting ',' or ']'")


def _csv(stream: Stream, choose_fields: ChooseFields) -> Iterator[Located]:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = _lines(stream)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter, header = _find_header(stream.name, head, choose_fields)
    # A text may start with a space, so those are dropped only where the header has them too.
    spaced = 0 < head[skipped - 1].count(f"{delimiter} ") == len(header) - 1
    body = itertools.chain(head[skipped:], lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    for row, where in _csv_rows(stream.name, reader, skipped):
        if len(header) == 1:  # with one column, nothing shows that commas need quotes
            row = [delimiter.join(row)]
        if any(cell.strip() for cell in row[len(header) :]):
            raise UserError(
                f"{where} has {len(row)} fields, and the header {len(header)}. "
                f"Put double quotes around any text that holds {delimiter!r}."
            )
        if any(cell.strip(" \t\x1a") for cell in row) and [cell.strip() for cell in row] != header:
            yield dict(itertools.zip_longest(header, row[: len(header)], fillvalue="")), where


def _find_header(name: str, head: list[str], choose: ChooseFields) -> tuple[int, str, list[str]]:
    """(lines up to and with the header, delimiter, field names). Titles may stand above it."""
    delimiters = "\t" + _DELIMITERS if ".tsv" in name.lower() else _DELIMITERS
    candidates = []
    for number, line in enumerate(head, 1):
        if line.strip(_DELIMITERS + " \n") and not line.lower().startswith("sep="):
            readings = [(mark, next(csv.reader([line], delimiter=mark))) for mark in delimiters]
            mark, cells = max(readings, key=lambda reading: len(reading[1]))
            candidates.append((number, mark, [cell.strip().strip('"') for cell in cells]))
    if not candidates:
        raise UserError(f"{name} has no header. Add a first line that names the fields.")
    return next((found for found in candidates if choose(found[2])), candidates[0])


def _csv_rows(name: str, reader: Any, skipped: int) -> Iterator[tuple[list[str], str]]:
    while True:
        where = f"{name}, line {skipped + reader.line_num + 1}"
        try:
            yield next(reader), where
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_large(where) from None
            raise UserError(
                f"{where} is not valid CSV ({error}). A field that starts with a double quote "
                'must end with one, and write each one inside as "".'
            ) from None


def _parquet(stream: Stream, choose_fields: ChooseFields) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    with damage_reported(stream.name):
        try:
            table = pyarrow.parquet.ParquetFile(stream.data, buffer_size=1 << 20, pre_buffer=False)
            columns = choose_fields(table.schema_arrow.names) or None
            for batch in table.iter_batches(64, columns=columns, use_threads=False):
                for record in batch.to_pylist():
                    where = f"{stream.name}, row {(number := number + 1)}"
                    if any(isinstance(v, str) and len(v) > MAX_RECORD for v in record.values()):
                        raise _too_large(where)
                    yield record, where
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise OSError(first_line(error)) from None
