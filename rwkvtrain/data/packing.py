"""Deal a step's examples to micro-batches by their tokens, and choose the packed shapes.

A step keeps its examples when packed, so its update is that of padded batches, to rounding.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rwkvtrain.data.examples import (
    Conversations,
    Example,
    ExampleCounts,
    Examples,
    grouped_sets_in,
    longest_chat,
    longest_sequence,
    sequences_of,
    sources_of,
)
from rwkvtrain.data.order import Shuffled, pool_size

MAX_SHAPES = 12  # each costs a capture at the start, and the driver's memory for its graphs
_ENOUGH_PADDING = 0.02  # of the positions; no further shape is added below this
# If the LM head needs less than this fraction of the tokens, it takes only those.
_WORTH_SKIPPING = 0.95
_LOSS_TOKENS_MARGIN = 1.02  # headroom over the most in a sampled batch of that size
_ALIGNMENT, _MAX_CANDIDATES = 8, 256  # tensor cores need sizes that divide by 8
_SAMPLED_EXAMPLES, _SAMPLED_PASSES = 4096, 8
# The rare step above it takes a further batch, and so does not set the whole run's memory.
_BUDGET_QUANTILE = 0.98
_RUNGS = 8
# A chat is long if it has over four times the tokens that three in four stay within.
_USUAL_QUANTILE, _LONG_FACTOR = 0.75, 4
NEVER_LONG = 1024  # tokens; up to here, a batch of its own would cost more than it saves


class PackedShape(NamedTuple):
    """The sizes of a packed batch's tensors. A CUDA graph serves only one such shape."""

    tokens: int
    lm_head_tokens: int  # the loss tokens and a margin; or all, if that would save under 5%
    sequences: int
    max_seqlen: int

    @classmethod
    def exactly(cls, examples: Sequence[Example]) -> "PackedShape":
        counts, sequences = ExampleCounts.of(examples), sequences_of(examples)
        tokens, longest = max(1, counts.tokens), max((len(x[0]) for x in sequences), default=1)
        with_loss = _lm_head_tokens(max(1, counts.loss_tokens), tokens)
        return cls(tokens, with_loss, max(1, len(sequences)), longest)

    @property
    def skips_tokens(self) -> bool:
        return self.lm_head_tokens < self.tokens

    def holds(self, needed: "PackedShape") -> bool:
        spare_sequences = math.ceil((self.tokens - needed.tokens) / self.max_seqlen)
        sizes = needed._replace(sequences=needed.sequences + spare_sequences)
        return all(size <= own for size, own in zip(sizes, self, strict=True))


