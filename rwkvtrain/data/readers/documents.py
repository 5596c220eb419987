"""What a stream holds: documents of text in bounded parts, or conversations."""

import re
from collections.abc import Iterable, Iterator

from rwkvtrain.config.sections import FIRST_READING, DataConfig
from rwkvtrain.data.readers import first_reading, records, tables
from rwkvtrain.data.readers.messages import Conversation
from rwkvtrain.data.readers.records import Located
from rwkvtrain.data.readers.shapes import Interpreter, Text
from rwkvtrain.data.readers.streams import BLOCK, Stream, read_text

_SEPARATOR_PADDING = 256


def read_documents(stream: Stream, config: DataConfig) -> Iterator[Text | Conversation]:
    """Documents that hold only white space are left out."""
    if stream.format == "text":
        yield from _without_blanks(_split(read_text(stream), config.doc_separator))
    elif config.reading == FIRST_READING:
        yield from first_reading.read_records(stream, config.text_key)
    else:
        interpreter = Interpreter(config.text_key, stream.findings)
        for record, where in _records(stream, interpreter):
            yield from interpreter.interpret(record, where)


def _records(stream: Stream, interpreter: Interpreter) -> Iterator[Located]:
    def columns(types: dict[str, str]) -> list[str]:
        if not interpreter.shape_of(types):
            return []
        # Other columns of text are read only to be counted as unused.
        with_text = [name for name, kind in types.items() if "string" in kind]
        plain_text = [name for name in with_text if "binary" not in types[name]]
        return [name for name in types if interpreter.knows(name) or name in plain_text]

    if stream.format == "parquet":
        rows = records.read_parquet(stream, columns)
        return ((records.without_inner_nulls(row), where) for row, where in rows)
    if stream.format == "csv":
        return tables.read_table(stream, interpreter)
    if stream.format == "json":
        return records.read_json(stream, interpreter)
    return records.read_jsonl(stream)


def _split(blocks: Iterable[str], separator: str | None) -> Iterator[Text]:
    held = ""
    if separator is None:
        yield from (Text(block, False) for block in blocks)
    else:
        pad = rf"[ \t\r]{{0,{_SEPARATOR_PADDING}}}"
        line = re.compile(rf"^{pad}{re.escape(separator.strip())}{pad}\n", re.MULTILINE)
        longest = len(separator) + 2 * _SEPARATOR_PADDING
        before = "\n"  # the character before `held`: a separator must start a line
        for block in blocks:
            text, start = before + held + block, 1
            for match in line.finditer(text, 1):
                yield Text(text[start : match.start()], True)
                start = match.end()
            # A short last line may yet turn out to be a separator.
            end = max(start, text.rfind("\n") + 1)
            end = end if len(text) - end <= longest else len(text)
            yield Text(text[start:end], False)
            before, held = text[end - 1], text[end:]
        if before == "\n" and line.fullmatch(held + "\n"):
            held = ""
    yield Text(held, True)


def _without_blanks(parts: Iterable[Text]) -> Iterator[Text]:
    blank, started = "", False
    for part in parts:
        if started or part.text.strip() or len(blank) > BLOCK:
            yield Text(blank + part.text, part.ends_document)
            blank, started = "", not part.ends_document
        else:
            blank = "" if part.ends_document else blank + part.text
