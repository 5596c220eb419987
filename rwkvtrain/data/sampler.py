"""Each process's batches. All take different positions of one order, so they cannot overlap."""

import functools
from dataclasses import dataclass

from rwkvtrain.data.examples import Example, ExampleCounts, Examples, Windows
from rwkvtrain.data.order import Draw, GroupedByLength, Shuffled
from rwkvtrain.data.packing import Packer


@dataclass(frozen=True)
class Sampler:
    examples: Examples
    seed: int
    batch_size: int
    grad_accum: int = 1
    rank: int = 0
    processes: int = 1
    grouping_batch_size: int = 0  # the global batch that --group_by_length sorts for; 0 is off
    packer: Packer | None = None

    @functools.cached_property
    def _order(self) -> Shuffled | GroupedByLength:
        if self.grouping_batch_size:
            return GroupedByLength(self.examples, self.seed, self.grouping_batch_size)
        return Shuffled(self.examples, self.seed)

    def locate(self, position: int) -> Draw:
        return self._order.locate(position)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.grad_accum * self.processes

    def count(self, position: int) -> ExampleCounts:
        """Of a step over all ranks. Each rank counts for itself, which saves an all-reduce."""
        if isinstance(self.examples, Windows):
            tokens = self.global_batch * self.examples.tokens_per_example
            return ExampleCounts(self.global_batch, tokens, tokens)
        return ExampleCounts.of(self._examples(position, self.global_batch))

    def batches(self, position: int) -> list[list[Example]]:
        """This process's batches of the step that starts at `position`."""
        if self.packer:
            examples = self._examples(position, self.global_batch)
            return self.packer.batches_of(examples, self.rank, self.processes)
        size = self.batch_size
        starts = range(self.rank * size, self.global_batch, self.processes * size)
        if not self.grouping_batch_size:
            return [self._examples(position + start, size) for start in starts]
        # A step is not sorted yet if it spans two passes, or if a resume has changed its size.
        step = sorted(
            self._examples(position, self.global_batch), key=lambda example: -len(example[0])
        )
        return [step[start : start + size] for start in starts]

    def _examples(self, position: int, count: int) -> list[Example]:
        draws = map(self.locate, range(position, position + count))
        return [self.examples.example(*draw) for draw in draws]
