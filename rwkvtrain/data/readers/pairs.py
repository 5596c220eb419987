"""Preference data: a record as two conversations that share their start."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rwkvtrain.base.errors import UserError
from rwkvtrain.data.readers import messages
from rwkvtrain.data.readers.messages import Conversation, Message
from rwkvtrain.data.readers.read_warnings import DroppedPair, ReadWarnings
from rwkvtrain.data.readers.shapes import Fields, RecordParser, is_turns

SIDES = ("chosen", "rejected")
NO_PAIRS = (
    "Each record needs the fields chosen and rejected, beside a prompt or as whole conversations. "
    "To tune on chats or text, leave out --objective."
)

_SPELLINGS = {side: (side, f"{side}_response") for side in SIDES}
_QUESTIONS = ("prompt", "instruction", "question", "query", "input")
_TURNS = ("conversations", "conversation", "messages")
_TRANSCRIPT_ROLE = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_RECORDS_WITHOUT_A_PAIR = 100  # at the start of a file, after which it is refused


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation


class PairParser(RecordParser):
    def __init__(self, read_warnings: ReadWarnings) -> None:
        super().__init__(None, read_warnings)
        self._records, self._has_seen_a_side = 0, False

    def shape_of(self, names: Collection[str]) -> tuple[str, ...]:
        return SIDES if any(map(_is_a_side, names)) else super().shape_of(names)

    def knows(self, name: str) -> bool:
        return _is_a_side(name) or super().knows(name)

    def parse_pairs(self, record: Any, where: str) -> Iterator[Pair]:
        record = record if isinstance(record, dict) else {}
        has_a_side = any(map(_is_a_side, record))
        if not has_a_side and (inner := self.wrapped_records(record, where)):
            for each, place in inner:
                yield from self.parse_pairs(each, place)
            return
        self._records, self._has_seen_a_side = (
            self._records + 1,
            self._has_seen_a_side or has_a_side,
        )
        if not self._has_seen_a_side and self._records >= _RECORDS_WITHOUT_A_PAIR:
            raise UserError(f"There is no preference pair up to {where}. {NO_PAIRS}")
        if pair := self._pair(record, where):
            yield pair

    def _pair(self, record: dict[str, Any], where: str) -> Pair | None:
        fields = Fields({name: x for name, x in record.items() if not messages.is_missing(x)})
        answers = [_first_of(fields, _SPELLINGS[side]) for side in SIDES]
        if any(answer in (None, "", []) for answer in answers):
            return self._drop("one side", where)
        question, answers = _question_and_answers(fields, answers)
        if not question and not any(name.strip().lower() in _QUESTIONS for name in record):
            question, answers = _shared_words_as_prompt(answers)
        context = fields.untaken | question

        def side(parser: RecordParser, answer: Any) -> tuple[Conversation, Fields]:
            own = Fields(context | {"chosen": answer})
            shape = (*question,) if {*question} & {*_TURNS} else (*question, "chosen")
            return parser.conversation(shape, [own.take(name) for name in shape], own, where), own

        if not question and not all(map(is_turns, answers)):
            return self._drop("no prompt", where)
        chosen, left_over = side(self, answers[0])
        rejected, _ = side(RecordParser(None, ReadWarnings()), answers[1])  # said once is enough
        self.note_unused({name: x for name, x in left_over.untaken.items() if x not in answers})
        return self._scored_after_shared_start(chosen, rejected)

    def _scored_after_shared_start(
        self, chosen: Conversation, rejected: Conversation
    ) -> Pair | None:
        if chosen.messages == rejected.messages:
            return self._drop("equal", chosen.where)
        both = zip(chosen.messages, rejected.messages, strict=False)
        differing = (index for index, (first, second) in enumerate(both) if first != second)
        shared = next(differing, min(len(chosen.messages), len(rejected.messages)))
        sides = [replace(x, unscored=x.unscored | {*range(shared)}) for x in (chosen, rejected)]
        if not all(side.answers() for side in sides):
            return self._drop("one side", chosen.where)
        if any(turn["role"] == "user" for side in sides for turn in side.messages[shared:]):
            return self._drop("two prompts", chosen.where)
        return Pair(*sides)

    def _drop(self, kind: DroppedPair, where: str) -> Pair | None:
        self.read_warnings.note(kind, place_of(where))
        return None


def place_of(where: str) -> str:
    """Without the file's folder, since the cache that keeps it may serve another copy."""
    return where.rpartition("/")[2]


def _is_a_side(name: str) -> bool:
    return any(name.strip().lower() in spellings for spellings in _SPELLINGS.values())


def _first_of(fields: Fields, names: Collection[str]) -> Any:
    return next((x for name in names if (x := fields.take(name)) not in (None, "")), None)


def _question_and_answers(fields: Fields, answers: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """The question is {its field: its value}, or empty if the answers are whole conversations."""
    answers = [_as_turns(answer) or answer for answer in answers]
    for name in _QUESTIONS:
        if (question := fields.take(name)) not in (None, "", []):
            return {name: _as_turns(question) or question}, answers
    if all(is_turns(answer) and len(answer) > 1 for answer in answers):
        return {}, answers
    for name in _TURNS:
        if turns := fields.take(name):
            return {name: turns}, answers
    return {}, answers


def _shared_words_as_prompt(answers: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """As TRL takes two plain texts."""
    if not all(isinstance(answer, str) for answer in answers):
        return {}, answers
    shared = os.path.commonprefix(answers)  # noqa: RUF071
    start = re.sub(r"\S*\Z", "", shared)
    question = {"prompt": start.rstrip()} if start.strip() else {}
    return question, [answer[len(start) :] for answer in answers]


def _as_turns(text: Any) -> list[Message]:
    """Those of a transcript in Anthropic's form. A prompt's last turn is empty."""
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return []
    _, *parts = _TRANSCRIPT_ROLE.split(text)
    turns = [
        {"role": role, "content": content.strip()}
        for role, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    return turns if turns[-1]["content"] else turns[:-1]
