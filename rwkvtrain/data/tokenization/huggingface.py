"""Tokenizers in the format of the `tokenizers` library, with their chat templates."""

import functools
import inspect
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rwkvtrain.base import files
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.data.readers.messages import Message, replace_surrogates
from rwkvtrain.data.tokenization import words
from rwkvtrain.data.tokenization.tokenizers import Segments, UnicodeTokenizer

DEFINITION, CONFIG = "tokenizer.json", "tokenizer_config.json"
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_MAX_MARK = 100  # characters


@dataclass(frozen=True)
class TransformersOverrides:
    """What transformers changes as it loads a tokenizer.json through the model's own class.

    Llama's class, for one, puts no space after a special token where the file would.
    """

    steps: dict[str, Any] = field(default_factory=dict)  # the file's entries that it replaces
    model_options: dict[str, Any] = field(default_factory=dict)
    special_tokens: dict[str, str] = field(default_factory=dict)


class HuggingFaceTokenizer(UnicodeTokenizer):
    kind = "huggingface"
    cuts_are_proved = False

    def __init__(
        self,
        definition: str,
        config: dict[str, Any],
        originals: dict[str, bytes] | None = None,
        overrides: TransformersOverrides | None = None,
    ) -> None:
        """From the contents of a tokenizer.json and of its tokenizer_config.json, if any.

        `originals` are the files that it came in, which are saved unchanged.
        """
        super().__init__()
        self.definition, self.originals = definition, originals or {}
        self.overrides = overrides or TransformersOverrides()
        self._as_defined = self._encoder = _open(definition)
        if self.overrides.steps or self.overrides.model_options:
            parts = json.loads(definition) | self.overrides.steps
            parts["model"] |= self.overrides.model_options
            self._encoder = _open(json.dumps(parts))
        self.vocab_size = max(self._encoder.get_vocab().values()) + 1
        self._configured_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (token := config.get(name))
        }
        self.special_tokens = self._configured_tokens | self.overrides.special_tokens
        self.end_of_document = _end_of_document(self._encoder, self.special_tokens)
        self.start_of_document = _start_of_document(self._encoder)
        templates = config.get("chat_template") or []
        if isinstance(templates, str):
            templates = {"default": templates}
        if isinstance(templates, list):
            templates = {item["name"]: item["template"] for item in templates}
        self._templates: dict[str, str] = templates
        self.chat_template = self._templates.get("default")

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for copies that other versions of the library have saved."""
        encoder = self._as_defined
        parts = json.loads(encoder.to_str())
        rules = [parts["normalizer"], parts["pre_tokenizer"], parts["model"].get("merges")]
        end = _end_of_document(encoder, self._configured_tokens)
        return files.digest(encoder.get_vocab(), rules, end)

    @property
    def behaviour(self) -> object:
        changes = [self.overrides.steps, self.overrides.model_options]
        template_inputs = [self._templates, self.special_tokens] if self._templates else None
        return [changes, self.start_of_document, self.end_of_document, template_inputs]

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        def encode(parts: list[str]) -> list[list[int]]:
            return [found.ids for found in self._encode(self._encoder.encode_batch_fast, parts)]

        texts = self._valid(texts)
        by_words = self._restarts_at_spaces and words.encode_by_words(texts, encode)
        return by_words or [np.array(ids, np.int32) for ids in encode(texts)]

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        return self._encoder.decode(list(map(int, ids)), skip_special_tokens=False).encode()

    def text_bytes(self, ids: Sequence[int]) -> bytes:
        marks = {*self.start_of_document, self.end_of_document}
        return self.to_bytes([index for index in ids if index not in marks])

    def save(self, folder: Path) -> None:
        (folder / DEFINITION).write_text(self.definition, encoding="utf-8")
        self.save_for_transformers(folder)

    def save_for_transformers(self, folder: Path) -> None:
        for name, content in self.originals.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if not self.originals:
            (folder / DEFINITION).write_text(self.definition, encoding="utf-8")
            files.write_json(folder / CONFIG, self._config())

    def editable_copy(self) -> Any:
        """The library's own object, as it encodes here."""
        return _open(self._encoder.to_str())

    def redefined(self, definition: str) -> "HuggingFaceTokenizer":
        """With the same special tokens and chat templates."""
        return HuggingFaceTokenizer(definition, self._config())

    def _config(self) -> dict[str, Any]:
        """Under a class name that transformers 4 and 5 both take to mean the file as it is."""
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if self.end_of_document is not None:
            config["eos_token"] = self._encoder.id_to_token(self.end_of_document)
        if len(self._templates) > 1:
            named = self._templates.items()
            config["chat_template"] = [{"name": name, "template": text} for name, text in named]
        elif self.chat_template:
            config["chat_template"] = self.chat_template
        return config | self.special_tokens

    def encode_marked(self, texts: list[Segments]) -> list[tuple[np.ndarray, np.ndarray]]:
        # Encoded whole, as at inference. A token counts by its last character.
        whole = ["".join(part for part, _ in text) for text in texts]
        results = []
        for text, encoding in zip(
            texts, self._encode(self._encoder.encode_batch, whole), strict=True
        ):
            scored = np.repeat([mark for _, mark in text], [len(part) for part, _ in text])
            ends = np.array([end for _, end in encoding.offsets], np.int64)
            results.append((np.array(encoding.ids, np.int32), scored[np.maximum(ends - 1, 0)]))
        return results

    def lead_in(self, left: str, right: str) -> tuple[str, int] | None:
        if self._restarts_at_spaces and right[0] == " " != left[-1] and left[-1].isprintable():
            return "", 0
        # Some tokenizers treat the start of a text specially, so the lead-in is real context.
        left, right = replace_surrogates(left), replace_surrogates(right)
        alone, joined = (self._encode(self._encoder.encode, t).ids for t in (left, left + right))
        return (left, len(alone)) if joined[: len(alone)] == alone else None

    @functools.cached_property
    def _restarts_at_spaces(self) -> bool:
        """True of GPT-2's and NeoX's rules: no token reaches from a word into the next space."""
        rules, normalizer = self._encoder.pre_tokenizer, self._encoder.normalizer
        if type(rules).__name__ != "ByteLevel" or rules.add_prefix_space or not rules.use_regex:
            return False
        return (normalizer is None or type(normalizer).__name__ == "NFC") and not any(
            token.rstrip or token.single_word or " " in token.content.lstrip(" ")
            for token in self._encoder.get_added_tokens_decoder().values()
        )

    def render_chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Raises whatever the template does. `variables` are for it, such as enable_thinking."""
        apply = self._templating.apply_chat_template
        if variables and (taken := variables.keys() & inspect.signature(apply).parameters.keys()):
            raise ValueError(f"a record cannot set {min(taken)}")
        return apply(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self.special_tokens | (variables or {}),
        )

    @functools.cached_property
    def _templating(self) -> Any:
        """transformers renders chat templates in a sandbox. It needs no vocabulary for that."""
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        blank = Tokenizer(models.BPE())
        return PreTrainedTokenizerFast(tokenizer_object=blank, chat_template=self._templates)

    def id_of(self, token: str) -> int:
        return self._encoder.token_to_id(token)

    def leading_mark(self, text: str) -> str | None:
        """The added token, such as <|im_end|>, that `text` starts with after any white space."""
        found = self._mark_pattern.match(text.lstrip())
        return found[0] if found else None

    def common_start(self, first: str, second: str) -> str:
        """What both texts start with, without the half of a mark that they go on to differ in."""
        shared = os.path.commonprefix([first, second])  # noqa: RUF071
        for text in (first, second):
            for mark in self._mark_pattern.finditer(text, 0, len(shared) + _MAX_MARK):
                if mark.start() < len(shared) < mark.end():
                    return shared[: mark.start()]
        return shared

    @functools.cached_property
    def _mark_pattern(self) -> re.Pattern[str]:
        added = (token.content for token in self._encoder.get_added_tokens_decoder().values())
        longest_first = sorted(filter(str.strip, added), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @staticmethod
    def _encode(method: Any, text: str | list[str]) -> Any:
        try:
            return method(text, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"The tokenizer cannot encode this text: {first_line(error)}. Use another one."
            ) from None


def _open(definition: str) -> Any:
    import tokenizers

    encoder = tokenizers.Tokenizer.from_str(definition)
    encoder.no_truncation()
    encoder.no_padding()
    return encoder


def _end_of_document(encoder: Any, special_tokens: dict[str, str]) -> int | None:
    ends = (special_tokens.get("eos_token", ""), *_END_TOKENS)
    return next((index for end in ends if (index := encoder.token_to_id(end)) is not None), None)


def _start_of_document(encoder: Any) -> tuple[int, ...]:
    # The last piece of the vocabulary is a text that even the oddest tokenizer can encode.
    sample = encoder.id_to_token(encoder.get_vocab_size(with_added_tokens=False) - 1) or "a"
    encoding = encoder.encode(sample, add_special_tokens=True)
    added = [*encoding.special_tokens_mask, 0]
    return tuple(encoding.ids[: added.index(0)]) if 0 in encoding.special_tokens_mask else ()
