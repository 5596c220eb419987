"""The loss over a set of rows, shared out over any number of processes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from rwkvtrain.data.rows import IGNORE, Row, Rows, collate
from rwkvtrain.engine.meeting import World


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens


def score_share(
    rows: Rows,
    entropy: Callable[[Row], Tensor],
    batch_size: int,
    world: World,
    most_rows: int | None = None,
    advance: Callable[[int], object] = int,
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


def perplexity(loss: float) -> float | None:
    """None where it is too large for a float, as for a text without spaces scored per word."""
    return math.exp(loss) if loss < 700 else None
