"""What a tokenizer needs to carry a model's chat template, whatever its vocabulary."""

import functools
import inspect
import os
import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from rwkvtrain.data.readers.messages import Message
from rwkvtrain.data.tokenization.tokenizers import UnicodeTokenizer

_MAX_SPECIAL_TOKEN_LENGTH = 100  # characters


class TemplatedTokenizer(UnicodeTokenizer):
    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is a tokenizer_config.json's content."""
        super().__init__()
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (token := config.get(name))
        }
        templates = config.get("chat_template") or []
        if isinstance(templates, str):
            templates = {"default": templates}
        if isinstance(templates, list):
            templates = {item["name"]: item["template"] for item in templates}
        self._templates: dict[str, str] = templates
        self.chat_template = self._templates.get("default")

    @abstractmethod
    def special_token_texts(self) -> Iterable[str]:
        """The added tokens, such as <|im_end|>."""

    @abstractmethod
    def id_of(self, token: str) -> int: ...

    def chat_config(self) -> dict[str, Any]:
        """The templates and the tokens that they name, as a tokenizer_config.json has them."""
        config: dict[str, Any] = {}
        if len(self._templates) > 1:
            named = self._templates.items()
            config["chat_template"] = [{"name": name, "template": text} for name, text in named]
        elif self.chat_template:
            config["chat_template"] = self.chat_template
        return config | self.special_tokens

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

    def leading_special_token(self, text: str) -> str | None:
        """The added token, such as <|im_end|>, that `text` starts with after any white space."""
        found = self._special_token_pattern.match(text.lstrip())
        return found[0] if found else None

    def ends_with_special_token(self, text: str) -> bool:
        found = self._special_token_pattern.finditer(
            text, max(0, len(text) - _MAX_SPECIAL_TOKEN_LENGTH)
        )
        return any(match.end() == len(text) for match in found)

    def common_start(self, first: str, second: str) -> str:
        """What both texts start with, without half of a special token in which they differ."""
        shared = os.path.commonprefix([first, second])  # noqa: RUF071
        for text in (first, second):
            for match in self._special_token_pattern.finditer(
                text, 0, len(shared) + _MAX_SPECIAL_TOKEN_LENGTH
            ):
                if match.start() < len(shared) < match.end():
                    return shared[: match.start()]
        return shared

    @functools.cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(filter(str.strip, self.special_token_texts()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
