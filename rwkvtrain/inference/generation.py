"""From a prompt to text: the tokens that it becomes, and where the answer stops."""

import itertools
from collections.abc import Iterator

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.tokenization import chat
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.inference import sampling
from rwkvtrain.models.interface import Model


def prompt_tokens(settings: Settings, tokenizer: Tokenizer, embedding_size: int) -> list[int]:
    has_prompt = bool(settings.prompt) and "prompt" in settings.given
    if settings.chat:
        prompt = chat.ask(settings.prompt, tokenizer)
    elif tokenizer.start_of_document and not has_prompt:
        prompt = list(tokenizer.start_of_document)
    else:
        prompt = tokenizer.started(tokenizer.encode(settings.prompt or "\n")).tolist()
    if not prompt:
        raise UserError("The tokenizer makes no token of this prompt. Pass a longer --prompt.")
    loading.check_id(max(prompt), tokenizer, embedding_size, "--prompt")
    if tokenizer.unseen:
        console.warn(f"The vocabulary lacks {''.join(tokenizer.unseen)!r} from the prompt.")
    return prompt


def continuation(
    model: Model, tokenizer: Tokenizer, prompt: list[int], settings: Settings
) -> Iterator[str]:
    """The text comes as it is drawn."""
    stops = chat.turn_stops(tokenizer) if settings.chat else chat.Stops()
    ends = set(model.end_tokens | stops.tokens)
    # A SpikeGPT vocabulary has only the line break to end a document with.
    if (end := tokenizer.end_of_document) is not None and tokenizer.decode([end]) != "\n":
        ends.add(end)
    drawn = sampling.sample_tokens(model, prompt, tokenizer.vocab_size, settings)
    tokens = itertools.takewhile(lambda token: token not in ends, drawn)
    pieces = sampling.stream_text(tokens, prompt, tokenizer)
    return sampling.answer_only(pieces, stops.texts) if settings.chat else pieces
