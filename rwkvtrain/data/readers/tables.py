"""Records from CSV and TSV files. Whatever `csv.writer` writes is read back."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from rwkvtrain.base.errors import UserError
from rwkvtrain.data.readers import messages, records
from rwkvtrain.data.readers.records import Located
from rwkvtrain.data.readers.shapes import RecordParser
from rwkvtrain.data.readers.streams import Stream

DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # lines
_TURNS = re.compile(r'\[\s*\{.*["\']role["\']\s*:', re.DOTALL)


@dataclass(frozen=True)
class _Line:
    """One of a file's first lines, split at the delimiter that gives the most cells."""

    number: int
    delimiter: str
    cells: list[str]

    @property
    def is_title(self) -> bool:
        return not any(self.cells[1:])


@dataclass(frozen=True)
class CsvRow:
    cells: list[str]
    lines: list[str]  # as they stand in the file
    where: str


def read_table(stream: Stream, parser: RecordParser) -> Iterator[Located]:
    lines = records.read_lines(stream)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    header = _find_header(stream.name, head, parser)
    names, delimiter = _distinct(header.cells), header.delimiter
    file_name = PurePath(stream.name).name
    for row in read_rows(stream.name, head, lines, header.number, delimiter, len(names)):
        if _may_swallow_rows(row, delimiter):
            parser.read_warnings.note("lines", file_name)
        cells = _checked_cells(row, len(names), delimiter)
        if [cell.strip() for cell in cells] == header.cells:
            parser.read_warnings.note("header", file_name)
        elif any(cell.strip(" \t\x1a") for cell in cells):
            fields = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
            yield {name: _value(name, cell, row.where) for name, cell in fields}, row.where


def _value(name: str, cell: str, where: str) -> Any:
    """A cell holds only text, so a prompt or an answer that is a list of turns comes as JSON."""
    if name.lower() in ("prompt", "completion", "chosen", "rejected") and _TURNS.match(cell):
        return messages.structure_of(cell, where)
    return cell


def split_line(name: str, line: str) -> tuple[str, list[str]]:
    """(the delimiter that gives the most cells, those cells)."""
    csv.field_size_limit(max(records.MAX_RECORD, csv.field_size_limit()))
    delimiters = "\t" + DELIMITERS if ".tsv" in name.lower() else DELIMITERS
    splits = [
        (delimiter, next(csv.reader([line], delimiter=delimiter))) for delimiter in delimiters
    ]
    delimiter, cells = max(splits, key=lambda split: len(split[1]))
    return delimiter, [cell.strip().strip('"') for cell in cells]


def has_content(line: str) -> bool:
    """Neither an empty row nor Excel's note of the delimiter."""
    return bool(line.strip(DELIMITERS + " \n")) and not line.lower().startswith("sep=")


def _find_header(name: str, head: list[str], parser: RecordParser) -> _Line:
    """The first row, unless titles stand clearly apart above the table."""
    lines = [
        _Line(number, *split_line(name, line))
        for number, line in enumerate(head, 1)
        if has_content(line)
    ]
    if not lines:
        raise UserError(f"{name} has no header. Add a first line that names the fields.")
    for index, line in enumerate(lines):
        if parser.shape_of(line.cells):
            if index and not _starts_a_table(line, lines[:index], head):
                break
            for title in lines[:index]:
                parser.read_warnings.note("title", head[title.number - 1].strip())
            return line
    return lines[0]


def _starts_a_table(line: _Line, above: list[_Line], head: list[str]) -> bool:
    after_a_gap = above[-1].number < line.number - 1
    if all(title.is_title for title in above):
        below = csv.reader(head[line.number :], delimiter=line.delimiter)
        as_wide_below = len(next(below, [])) == len(line.cells) > 1
        # With a single column, only one line and a gap set a title apart from the rows.
        return as_wide_below or (after_a_gap and (len(line.cells) > 1 or len(above) == 1))
    # A title may hold a comma, but a row of data is as wide as the rows around it.
    widths = (len(title.cells) for title in above if title.delimiter == line.delimiter)
    return after_a_gap and len(line.cells) > max(widths, default=1)


def read_rows(
    name: str, head: list[str], rest: Iterator[str], header_line: int, delimiter: str, width: int
) -> Iterator[CsvRow]:
    """The rows below the header."""
    # A text may start with a space, so those are dropped only where the header has them too.
    spaced = 0 < head[header_line - 1].count(f"{delimiter} ") == width - 1
    taken: list[str] = []

    def noted_lines() -> Iterator[str]:
        for line in itertools.chain(head[header_line:], rest):
            taken.append(line)
            yield line

    reader = csv.reader(noted_lines(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        where = f"{name}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise records.too_large(where) from None
            raise UserError(
                f"{where} is not valid CSV ({error}). A field that starts with a double quote "
                'must end with one, and write each one inside as "".'
            ) from None
        yield CsvRow(cells, taken.copy(), where)
        taken.clear()


def _checked_cells(row: CsvRow, width: int, delimiter: str) -> list[str]:
    if width == 1 and len(row.cells) > 1 and len(row.lines) == 1:
        return [row.lines[0].removesuffix("\n")]  # with one column, nothing needs quotes
    if any(cell.strip() for cell in row.cells[width:]):
        raise UserError(
            f"{row.where} has {len(row.cells)} fields, and the header {width}. "
            f"Put double quotes around any text that holds {delimiter!r}."
        )
    return row.cells


def _may_swallow_rows(row: CsvRow, delimiter: str) -> bool:
    """Whether each line of a quoted field has enough cells to be a row, were the quotes stray."""
    spanning = [cell for cell in row.cells if "\n" in cell]
    if len(spanning) != 1 or '"' in spanning[0]:  # a writer has escaped that quote
        return False
    return all(line.count(delimiter) >= len(row.cells) - 1 for line in row.lines if line.strip())


def _distinct(names: list[str]) -> list[str]:
    """A second column of one name must not replace the first."""
    return [
        f"{name} (column {index + 1})" if name in names[:index] else name
        for index, name in enumerate(names)
    ]
