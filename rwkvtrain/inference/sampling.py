"""Draw tokens from a model, one at a time, from its recurrent state."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rwkvtrain.base.errors import RunError
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.tokenization.tokenizers import UNKNOWN, Tokenizer
from rwkvtrain.models.interface import Model

_PROMPT_SPAN = 1024
_CONTEXT_TOKENS = 8


@torch.no_grad()
def sample_tokens(
    model: Model, prompt: list[int], vocab_size: int, settings: Settings
) -> Iterator[int]:
    """Ids from `vocab_size` on are padding, and are never drawn."""
    generator = torch.Generator().manual_seed(settings.seed)
    device = next(model.parameters()).device
    pending, state, window = prompt, None, []
    for _ in range(settings.max_new_tokens):
        window += pending
        if 0 < (limit := model.spec.positions) < len(window):
            # A long prompt keeps all that fits. Later, it starts again from the newer half.
            kept = limit if state is None else math.ceil(limit / 2)
            window = window[-kept:]
            pending, state = list(window), None
        for span in torch.tensor([pending], device=device).split(_PROMPT_SPAN, dim=1):
            logits, state = model(span, state, last_only=True)
        pending = [pick(logits[0, -1, :vocab_size].double().cpu(), settings, generator)]
        yield pending[0]


def pick(logits: Tensor, settings: Settings, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise RunError("The model's output is not finite. Try --precision fp32.")
    if settings.temperature == 0:
        return int(logits.argmax())
    scaled = (logits - logits.max()) / settings.temperature
    chances, ids = scaled.softmax(0).sort(descending=True, stable=True)
    chances = chances[: settings.top_k or None]
    chances = chances[chances.cumsum(0) - chances < settings.top_p * chances.sum()]
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


def stream_text(tokens: Iterable[int], prompt: list[int], tokenizer: Tokenizer) -> Iterator[str]:
    """Decode as tokens arrive, holding back the bytes of an unfinished character."""
    # Decoding after a few known tokens keeps the spaces that some tokenizers drop at a start.
    context = _whole_characters(prompt, tokenizer)
    fresh: list[int] = []

    def fresh_text() -> str:
        return tokenizer.decode(context + fresh)[len(tokenizer.decode(context)) :]

    for token in tokens:
        fresh.append(token)
        if not (text := fresh_text()).endswith(UNKNOWN):
            yield text
            context, fresh = _whole_characters(context + fresh, tokenizer), []
    yield fresh_text().rstrip(UNKNOWN)


def _whole_characters(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """The last few. After half a character, Llama's decoder garbles every byte that follows."""
    tail = tokens[-_CONTEXT_TOKENS:]
    while tail and tokenizer.decode(tail).startswith(UNKNOWN):
        tail = tail[1:]
    return tail


def answer_only(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text up to the first of `stops`, without the white space around it."""
    held, started = "", False
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        # What may yet turn out to be the start of a stop, or the end, has to wait.
        undecided = (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in stops))
        sure = held[: next(undecided, len(held))].rstrip()
        if sure:
            yield sure if started else sure.lstrip()
            held, started = held[len(sure) :], True
    yield held.rstrip() if started else held.strip()
