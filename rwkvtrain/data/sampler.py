"""Each process's batches. All take different positions of one order, so they cannot overlap."""

import functools
from dataclasses import dataclass

from rwkvtrain.data.order import Draw, GroupedByLength, Shuffled
from rwkvtrain.data.packing import Packer
from rwkvtrain.data.rows import Row, RowCounts, Rows, Windows


@dataclass(frozen=True)
class Sampler:
    rows: Rows
    seed: int
    batch_size: int
    grad_accum: int = 1
    rank: int = 0
    processes: int = 1
    grouped_rows: int = 0  # with --group_by_length, the rows in a step when the run began
    packer: Packer | None = None

    @functools.cached_property
    def _order(self) -> Shuffled | GroupedByLength:
        if self.grouped_rows:
            return GroupedByLength(self.rows, self.seed, self.grouped_rows)
        return Shuffled(self.rows, self.seed)

    def locate(self, position: int) -> Draw:
        return self._order.locate(position)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.grad_accum * self.processes

    def count(self, position: int) -> RowCounts:
        """Of a step over all ranks. Each rank counts for itself, which saves an all-reduce."""
        if isinstance(self.rows, Windows):
            tokens = self.global_batch * self.rows.tokens_per_row
            return RowCounts(self.global_batch, tokens, tokens)
        return RowCounts.of(self._rows(position, self.global_batch))

    def batches(self, position: int) -> list[list[Row]]:
        """This process's batches of the step that starts at `position`."""
        if self.packer:
            rows = self._rows(position, self.global_batch)
            return self.packer.batches_of(rows, self.rank, self.processes)
        size = self.batch_size
        starts = range(self.rank * size, self.global_batch, self.processes * size)
        if not self.grouped_rows:
            return [self._rows(position + start, size) for start in starts]
        # A step is not sorted yet if it spans two passes, or if a resume has changed its size.
        step = sorted(self._rows(position, self.global_batch), key=lambda row: -len(row[0]))
        return [step[start : start + size] for start in starts]

    def _rows(self, position: int, count: int) -> list[Row]:
        draws = map(self.locate, range(position, position + count))
        return [self.rows.row(*draw) for draw in draws]
