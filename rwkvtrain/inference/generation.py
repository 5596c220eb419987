"""From a prompt to text: the tokens that it becomes, and where the text stops."""

import itertools
from collections.abc import Iterable, Iterator

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.inference import sampling
from rwkvtrain.inference.prefix_cache import PrefixCache
from rwkvtrain.models.interface import Model


def continuation(model: Model, prompt: str, settings: Settings) -> Iterator[str]:
    """The prompt is checked now, and the text comes as it is drawn."""
    tokenizer = model.tokenizer
    tokenizer.unseen.clear()
    if tokenizer.start_of_document and not prompt:
        tokens = list(tokenizer.start_of_document)
    else:
        tokens = tokenizer.started(tokenizer.encode(prompt or "\n")).tolist()
    for loss in check_prompt(model, tokens):
        console.warn(loss)
    drawn = sampling.sample_tokens(PrefixCache(model), tokens, tokenizer.vocab_size, settings)
    return text_of(drawn, tokens, tokenizer, end_tokens(model), settings.stop)


def check_prompt(model: Model, tokens: list[int]) -> list[str]:
    """Refuse what the model cannot read. The result says what it will miss."""
    tokenizer, losses = model.tokenizer, []
    if not tokens:
        raise UserError("The tokenizer makes no token of this prompt. Pass a longer one.")
    loading.check_id(max(tokens), tokenizer, model.spec.vocab_size, "The prompt")
    if tokenizer.unseen:
        losses.append(f"The vocabulary lacks {''.join(tokenizer.unseen)!r} from the prompt.")
    if 0 < (limit := model.spec.positions) < len(tokens):
        losses.append(f"The model reads only the prompt's last {limit:,} tokens.")
    return losses


def end_tokens(model: Model) -> frozenset[int]:
    end = model.tokenizer.end_of_document
    # A SpikeGPT vocabulary has only the line break to end a document with.
    if end is None or model.tokenizer.decode([end]) == "\n":
        return model.end_tokens
    return model.end_tokens | {end}


def text_of(
    drawn: Iterable[int],
    prompt: list[int],
    tokenizer: Tokenizer,
    ends: frozenset[int],
    stops: tuple[str, ...],
) -> Iterator[str]:
    tokens = itertools.takewhile(lambda token: token not in ends, drawn)
    return sampling.until(sampling.stream_text(tokens, prompt, tokenizer), stops)
