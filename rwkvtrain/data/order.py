"""The order of training examples: a pure function of the seed and of the position in the run."""

import functools
import hashlib
import itertools
from typing import NamedTuple

from rwkvtrain.data.examples import Conversations, Examples
from rwkvtrain.data.mixture import Mixture

_ROUNDS = 6
# Padding is about the lengths' range over twice the steps in a pool.
_STEPS_IN_A_POOL, _MAX_POOL = 128, 1 << 16


class Draw(NamedTuple):
    example: int
    pass_number: int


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


class Shuffled:
    """A source's draw number p is example `permute(p % n)` of pass `p // n`."""

    def __init__(self, examples: Examples, seed: int, longest_first: bool = False) -> None:
        self.examples, self._seed, self._longest_first = examples, seed, longest_first

    def locate(self, position: int) -> Draw:
        if not isinstance(self.examples, Mixture):
            return self._draw(self.examples, position, f"{self._seed}")
        source, number = self.examples.draw(position)
        index, pass_number = self._draw(
            self.examples.sources[source], number, f"{self._seed}+{source}"
        )
        return Draw(self.examples.starts[source] + index, pass_number)

    def _draw(self, examples: Examples, number: int, key: str) -> Draw:
        pass_number, index_in_pass = divmod(number, len(examples))
        shuffle = functools.partial(permute, size=len(examples), key=f"{key}/{pass_number}")
        index = shuffle(index_in_pass)
        if self._longest_first and pass_number == 0 and isinstance(examples, Conversations):
            if index_in_pass == 0:
                index = examples.longest
            elif index == examples.longest:
                index = shuffle(0)
        return Draw(index, pass_number)


def pool_size(global_batch: int) -> int:
    return global_batch * max(1, min(_STEPS_IN_A_POOL, _MAX_POOL // global_batch))


class GroupedByLength:
    """The shuffled order, rearranged within pools so that each step has examples of like length.

    A pool is sorted and cut into steps, which are then shuffled. It never reaches across the end
    of a pass, and only the pool in use is kept.
    """

    def __init__(self, examples: Examples, seed: int, global_batch: int) -> None:
        self.examples, self._seed, self._global_batch = examples, seed, global_batch
        self._shuffled = Shuffled(examples, seed, longest_first=True)
        self._arranged = functools.lru_cache(maxsize=2)(self._arrange)

    def locate(self, position: int) -> Draw:
        pool = self._pool_of(position)
        return self._arranged(pool)[position - pool.start]

    def _pool_of(self, position: int) -> range:
        """Within a pass, borders lie between steps. The last pool takes up what is left over."""
        global_batch, size = self._global_batch, pool_size(self._global_batch)
        pass_start = position - position % len(self.examples)
        pass_stop, origin = pass_start + len(self.examples), pass_start - pass_start % global_batch
        last = max(0, (pass_stop - origin) // size - 1)
        number = min(last, (position - origin) // size)
        stop = pass_stop if number == last else origin + (number + 1) * size
        return range(max(pass_start, origin + number * size), stop)

    def _arrange(self, pool: range) -> list[Draw]:
        global_batch = self._global_batch
        draws = [self._shuffled.locate(position) for position in pool]
        draws.sort(key=lambda draw: len(self.examples.example(*draw)[0]), reverse=True)
        # The step that two passes share gets the shortest examples of both.
        opening = min(len(pool), -pool.start % global_batch)
        whole = (len(pool) - opening) // global_batch
        steps = [
            draws[number * global_batch : (number + 1) * global_batch] for number in range(whole)
        ]
        left_over = draws[whole * global_batch :]
        # The run's first step is its longest, so that a lack of memory shows at once.
        leading, others = (steps[:1], steps[1:]) if pool.start == 0 else ([], steps)
        key = f"{self._seed}/pool {pool.start}"
        others = [others[permute(number, len(others), key)] for number in range(len(others))]
        return [*left_over[:opening], *itertools.chain(*leading, *others), *left_over[opening:]]
