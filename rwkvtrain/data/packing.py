"""Deal a step's rows to micro-batches by their tokens, and choose the shapes to pack them into.

Packing never changes which rows a step has, so its update is that of padded batches, to rounding.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rwkvtrain.data.order import Shuffled, pool_size
from rwkvtrain.data.rows import Row, RowCounts, Rows, pair_sets_in, sequences_of

MAX_SHAPES = 12  # each costs a capture at the start, and the driver's memory for its graphs
_ENOUGH_PADDING = 0.03  # of the positions; no further shape is added below this
_WORTH_SKIPPING = (
    0.95  # if the head needs less than this fraction of the tokens, it takes only those
)
_SCORED_MARGIN = 1.02  # over the most that the sample has
_ALIGNMENT, _MAX_CANDIDATES = 8, 256  # tensor cores need sizes that divide by 8
_SAMPLED_ROWS, _SAMPLED_PASSES = 4096, 8


class PackedShape(NamedTuple):
    """The sizes of a packed batch's tensors. A CUDA graph serves only one such shape."""

    tokens: int
    scored_tokens: int  # that the head takes
    sequences: int
    max_seqlen: int

    @classmethod
    def exactly(cls, rows: Sequence[Row]) -> "PackedShape":
        counts, sequences = RowCounts.of(rows), sequences_of(rows)
        tokens, longest = max(1, counts.tokens), max((len(x[0]) for x in sequences), default=1)
        scored = _at_head(max(1, counts.scored_tokens), tokens)
        return cls(tokens, scored, max(1, len(sequences)), longest)

    @property
    def skips_tokens(self) -> bool:
        return self.scored_tokens < self.tokens

    def holds(self, needed: "PackedShape") -> bool:
        spare_sequences = math.ceil((self.tokens - needed.tokens) / self.max_seqlen)
        sizes = needed._replace(sequences=needed.sequences + spare_sequences)
        return all(size <= own for size, own in zip(sizes, self, strict=True))


