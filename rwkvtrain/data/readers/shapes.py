"""What a record means: a text, or a conversation in the shape of one of the usual data sets."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rwkvtrain.base.errors import UserError
from rwkvtrain.data.readers import messages
from rwkvtrain.data.readers.messages import Conversation, ConversationBuilder
from rwkvtrain.data.readers.read_warnings import ReadWarnings

# The fields that make a record, in order of preference. Names match in any letter case.
_SHAPES = (
    ("text",),
    ("messages",),
    ("conversations",),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("conversation",),
    ("question", "response"),
    ("query", "response"),
    ("query", "answer"),
    ("prompt", "answer"),
    ("prompt", "output"),
    ("input", "output"),
    ("prompt", "chosen"),
    ("question", "chosen"),
    ("instruction", "chosen"),
    ("chosen",),
)
_CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_VERDICTS = ("label", "kto_tag", "weight")
_OPTIONS = "chat_template_kwargs"
_KNOWN = {name for shape in _SHAPES for name in shape}
_KNOWN |= {*_CONTEXT, *_SYSTEM, *_TOOLS, *_VERDICTS, _OPTIONS, "history", "rejected"}


@dataclass(frozen=True)
class TextPart:
    """The next part of a document."""

    text: str
    ends_document: bool


class Fields:
    """A record's fields in any letter case, and which of them nobody has taken."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.untaken = dict(record)
        self._spelled = {_plain(name): name for name in reversed(record)}

    def take(self, name: str) -> Any:
        return self.untaken.pop(name if name in self.untaken else self._spelled.get(name, ""), None)


