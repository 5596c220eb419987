"""The work behind a loaded model's `generate` and `chat`."""

from collections.abc import Iterator, Mapping

from rwkvtrain.base.errors import UserError, did_you_mean
from rwkvtrain.config import flags
from rwkvtrain.config.settings import FLAGS, Settings
from rwkvtrain.inference import generation
from rwkvtrain.inference.dialogue import Dialogue
from rwkvtrain.models.interface import Messages, Model

_GROUPS = ("sampling", "seed", "conversation")  # the commands' other flags are for loading
_KEYWORDS = [name for name, flag in FLAGS.items() if flag.group in _GROUPS]


class Speaker:
    def generate(self, model: Model, prompt: str, **flags: object) -> str:
        if not isinstance(prompt, str):
            raise TypeError(f"the prompt is one string, not a {type(prompt).__name__}")
        return "".join(reply(model, prompt, _settings(flags, [*_KEYWORDS, "chat"])))

    def chat(self, model: Model, messages: Messages, **flags: object) -> str:
        return "".join(Dialogue(model, _settings(flags, _KEYWORDS)).answer(messages))


def is_chat(settings: Settings) -> bool:
    return settings.chat or settings.system is not None


def reply(model: Model, prompt: str, settings: Settings) -> Iterator[str]:
    """The answer to a prompt that is a user's turn, and else its continuation."""
    if is_chat(settings):
        return Dialogue(model, settings).answer([{"role": "user", "content": prompt}])
    return generation.continuation(model, prompt, settings)


def _settings(keywords: Mapping[str, object], known: list[str]) -> Settings:
    for name in keywords:
        if name not in known:
            hint = did_you_mean(name, known)
            raise UserError(f"unknown keyword {name!r}.{hint} The keywords: {', '.join(known)}.")
    return flags.parse("generate", keywords=keywords)