@dataclass(frozen=True, eq=False)
class LengthStats:
    """The sizes of a run's first examples, in its order before any grouping.

    Long chats are left out. Each gets a batch of its own, so no other has to have room for it.
    """

    tokens: np.ndarray
    loss_tokens: np.ndarray
    max_length: int  # of a sequence, in all the data but its long chats
    examples_per_pass: int
    longest_held_out: int = 0
    sequences_per_example: int = 1
    longest_alone: int = 0  # of the long chats, if there are any
    are_upper_bounds: bool = False  # of texts that the model has yet to write

    @classmethod
    def of(cls, examples: Examples, seed: int, longest_held_out: int = 0) -> "LengthStats":
        positions = range(min(_SAMPLED_EXAMPLES, _SAMPLED_PASSES * len(examples)))
        sample = (examples.example(*x) for x in map(Shuffled(examples, seed).locate, positions))
        sizes = np.array([(longest_sequence(x), *ExampleCounts.of([x])) for x in sample])
        max_length = _longest_usual(examples, sizes[:, 0])
        _, _, tokens, loss_tokens, _ = sizes[sizes[:, 0] <= max_length].T
        per_example = max((x.sequences_per_example for x in grouped_sets_in(examples)), default=1)
        alone = examples.max_length if examples.max_length > max_length else 0
        return cls(
            tokens, loss_tokens, max_length, len(examples), longest_held_out, per_example, alone
        )

    @classmethod
    def of_one(cls, length: int, sequences: int) -> "LengthStats":
        """Of data that is a single example, all of it scored."""
        tokens = np.array([sequences * length])
        return cls(tokens, tokens, length, 1, sequences_per_example=sequences)

    @property
    def alone_above(self) -> int | None:
        """The length beyond which a chat gets a batch of its own. None if there is no such chat."""
        return self.max_length if self.longest_alone else None

    def cut_at(self, length: int) -> "LengthStats":
        """About what they would be under that --ctx_len."""
        tokens = np.minimum(self.tokens, self.sequences_per_example * length)
        return replace(
            self,
            tokens=tokens,
            loss_tokens=np.minimum(self.loss_tokens, tokens),
            max_length=min(length, self.max_length),
            longest_held_out=min(length, self.longest_held_out),
            longest_alone=min(length, self.longest_alone) if length > self.max_length else 0,
        )

    def steps(self, global_batch: int, grouped: bool) -> np.ndarray:
        """Indices of the sampled examples, as (steps, global batch). They repeat to fill a step."""
        count = global_batch * max(1, len(self.tokens) // global_batch)
        indices = np.arange(count) % len(self.tokens)
        if grouped:
            size = min(pool_size(global_batch), max(self.examples_per_pass, global_batch))
            pools = np.arange(count) // size
            indices = indices[np.lexsort((-self.tokens[indices], pools))]
        return indices.reshape(-1, global_batch)

    def token_budget(self, batch_size: int, grouped: bool) -> int:
        """Room for nearly any `batch_size` consecutive examples of the sample, and for any one."""
        totals = self.tokens[self.steps(batch_size, grouped)].sum(1)
        nearly_all = int(np.quantile(totals, _BUDGET_QUANTILE, method="higher"))
        return max(self.sequences_per_example * self.max_length, nearly_all)

    def usual_examples(self, batch_size: int, global_batch: int, grouped: bool) -> int:
        """About the `Packer`'s `max_examples`, without the work of planning one."""
        length = self.tokens.min() if grouped else self.tokens.mean()
        if self.are_upper_bounds:
            return _example_limit(batch_size, global_batch)
        fitting = math.ceil(self.token_budget(batch_size, grouped) / length)
        return min(fitting, _example_limit(batch_size, global_batch))


def _longest_usual(examples: Examples, sampled_lengths: np.ndarray) -> int:
    texts = [own for own in sources_of(examples) if not isinstance(own, Conversations)]
    window = max((text.max_length for text in texts), default=0)
    most_stay_within = np.quantile(sampled_lengths, _USUAL_QUANTILE, method="lower")
    limit = max(NEVER_LONG, window, _LONG_FACTOR * most_stay_within)
    if examples.max_length <= limit:
        return examples.max_length
    return max(window, int(sampled_lengths[sampled_lengths <= limit].max()))


def usual_length(examples: Examples) -> int:
    """Of the longest sequence, but for the long chats."""
    if longest_chat(examples) <= NEVER_LONG:
        return examples.max_length
    return LengthStats.of(examples, seed=0).max_length


def padded_batches(
    examples: Sequence[Example], size: int, alone_above: int, rank: int, processes: int
) -> list[list[Example]]:
    """This process's batches, none padded to a long chat. All have equally many, some empty."""
    usual = [example for example in examples if longest_sequence(example) <= alone_above]
    batches = [[example] for example in examples if longest_sequence(example) > alone_above]
    batches += [usual[start : start + size] for start in range(0, len(usual), size)]
    batches += [[] for _ in range(-len(batches) % processes)]
    return batches[rank::processes]


def _example_limit(batch_size: int, global_batch: int) -> int:
    """The cap on a micro-batch's examples. Some buffers scale with examples × max_seqlen."""
    return min(global_batch, max(32, 4 * batch_size))


@dataclass(frozen=True)
class Packer:
    token_budget: int  # in a micro-batch, unless one example has more
    max_examples: int
    shapes: tuple[PackedShape, ...] = ()  # smallest first; without any, each batch has its own
    padding_fraction: float = 0.0  # the expected fraction of positions that are padding
    alone_above: int | None = None  # see `LengthStats`

    def batches_of(
        self, examples: Sequence[Example], rank: int, processes: int
    ) -> list[list[Example]]:
        batches = self.assign_microbatches([*map(self._room_for, examples)], processes)
        return [[examples[index] for index in batch] for batch in batches[rank::processes]]

    def batches_in_order(
        self, examples: Sequence[Example], rank: int, processes: int
    ) -> list[list[Example]]:
        """As `batches_of`, but neighbours stay together. Each process gets about equal tokens."""
        rooms = [*map(self._room_for, examples)]
        total, before = sum(rooms), 0
        by_rank: list[list[list[Example]]] = [[] for _ in range(processes)]
        free = 0
        for example, room in zip(examples, rooms, strict=True):
            batches = by_rank[before * processes // total]
            if not batches or room > free or len(batches[-1]) == self.max_examples:
                batches.append([])
                free = self.token_budget
            batches[-1].append(example)
            free -= room
            before += room
        count = max(1, *map(len, by_rank))
        return by_rank[rank] + [[] for _ in range(count - len(by_rank[rank]))]

    def _room_for(self, example: Example) -> int:
        """A long chat counts as one full batch, so it gets one and no more."""
        if self.alone_above and longest_sequence(example) > self.alone_above:
            return self.token_budget
        return min(len(example[0]), self.token_budget)

    def assign_microbatches(self, lengths: Sequence[int], processes: int) -> list[list[int]]:
        """The indices, in as few micro-batches as hold them, and equally many for each process.

        Rank r takes `[r::processes]`. Those that run at the same time have about equal tokens.
        """
        needed = max(sum(lengths) / self.token_budget, len(lengths) / self.max_examples)
        most = max(1, math.ceil(len(lengths) / processes))  # an example each, which cannot fail
        microbatches_per_rank = min(most, max(1, math.ceil(needed / processes)))
        while not (batches := self._balanced(lengths, microbatches_per_rank * processes)):
            microbatches_per_rank = min(
                most, microbatches_per_rank + 1 + microbatches_per_rank // 16
            )
        return batches

    def _balanced(self, lengths: Sequence[int], count: int) -> list[list[int]] | None:
        """Longest example first, each to the batch that has the fewest tokens."""
        batches: list[list[int]] = [[] for _ in range(count)]
        with_room = [(0, number) for number in range(count)]
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            tokens, number = heapq.heappop(with_room)
            if tokens and tokens + lengths[index] > self.token_budget:
                return None
            batches[number].append(index)
            if len(batches[number]) < self.max_examples:
                heapq.heappush(with_room, (tokens + lengths[index], number))
        batches.sort(key=lambda batch: -sum(lengths[index] for index in batch))
        return [sorted(batch) for batch in batches]

    def shape_for(self, examples: Sequence[Example]) -> PackedShape:
        """The smallest planned shape that fits. A long chat or validation batch gets its own."""
        exact = PackedShape.exactly(examples)
        needed = exact._replace(lm_head_tokens=ExampleCounts.of(examples).loss_tokens)
        return next((shape for shape in self.shapes if shape.holds(needed)), exact)


@functools.lru_cache(maxsize=64)
def plan_packing(
    length_stats: LengthStats,
    batch_size: int,
    global_batch: int,
    processes: int,
    grouped: bool,
    fixed_shapes: bool,
    max_shapes: int = MAX_SHAPES,
) -> Packer:
    """A function of its arguments alone, so a resume finds the same shapes.

    One shape beyond `max_shapes` may be added, for a batch in which every token is scored.
    """
    packer = Packer(
        length_stats.token_budget(batch_size, grouped),
        _example_limit(batch_size, global_batch),
        alone_above=length_stats.alone_above,
    )
    batches = [
        indices[own]
        for indices in length_stats.steps(global_batch, grouped)
        for own in packer.assign_microbatches(length_stats.tokens[indices].tolist(), processes)
    ]
    if not length_stats.are_upper_bounds:
        packer = replace(packer, max_examples=max(batch_size, *map(len, batches)))
    if not fixed_shapes:
        return packer
    tokens = np.array([length_stats.tokens[batch].sum() for batch in batches])
    with_loss = np.array([length_stats.loss_tokens[batch].sum() for batch in batches])
    if length_stats.are_upper_bounds:  # so a batch may have any size
        tokens, with_loss = _ladder(packer.token_budget, float((with_loss / tokens).max()))
    sizes = _choose_padded_sizes(tokens, packer.token_budget, max_shapes)

    def shape(size: int, lm_head_tokens: int) -> PackedShape:
        max_seqlen = min(size, length_stats.max_length)
        sequences = length_stats.sequences_per_example * packer.max_examples + math.ceil(
            size / max_seqlen
        )
        return PackedShape(size, lm_head_tokens, sequences, max_seqlen)

    shapes = []
    for smaller, size in itertools.pairwise([0, *sizes]):
        own = with_loss[(smaller < tokens) & (tokens <= size)]
        most = _rounded_up(_LOSS_TOKENS_MARGIN * own.max(), _ALIGNMENT) if len(own) else size
        shapes.append(shape(size, _lm_head_tokens(max(_ALIGNMENT, most), size)))
    if shapes[-1].skips_tokens:  # the last has to hold any batch
        shapes.append(shape(sizes[-1], sizes[-1]))
    return replace(packer, shapes=tuple(shapes), padding_fraction=_padding_fraction(tokens, sizes))


def _ladder(token_budget: int, scored_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced sizes of batches, with their loss tokens."""
    tokens = np.ceil(token_budget * np.arange(1, _RUNGS + 1) / _RUNGS).astype(np.int64)
    return tokens, np.ceil(tokens * scored_fraction).astype(np.int64)


def _choose_padded_sizes(tokens: np.ndarray, token_budget: int, most: int) -> list[int]:
    """The fewest sizes that pad little enough, or else the `most` that pad least."""
    multiple = _rounded_up(token_budget / _MAX_CANDIDATES, _ALIGNMENT)
    largest = _rounded_up(token_budget, _ALIGNMENT)
    rounded = {min(_rounded_up(count, multiple), largest) for count in tokens.tolist()}
    candidates = np.array(sorted(rounded | {largest}))
    held = np.searchsorted(np.sort(tokens), candidates, side="right")
    # [i, j]: the positions that size i computes, if j is the next smaller size.
    own_positions = candidates[:, None] * (held[:, None] - held).astype(float)
    own_positions[np.triu_indices(len(candidates))] = np.inf
    # For each candidate: the best sizes that end in it, and the positions that they compute.
    best, positions = [[size] for size in candidates.tolist()], (candidates * held).astype(float)
    for _ in range(min(most, len(candidates)) - 1):
        if _padding_fraction(tokens, best[-1]) <= _ENOUGH_PADDING:
            break
        totals = positions + own_positions
        best = [[*best[j], int(size)] for j, size in zip(totals.argmin(1), candidates, strict=True)]
        positions = totals.min(1)
    return best[-1]


def _padding_fraction(tokens: np.ndarray, sizes: Sequence[int]) -> float:
    ordered = np.sort(sizes)
    return float(1 - tokens.sum() / ordered[np.searchsorted(ordered, tokens)].sum())


def _lm_head_tokens(loss_tokens: int, tokens: int) -> int:
    return loss_tokens if loss_tokens < _WORTH_SKIPPING * tokens else tokens


def _rounded_up(number: float, multiple: int) -> int:
    return multiple * math.ceil(number / multiple)