@dataclass(frozen=True, eq=False)
class RowSample:
    """The sizes of a run's first rows, in its order before any grouping."""

    tokens: np.ndarray
    scored_tokens: np.ndarray
    max_length: int  # of a sequence, in all the data
    rows_per_pass: int
    longest_held_out: int = 0
    sequences_per_row: int = 1

    @classmethod
    def of(cls, rows: Rows, seed: int, longest_held_out: int = 0) -> "RowSample":
        positions = range(min(_SAMPLED_ROWS, _SAMPLED_PASSES * len(rows)))
        counts = [RowCounts.of([rows.row(*x)]) for x in map(Shuffled(rows, seed).locate, positions)]
        _, tokens, scored_tokens, _ = np.array(counts).T
        per_row = 2 if pair_sets_in(rows) else 1
        return cls(tokens, scored_tokens, rows.max_length, len(rows), longest_held_out, per_row)

    def steps(self, step_rows: int, grouped: bool) -> np.ndarray:
        """Indices into the sample, with a row for each step. A small sample is repeated."""
        count = step_rows * max(1, len(self.tokens) // step_rows)
        indices = np.arange(count) % len(self.tokens)
        if grouped:
            size = min(pool_size(step_rows), max(self.rows_per_pass, step_rows))
            pools = np.arange(count) // size
            indices = indices[np.lexsort((-self.tokens[indices], pools))]
        return indices.reshape(-1, step_rows)

    def max_tokens(self, batch_size: int, grouped: bool) -> int:
        """What a micro-batch must hold: `batch_size` rows, unless they are unusually long."""
        in_the_sample = int(self.tokens[self.steps(batch_size, grouped)].sum(1).max())
        return max(self.sequences_per_row * self.max_length, in_the_sample)

    def usual_rows(self, batch_size: int, step_rows: int, grouped: bool) -> int:
        """About the `Packer`'s `max_rows`, without the work of planning one."""
        length = self.tokens.min() if grouped else self.tokens.mean()
        fitting = math.ceil(self.max_tokens(batch_size, grouped) / length)
        return min(fitting, _row_limit(batch_size, step_rows))


def _row_limit(batch_size: int, step_rows: int) -> int:
    """Some buffers grow with the rows times the longest, so very short rows fill no batch."""
    return min(step_rows, max(32, 4 * batch_size))


@dataclass(frozen=True)
class Packer:
    max_tokens: int  # in a micro-batch, unless one row has more
    max_rows: int
    shapes: tuple[PackedShape, ...] = ()  # smallest first; without any, each batch has its own
    padding_fraction: float = 0.0  # of the positions computed, as expected

    def batches_of(self, rows: Sequence[Row], rank: int, processes: int) -> list[list[Row]]:
        batches = self.assign_microbatches([len(row[0]) for row in rows], processes)
        return [[rows[index] for index in batch] for batch in batches[rank::processes]]

    def assign_microbatches(self, lengths: Sequence[int], processes: int) -> list[list[int]]:
        """The rows' indices in as few micro-batches as hold them, equally many for each process.

        Rank r takes `[r::processes]`. Those that run at the same time have about equal tokens.
        """
        needed = max(sum(lengths) / self.max_tokens, len(lengths) / self.max_rows)
        most = max(1, math.ceil(len(lengths) / processes))  # a row each, which cannot fail
        rounds = min(most, max(1, math.ceil(needed / processes)))
        while not (batches := self._balanced(lengths, rounds * processes)):
            rounds = min(most, rounds + 1 + rounds // 16)
        return batches

    def _balanced(self, lengths: Sequence[int], count: int) -> list[list[int]] | None:
        """Longest row first, each to the batch that has the fewest tokens."""
        batches: list[list[int]] = [[] for _ in range(count)]
        with_room = [(0, number) for number in range(count)]
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            tokens, number = heapq.heappop(with_room)
            if tokens and tokens + lengths[index] > self.max_tokens:
                return None
            batches[number].append(index)
            if len(batches[number]) < self.max_rows:
                heapq.heappush(with_room, (tokens + lengths[index], number))
        batches.sort(key=lambda batch: -sum(lengths[index] for index in batch))
        return [sorted(batch) for batch in batches]

    def shape_for(self, rows: Sequence[Row]) -> PackedShape:
        """Training's rows always fit one of the shapes. Longer ones may be validated on."""
        exact = PackedShape.exactly(rows)
        needed = exact._replace(scored_tokens=RowCounts.of(rows).scored_tokens)
        return next((shape for shape in self.shapes if shape.holds(needed)), exact)


@functools.lru_cache(maxsize=64)
def plan_packing(
    sample: RowSample,
    batch_size: int,
    step_rows: int,
    processes: int,
    grouped: bool,
    fixed_shapes: bool,
) -> Packer:
    """A function of the data and the settings alone, so a resume finds the same shapes."""
    packer = Packer(sample.max_tokens(batch_size, grouped), _row_limit(batch_size, step_rows))
    batches = [
        step[own]
        for step in sample.steps(step_rows, grouped)
        for own in packer.assign_microbatches(sample.tokens[step].tolist(), processes)
    ]
    packer = replace(packer, max_rows=max(batch_size, *map(len, batches)))
    if not fixed_shapes:
        return packer
    tokens = np.array([sample.tokens[batch].sum() for batch in batches])
    scored = np.array([sample.scored_tokens[batch].sum() for batch in batches])
    sizes = _token_counts(tokens, packer.max_tokens)

    def shape(size: int, scored_tokens: int) -> PackedShape:
        max_seqlen = min(size, sample.max_length)
        sequences = sample.sequences_per_row * packer.max_rows + math.ceil(size / max_seqlen)
        return PackedShape(size, scored_tokens, sequences, max_seqlen)

    shapes = []
    for smaller, size in itertools.pairwise([0, *sizes]):
        own = scored[(smaller < tokens) & (tokens <= size)]
        most = _rounded_up(_SCORED_MARGIN * own.max(), _ALIGNMENT) if len(own) else size
        shapes.append(shape(size, _at_head(max(_ALIGNMENT, most), size)))
    if shapes[-1].skips_tokens:  # the last has to hold any batch
        shapes.append(shape(sizes[-1], sizes[-1]))
    return replace(packer, shapes=tuple(shapes), padding_fraction=_padding_fraction(tokens, sizes))


def _token_counts(tokens: np.ndarray, max_tokens: int) -> list[int]:
    """From the largest alone, add whichever size saves the most."""
    step = _rounded_up(max_tokens / _MAX_CANDIDATES, _ALIGNMENT)
    sizes = [_rounded_up(max_tokens, _ALIGNMENT)]
    candidates = {min(_rounded_up(count, step), sizes[0]) for count in tokens.tolist()} - {*sizes}
    while (
        candidates
        and len(sizes) < MAX_SHAPES
        and _padding_fraction(tokens, sizes) > _ENOUGH_PADDING
    ):
        best = min(sorted(candidates), key=lambda size: _padding_fraction(tokens, [*sizes, size]))
        candidates.remove(best)
        sizes.append(best)
    return sorted(sizes)


def _padding_fraction(tokens: np.ndarray, sizes: Sequence[int]) -> float:
    ordered = np.sort(sizes)
    return float(1 - tokens.sum() / ordered[np.searchsorted(ordered, tokens)].sum())


def _at_head(scored_tokens: int, tokens: int) -> int:
    return scored_tokens if scored_tokens < _WORTH_SKIPPING * tokens else tokens


def _rounded_up(number: float, step: int) -> int:
    return step * math.ceil(number / step)