class RecordParser:
    def __init__(self, text_key: str | None, read_warnings: ReadWarnings) -> None:
        self._text_key, self.read_warnings = text_key, read_warnings

    def shape_of(self, names: Collection[str]) -> tuple[str, ...]:
        """The fields that make a record of these, or none."""
        if self._text_key and self._text_key in names:
            return (self._text_key,)
        present = set(map(_plain, names))
        shapes = [(_plain(self._text_key),)] if self._text_key else _SHAPES
        return next((shape for shape in shapes if present.issuperset(shape)), ())

    def knows(self, name: str) -> bool:
        return _plain(name) in _KNOWN or _plain(name) == _plain(self._text_key or "text")

    def wraps_records(self, name: str, first_item: Any) -> bool:
        """Whether a list under this name is the records of a file, as in {"data": [...]}."""
        is_record = isinstance(first_item, dict) and bool(self.shape_of(first_item))
        return is_record and not self.shape_of([name])

    def note_unused(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if messages.holds_text(value):
                self.read_warnings.note("field", name)

    def parse(self, record: Any, where: str) -> Iterator[TextPart | Conversation]:
        if isinstance(record, str):
            record = {self._text_key or "text": record}
        elif is_turns(record):
            record = {self._text_key or "messages": record}
        if not isinstance(record, dict):
            raise UserError(f'{where} is not a record. Write each as {{"text": "..."}}.')
        record = {name: None if messages.is_missing(x) else x for name, x in record.items()}
        # A table gives every row all the columns, also those that only other rows fill.
        filled = [name for name, value in record.items() if value not in (None, "")]
        if not (shape := self.shape_of(filled) or self.shape_of(record)):
            yield from self._unwrap(record, where)
            return
        fields = Fields(record)
        values = [fields.take(name) for name in shape]
        is_text_field = len(shape) == 1 and (self._text_key or shape in (("text",), ("chosen",)))
        if not is_text_field or is_turns(values[0]):
            yield self.conversation(shape, values, fields, where)
        elif (text := messages.text_of(values[0] if values[0] != [] else "", where)).strip():
            if messages.is_zero(weight := fields.take("weight")):
                self.read_warnings.note("bad", "weight: 0")
            else:
                self.note_unused({"weight": weight})
                yield TextPart(text, True)
        self.note_unused(fields.untaken)

    def _unwrap(self, record: dict[str, Any], where: str) -> Iterator[TextPart | Conversation]:
        if not (inner := self.wrapped_records(record, where)):
            found = ", ".join(repr(name[:40]) for name in list(record)[:20]) or "none"
            raise UserError(
                f"{where} has no field {self._text_key or 'text'!r}. The fields found: {found}. "
                "Choose one with --text_key."
            )
        for each, place in inner:
            yield from self.parse(each, place)

    def wrapped_records(self, record: dict[str, Any], where: str) -> list[tuple[Any, str]]:
        """Each with its place; none unless this object only wraps them."""
        lists = {name: value for name, value in record.items() if isinstance(value, list) and value}
        wrapping = [name for name, value in lists.items() if self.wraps_records(name, value[0])]
        if len(wrapping) > 1:
            raise two_sets_of_records(where, *wrapping[:2])
        if not wrapping:
            return []
        self.note_unused({name: value for name, value in record.items() if name not in wrapping})
        return [(x, f"{where}, record {number}") for number, x in enumerate(lists[wrapping[0]], 1)]

    def conversation(
        self, shape: tuple[str, ...], values: list[Any], fields: Fields, where: str
    ) -> Conversation:
        talk = ConversationBuilder(where, self.read_warnings)
        systems = [messages.text_of(fields.take(name), where) for name in _SYSTEM]
        if system := _joined(list(dict.fromkeys(systems))):
            talk.say("system", system)
        _add_history(talk, fields.take("history"), where)
        if shape == ("chosen",):
            _add_answer(talk, values[0], fields)
        elif len(shape) == 1:
            talk.add_turns(values[0] or [])
            # A preference set lists the turns up to the question, and then its two answers.
            if talk.messages[-1:] and talk.messages[-1]["role"] != "assistant":
                _add_answer(talk, fields.take("chosen"), fields)
        else:
            _add_question(talk, values[0], fields, where)
            _add_answer(talk, values[1], fields)
        if self._is_marked_bad(shape, fields):
            talk.score_none_so_far()
        if len(talk.messages) > 1 and talk.messages[0] == talk.messages[1] and system:
            talk.remove(0)  # the field only repeated the first turn
        tools = messages.read_tools(fields.take(_TOOLS[0]) or fields.take(_TOOLS[1]), where)
        options = messages.structure_of(fields.take(_OPTIONS) or {}, where) or {}
        if not isinstance(options, dict):
            raise UserError(f"{where}: {_OPTIONS} must be an object. Mend that record.")
        return Conversation(talk.messages, where, frozenset(talk.unscored), tools, options)

    def _is_marked_bad(self, shape: tuple[str, ...], fields: Fields) -> bool:
        for name in _VERDICTS:
            verdict = fields.take(name)
            # Outside KTO's shape, a label of 0 is a class like any other.
            zero_is_bad = name != "label" or "completion" in shape
            if messages.is_false(verdict) or (zero_is_bad and messages.is_zero(verdict)):
                self.read_warnings.note("bad", f"{name}: {str(verdict).lower()}")
                return True
            if str(verdict).strip().lower() not in ("true", "1", "1.0"):
                self.note_unused({name: verdict})
        return False


def two_sets_of_records(where: str, first: str, second: str) -> UserError:
    return UserError(
        f"{where} holds data under both {first[:40]!r} and {second[:40]!r}. Save each in a file "
        "of its own."
    )


def _add_history(talk: ConversationBuilder, history: Any, where: str) -> None:
    """Pairs of question and answer, or turns. Their answers are scored, as in LLaMA-Factory."""
    history = messages.structure_of(history or [], where)
    if is_turns(history):
        talk.add_turns(history)
        return
    for pair in history if isinstance(history, list) else [history]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(
                f'{where}: history must be a list of ["question", "answer"]. Mend that record.'
            )
        talk.say("user", pair[0])
        talk.say("assistant", pair[1])


def _add_question(talk: ConversationBuilder, question: Any, fields: Fields, where: str) -> None:
    if is_turns(question):
        talk.add_turns(question)
        talk.score_none_so_far()  # as in TRL, only the completion is learned
        return
    parts = [question]
    for name in _CONTEXT:
        context = fields.take(name)
        passages = context if isinstance(context, list) else [context]
        if any(isinstance(passage, list | dict) for passage in passages):
            fields.untaken[name] = context
        else:
            parts += passages
    talk.say("user", _joined([messages.text_of(part, where) for part in parts]))


def _add_answer(talk: ConversationBuilder, answer: Any, fields: Fields) -> None:
    if answer is None:
        return
    if is_turns(answer) or is_turns([answer]):
        before = len(talk.messages)
        talk.add_turns(answer)
        _drop_repeated_question(talk, before)
        return
    extras = {name: fields.take(name) for name in ("reasoning_content", "tool_calls")}
    talk.add_turns([{"role": "assistant", "content": answer} | extras])


def _drop_repeated_question(talk: ConversationBuilder, before: int) -> None:
    """Preference sets often give the whole conversation as the answer, and its question again."""
    asked, added = talk.messages[:before], talk.messages[before:]
    questions = [index for index, message in enumerate(added) if message["role"] == "user"]
    if not questions or (asked and asked[-1] not in added):
        return
    repeated = [index for index, message in enumerate(asked) if message in added]
    # Only what follows the last question was preferred.
    talk.unscored |= set(range(before, before + questions[-1]))
    for index in reversed(repeated):
        talk.remove(index)


def is_turns(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)
    )


def _joined(parts: list[str]) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _plain(name: str) -> str:
    return name.strip().lower()
