"""The order of training rows: a pure function of the seed and one counter.

Position p of the run is row `permute(p % n)` of pass `p // n`. Processes take different positions
of a step, so they cannot overlap, and the order is the same for any number of them.
"""

import hashlib
from dataclasses import dataclass

from rwkvtrain.data.rows import IGNORE, Row, Rows, Windows

_ROUNDS = 6


def permute(index: int, size: int, key: str) -> int:
    """A keyed bijection on range(size) that needs no storage: a Feistel network."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:  # the network permutes up to four times as many numbers; walk back into range
        left, right = index >> half, index & mask
        for number in range(_ROUNDS):
            mixed = hashlib.blake2b(f"{key}/{number}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(mixed, "little") & mask)
        index = left << half | right
        if index < size:
            return index


@dataclass(frozen=True)
class Sampler:
    rows: Rows
    seed: int
    batch_size: int
    grad_accum: int = 1
    rank: int = 0
    processes: int = 1

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.grad_accum * self.processes

    def count(self, position: int) -> tuple[int, int]:
        """(tokens, scored tokens) of a step over all processes, without asking the others."""
        if isinstance(self.rows, Windows):
            return (tokens := self.global_batch * self.rows.tokens_per_row), tokens
        positions = range(position, position + self.global_batch)
        targets = [self.rows.row(*self.locate(at))[1] for at in positions]
        return sum(map(len, targets)), sum(int((row != IGNORE).sum()) for row in targets)

    def locate(self, position: int) -> tuple[int, int]:
        """(row, pass) at a position of the run."""
        pass_number, index = divmod(position, len(self.rows))
        return permute(index, len(self.rows), f"{self.seed}/{pass_number}"), pass_number

    def batches(self, position: int) -> list[list[Row]]:
        """This process's batches of the step that starts at `position`."""
        batches = []
        for turn in range(self.grad_accum):
            first = position + (turn * self.processes + self.rank) * self.batch_size
            positions = range(first, first + self.batch_size)
            batches.append([self.rows.row(*self.locate(at)) for at in positions])
        return batches
