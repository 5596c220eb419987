"""The loss over a set of rows, shared out over any number of processes."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.base import console
from rwkvtrain.data import loading
from rwkvtrain.data.parts import Part
from rwkvtrain.data.rows import IGNORE, Row, Rows, collate
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.models.interface import Model
from rwkvtrain.models.loss import Objective

_LABELS = {
    "loss": "loss (nats per token)",
    "ppl": "perplexity per token",
    "bits_per_byte": "bits per byte",
    "word_ppl": "perplexity per word",
}


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens


def total(scores: Collection[Score]) -> Score:
    return Score(sum(score.nats for score in scores), sum(score.tokens for score in scores))


def score_share(
    rows: Rows,
    entropy: Callable[[Row], Tensor],
    batch_size: int,
    world: World,
    most_rows: int | None = None,
    advance: Callable[[int], object] = console.ignore,
) -> Score:
    """This process's share. All make the same number of calls, which ZeRO-3 needs."""
    count = min(len(rows), most_rows or len(rows))
    nats, tokens = 0.0, 0
    for start in range(0, count, batch_size * world.size):
        first = start + world.rank * batch_size
        chosen = range(first, min(first + batch_size, count))
        batch = collate([rows.row(index * len(rows) // count) for index in chosen])
        nats += entropy(batch).item()
        tokens += int((batch[1] != IGNORE).sum())
        advance(min(batch_size * world.size, count - start))
    return Score(nats, tokens)


def log_probabilities(model: Model, rows: Sequence[Row], batch_size: int) -> list[float]:
    """Of each row's scored targets, in nats. Rows of like length are scored together."""
    objective, device = Objective(model), next(model.parameters()).device
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index][0]))
    found: dict[int, float] = {}
    for start in range(0, len(rows), batch_size):
        chosen = order[start : start + batch_size]
        batch = collate([rows[index] for index in chosen])
        inputs, targets = (torch.from_numpy(array).to(device) for array in batch)
        found.update(
            zip(chosen, objective.log_probabilities(inputs, targets).tolist(), strict=True)
        )
    return [found[index] for index in range(len(rows))]


def figures(score: Score, parts: Sequence[Part], tokenizer: Tokenizer) -> dict[str, Any]:
    """The score of the whole of these parts: per token, per byte and per word."""
    sizes = [loading.scored_text_size(part, tokenizer) for part in parts]
    size, words = (None if None in each else sum(each) for each in zip(*sizes, strict=True))
    return {
        "loss": score.loss,
        "ppl": perplexity(score.loss),
        "bits_per_byte": score.nats / math.log(2) / size if size else None,
        "word_ppl": perplexity(score.nats / words) if words else None,
        "tokens": score.tokens,
        "bytes": size,
        "words": words,
    }


def labelled(found: dict[str, Any]) -> dict[str, str]:
    return {label: f"{found[key]:.6g}" for key, label in _LABELS.items() if found[key] is not None}


def perplexity(loss: float) -> float | None:
    """None where it is too large for a float, as for a text without spaces scored per word."""
    return math.exp(loss) if loss < 700 else None
