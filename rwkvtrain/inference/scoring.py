"""The loss over a set of rows, sharded over any number of processes."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rwkvtrain.base import console
from rwkvtrain.data import loading
from rwkvtrain.data.packing import Packer
from rwkvtrain.data.rows import Row, RowCounts, Rows
from rwkvtrain.data.subsets import Subset
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.models.batch import Batch

_BATCHES_DEALT_AT_ONCE = 16
_LABELS = {
    "loss": "loss (nats per token)",
    "ppl": "perplexity per token",
    "bits_per_byte": "bits per byte",
    "word_ppl": "perplexity per word",
}


@dataclass(frozen=True)
class Score:
    nll_sum: float
    tokens: int

    @property
    def loss(self) -> float:
        return self.nll_sum / self.tokens


def total(scores: Collection[Score]) -> Score:
    return Score(sum(score.nll_sum for score in scores), sum(score.tokens for score in scores))


def score_shard(
    rows: Rows,
    eval_step: Callable[[Batch], Tensor],
    batch_size: int,
    world: World,
    packer: Packer | None = None,
    max_rows: int | None = None,
    advance: Callable[[int], object] = console.ignore,
) -> Score:
    """This rank's rows. Every rank makes the same number of calls, which ZeRO-3 needs."""
    nll_sum, tokens = 0.0, 0
    for chosen in own_batches(rows, batch_size, world, packer, max_rows, advance):
        batch = Batch.pack(chosen, packer.bucket_for(chosen)) if packer else Batch.collate(chosen)
        nll_sum += eval_step(batch).item()
        tokens += RowCounts.of(chosen).scored_tokens
    return Score(nll_sum, tokens)


def own_batches(
    rows: Rows,
    batch_size: int,
    world: World,
    packer: Packer | None,
    max_rows: int | None,
    advance: Callable[[int], object],
) -> Iterator[list[Row]]:
    """Of `max_rows` evenly spaced rows. A rank's last batch may be empty."""
    count = min(len(rows), max_rows or len(rows))
    at_once = batch_size * world.size * (_BATCHES_DEALT_AT_ONCE if packer else 1)
    for start in range(0, count, at_once):
        indices = [index * len(rows) // count for index in range(count)[start : start + at_once]]
        if packer:
            batches = packer.batches_of([rows.row(x) for x in indices], world.rank, world.size)
        else:
            batches = [[rows.row(x) for x in indices[world.rank * batch_size :][:batch_size]]]
        for number, batch in enumerate(batches):
            yield batch
            advance(len(indices[number :: len(batches)]))


def figures(score: Score, subsets: Sequence[Subset], tokenizer: Tokenizer) -> dict[str, Any]:
    """The score of the whole of these parts: per token, per byte and per word."""
    sizes = [loading.scored_text_size(subset, tokenizer) for subset in subsets]
    size, words = (None if None in each else sum(each) for each in zip(*sizes, strict=True))
    return {
        "loss": score.loss,
        "ppl": perplexity(score.loss),
        "bits_per_byte": score.nll_sum / math.log(2) / size if size else None,
        "word_ppl": perplexity(score.nll_sum / words) if words else None,
        "tokens": score.tokens,
        "bytes": size,
        "words": words,
    }


def labelled(found: dict[str, Any]) -> dict[str, str]:
    return {label: f"{found[key]:.6g}" for key, label in _LABELS.items() if found[key] is not None}


def perplexity(loss: float) -> float | None:
    """None where it is too large for a float, as for a text without spaces scored per word."""
    return math.exp(loss) if loss < 700 else None
