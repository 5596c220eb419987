"""Data version 1: how the first release read data, so that its runs resume on the same tokens.

It drops fields and misreads some tables, and must go on doing so. No new run uses it.
"""

import glob
import itertools
import json
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.data.readers import records, tables, walking
from rwkvtrain.data.readers.messages import Conversation, Message, text_of
from rwkvtrain.data.readers.records import Located
from rwkvtrain.data.readers.shapes import TextPart
from rwkvtrain.data.readers.streams import Stream
from rwkvtrain.data.readers.version2 import SecondReader
from rwkvtrain.data.tokenization.chat import Rendering
from rwkvtrain.data.tokenization.templated import TemplatedTokenizer
from rwkvtrain.data.tokenization.tokenizers import Segments, Tokenizer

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


class FirstReader(SecondReader):
    what_changed = "add BOS, and use more fields of a chat"
    lone_cr = "\r"
    skips_repeated_files = refuses_lfs_pointers = False
    adds_bos = drops_unscored_chats = holds_out_of_each_file = False

    def is_no_data(self, name: str) -> bool:
        return False

    def folders_under(self, root: Path, excluded: Set[Path]) -> Iterator[Path]:
        """Once for every link that leads to them."""
        yield root
        excluded = excluded | {root.resolve()}
        for child in walking.children(root):
            if child.is_dir() and child.resolve() not in excluded:
                yield from self.folders_under(child, excluded)

    def matches(self, root: Path, parts: tuple[str, ...], excluded: Set[Path]) -> Iterator[Path]:
        names = glob.glob("/".join(parts), root_dir=root, recursive=True)  # noqa: PTH207
        return (root / name for name in names)

    def read_records(
        self, stream: Stream, text_key: str | None
    ) -> Iterator[TextPart | Conversation]:
        if stream.format == "csv":
            found = _table(stream, text_key)
        elif stream.format == "parquet":
            found = records.read_parquet(stream, lambda types: _choose_fields([*types], text_key))
        else:
            found = (records.read_json if stream.format == "json" else records.read_jsonl)(stream)
        for record, where in found:
            yield from _parse(record, where, text_key)

    def render(self, conversation: Conversation, tokenizer: Tokenizer) -> Rendering:
        return _render(conversation, tokenizer)

    def cache_key(self, tokenizer: Tokenizer) -> object:
        return tokenizer.chat_template


def _table(stream: Stream, text_key: str | None) -> Iterator[Located]:
    lines = records.read_lines(stream)
    head = list(itertools.islice(lines, tables.HEADER_WITHIN))
    candidates = [
        (number, *tables.split_line(stream.name, line))
        for number, line in enumerate(head, 1)
        if tables.has_content(line)
    ]
    if not candidates:
        return
    usable = (found for found in candidates if _choose_fields(found[2], text_key))
    number, delimiter, header = next(usable, candidates[0])
    for row in tables.read_rows(stream.name, head, lines, number, delimiter, len(header)):
        cells = [delimiter.join(row.cells)] if len(header) == 1 else row.cells[: len(header)]
        is_header = [cell.strip() for cell in row.cells] == header
        if any(cell.strip(" \t\x1a") for cell in cells) and not is_header:
            yield dict(itertools.zip_longest(header, cells, fillvalue="")), row.where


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


def _parse(record: Any, where: str, text_key: str | None) -> Iterator[TextPart | Conversation]:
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
        ):
            # An object that wraps the records, as in {"data": [...]}.
            for inner in lists[0]:
                yield from _parse(inner, where, text_key)
            return
        found = ", ".join(repr(name[:40]) for name in list(record)[:20]) or "none"
        raise UserError(
            f"{where} has no field {text_key or 'text'!r}. The fields found: {found}. "
            "Choose one with --text_key."
        )
    values = [record[name] for name in names]
    system = values.pop() if len(names) > 1 and names[-1].strip().lower() == "system" else None
    if len(values) > 1:
        *asked, answer = (text_of(value, where) for value in values)
        question = "\n\n".join(part for part in asked if part.strip())
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    elif _holds_turns(names[0], values[0], text_key):
        turns = _turns(values[0], where)
    else:
        if (text := text_of(values[0], where)).strip():
            yield TextPart(text, True)
        return
    opening = [{"role": "system", "content": text_of(system, where)}] if system else []
    yield Conversation(opening + turns, where)


def _holds_turns(name: str, value: Any, text_key: str | None) -> bool:
    if isinstance(value, list):
        return all(isinstance(turn, dict) for turn in value)
    return text_key is None and name.strip().lower() != "text"


def _turns(value: Any, where: str) -> list[Message]:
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
    return [turn | {"content": text_of(turn["content"], where)} for turn in turns]


def _render(conversation: Conversation, tokenizer: Tokenizer) -> Rendering:
    messages, where, answers = conversation.messages, conversation.where, conversation.answers()
    segments: Segments = []
    if not tokenizer.chat_template:
        for index, message in enumerate(messages):
            segments.append((f"{message['role'].capitalize()}:", False))
            segments.append((f" {message['content'].strip()}\n\n", index in answers))
        return Rendering(segments)
    whole = _apply(tokenizer, messages, where)
    done = 0
    for index in answers:
        asked = _apply(tokenizer, messages[:index], where, ask=True) if index else ""
        answered = _apply(tokenizer, messages[: index + 1], where)
        if asked and whole.startswith(asked) and whole.startswith(answered):
            start, end = len(asked), len(answered)
        else:
            start, end = _locate(tokenizer, messages, index, whole, where)
        segments += [(whole[done:start], False), (whole[start:end], True)]
        done = end
    return Rendering([*segments, (whole[done:], False)])


def _locate(
    tokenizer: Tokenizer, messages: list[Message], index: int, whole: str, where: str
) -> tuple[int, int]:
    """An answer's place, for templates that write a turn differently when it is the last."""
    marker = "\ue000"
    marked = [*messages[:index], messages[index] | {"content": marker}, *messages[index + 1 :]]
    before, found, after = _apply(tokenizer, marked, where).rpartition(marker)
    if not (found and whole.startswith(before) and whole.endswith(after)):
        raise UserError(
            f"{where}: the chat template does not show where an answer starts and ends. "
            "Pass a copy of tokenizer.json alone as --tokenizer, to use the User/Assistant form."
        )
    assert isinstance(tokenizer, TemplatedTokenizer)
    eos_token = tokenizer.special_tokens.get("eos_token", "")
    return len(before), len(whole) - len(after.removeprefix(eos_token))


def _apply(tokenizer: Tokenizer, messages: list[Message], where: str, ask: bool = False) -> str:
    assert isinstance(tokenizer, TemplatedTokenizer)
    try:
        return tokenizer.render_chat(messages, add_generation_prompt=ask)
    except Exception as error:  # templates raise what they like
        raise UserError(
            f"{where}: the tokenizer's chat template refuses this conversation "
            f"({first_line(error)}). Mend or remove it."
        ) from None
