"""Conversations as text, with the assistant's turns marked for the loss."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rwkvtrain.data.readers.messages import (
    REASONING_KEYS,
    Conversation,
    Message,
    holds_text,
    reasoning_of,
)
from rwkvtrain.data.readers.read_warnings import WarningKind
from rwkvtrain.data.tokenization import templates
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import Segments, Tokenizer

MAX_CONVERSATION = 1 << 20  # characters; the rest lies far beyond any window
_BLANK_LINES = re.compile(r"\n\s*\n")
_OTHERS_TURNS = ("\n\nUser:", "\n\nSystem:", "\n\nTool:")
_WRITTEN_IN_RWKV_FORM = ("role", "content", "tool_calls", "tool_call_id")


@dataclass(frozen=True)
class Rendering:
    segments: Segments
    left_out: list[tuple[WarningKind, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Stops:
    """Where generated text ends."""

    tokens: frozenset[int] = frozenset()
    texts: tuple[str, ...] = ()


def render(conversation: Conversation, tokenizer: Tokenizer) -> Rendering:
    """Through the tokenizer's chat template, or else in RWKV's User/Assistant form."""
    if not tokenizer.chat_template:
        return rwkv_form(conversation)
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    renderer = templates.Renderer(tokenizer, conversation)
    left_out: list[tuple[WarningKind, str]] = [("template", name) for name in renderer.left_out()]
    return Rendering(renderer.segments(MAX_CONVERSATION), left_out)


def ask(conversation: Conversation | str, tokenizer: Tokenizer) -> list[int]:
    """The tokens after which a model that was tuned on `render` gives its next answer."""
    if isinstance(conversation, str):
        conversation = Conversation([{"role": "user", "content": conversation}], "--prompt")
    if tokenizer.chat_template:
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        return tokenizer.encode(templates.Renderer(tokenizer, conversation).prompt()).tolist()
    asked = "".join(text for text, _ in rwkv_form(conversation).segments)
    return tokenizer.started(tokenizer.encode(asked + "Assistant:")).tolist()


def turn_stops(tokenizer: Tokenizer) -> Stops:
    """What follows the end of an answer."""
    if not tokenizer.chat_template:
        return Stops(texts=_OTHERS_TURNS)
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    end = templates.turn_end(tokenizer)
    if isinstance(end, int):
        return Stops(tokens=frozenset([end]))
    return Stops(texts=(end,) if end else ())


def rwkv_form(conversation: Conversation) -> Rendering:
    segments: Segments = []
    left_out: list[tuple[WarningKind, str]] = []
    if conversation.tools:
        segments.append((f"System: Tools: {_as_json(conversation.tools)}\n\n", False))
    answers = set(conversation.answers())
    for index, message in enumerate(conversation.messages):
        segments.append((f"{message['role'].capitalize()}:", False))
        segments.append((f" {_rwkv_turn(message)}\n\n", index in answers))
        for key, value in message.items():
            is_its_reasoning = key in REASONING_KEYS and value == reasoning_of(message)
            if key not in _WRITTEN_IN_RWKV_FORM and not is_its_reasoning and holds_text(value):
                left_out.append(("field", key))
    if holds_text(conversation.options):
        left_out.append(("field", "chat_template_kwargs"))
    return Rendering(segments, left_out)


def _rwkv_turn(message: Message) -> str:
    parts = [message["content"].strip()]
    if reasoning := reasoning_of(message).strip():
        parts.insert(0, f"<think>\n{reasoning}\n</think>")
    for call in message.get("tool_calls", ()):
        named = {key: call["function"][key] for key in ("name", "arguments")}
        parts.append(f"<tool_call>\n{_as_json(named)}\n</tool_call>")
    text = "\n".join(filter(None, parts))
    # A blank line ends a turn in this form, so upstream allows one only in an answer.
    return text if message["role"] == "assistant" else _BLANK_LINES.sub("\n", text)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
