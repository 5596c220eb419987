"""What a stream holds: documents of text in bounded parts, or conversations."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rwkvtrain.config import Settings
from rwkvtrain.data.records import read_records
from rwkvtrain.data.streams import BLOCK, Stream, read_text
from rwkvtrain.errors import UserError

# In order of preference. Names match in any letter case.
_FORMS = (
    ("text",),
    ("messages",),
    ("conversations",),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEPARATOR_PADDING = 256


@dataclass(frozen=True)
class Text:
    """The next part of a document."""

    text: str
    ends_document: bool


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]  # each with a role and its content
    where: str


def read_documents(stream: Stream, settings: Settings) -> Iterator[Text | Conversation]:
    """Documents that hold only white space are left out."""
    if stream.format == "text":
        yield from _without_blanks(_split(read_text(stream), settings.doc_separator))
        return
    key = settings.text_key
    for record, where in read_records(stream, lambda names: _choose_fields(names, key)):
        yield from _interpret(record, where, key)


def replace_surrogates(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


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


def _choose_fields(names: list[str], text_key: str | None) -> list[str]:
    if text_key in names:
        return [text_key]
    spelled = {name.strip().lower(): name for name in reversed(names)}
    for form in [(text_key.strip().lower(),)] if text_key else _FORMS:
        if all(name in spelled for name in form):
            system = (
                ["system"] if "system" in spelled and not text_key and form != ("text",) else []
            )
            return [spelled[name] for name in (*form, *system)]
    return []


def _interpret(record: Any, where: str, text_key: str | None) -> Iterator[Text | Conversation]:
    if isinstance(record, str):
        record = {text_key or "text": record}
    if not isinstance(record, dict):
        raise UserError(f'{where} is not a record. Write each as {{"text": "..."}}.')
    names = _choose_fields(list(record), text_key)
    if not names:
        lists = [value for value in record.values() if isinstance(value, list) and value]
        if (
            len(lists) == 1
            and isinstance(lists[0][0], dict)
            and _choose_fields(list(lists[0][0]), text_key)
        ):  # {"data": [records]}
            for inner in lists[0]:
                yield from _interpret(inner, where, text_key)
            return
        found = ", ".join(repr(name[:40]) for name in list(record)[:20]) or "none"
        raise UserError(
            f"{where} has no field {text_key or 'text'!r}. The fields found: {found}. "
            "Choose one with --text_key."
        )
    values = [record[name] for name in names]
    system = values.pop() if len(names) > 1 and names[-1].strip().lower() == "system" else None
    if len(values) > 1:
        *asked, answer = (_string(value, where) for value in values)
        question = "\n\n".join(part for part in asked if part.strip())
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    elif _holds_turns(names[0], values[0], text_key):
        turns = _turns(values[0], where)
    else:
        if (text := _string(values[0], where)).strip():
            yield Text(text, True)
        return
    opening = [{"role": "system", "content": _string(system, where)}] if system else []
    yield Conversation(opening + turns, where)


def _holds_turns(name: str, value: Any, text_key: str | None) -> bool:
    if isinstance(value, list):
        return all(isinstance(turn, dict) for turn in value)
    return text_key is None and name.strip().lower() != "text"


def _turns(value: Any, where: str) -> list[dict[str, str]]:
    turns = []
    try:
        for turn in json.loads(value) if isinstance(value, str) else value:  # as in a CSV cell
            role = (turn.get("role") or turn["from"]).strip().lower()
            content = turn["content"] if "content" in turn else turn["value"]
            if isinstance(content, list):
                content = "".join(part["text"] for part in content)
            turns.append({"role": _ROLES.get(role, role), "content": content})
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f'{where}: messages must be a list of {{"role": "user", "content": "..."}}, with text '
            "only. Mend or remove that record."
        ) from None
    return [turn | {"content": _string(turn["content"], where)} for turn in turns]


def _string(value: Any, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str | int | float):
        raise UserError(
            f"{where} holds a {type(value).__name__} where text should be. "
            "Mend that record, or choose another field with --text_key."
        )
    return replace_surrogates(str(value)).replace("\r\n", "\n")
