"""A micro-batch, as one record of named tensors from `collate` to the loss."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rwkvtrain.data.rows import IGNORE, Row
from rwkvtrain.ops.reference import GradScale

# The fields shaped (batch, time), with the value that pads each.
_PER_TOKEN = {"input_ids": 0, "labels": IGNORE}


class Batch(NamedTuple):
    """All that differs from one forward to the next, so a CUDA graph needs no other input.

    It is a tuple because DDP and DeepSpeed look for tensors only inside those.
    """

    input_ids: Tensor
    labels: Tensor  # the token that follows each input, or IGNORE where none is scored
    grad_scale: GradScale = 1.0  # what backward will multiply the loss by; see `loss.py`
    dropout_seeds: Tensor | None = None  # one for each block; without them, forward draws its own

    @classmethod
    def collate(cls, rows: Sequence[Row]) -> "Batch":
        """Pad rows on the right to the longest. Without rows, make one that scores nothing."""
        shape = max(1, len(rows)), max((len(inputs) for inputs, _ in rows), default=1)
        input_ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        for index, (row_inputs, row_labels) in enumerate(rows):
            input_ids[index, : len(row_inputs)] = row_inputs
            labels[index, : len(row_labels)] = row_labels
        return cls(torch.from_numpy(input_ids), torch.from_numpy(labels))

    @classmethod
    def random(cls, batch_size: int, length: int, vocab_size: int, seed: int = 0) -> "Batch":
        """An example of the largest shape, for trials and for a graph's static inputs."""
        generator = torch.Generator().manual_seed(seed)
        shape = 2, batch_size, length
        return cls(*torch.randint(vocab_size, shape, generator=generator, device="cpu"))

    @property
    def length(self) -> int:
        return self.input_ids.shape[1]

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self._with({name: function(x) for name, x in self.tensors().items()})

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def pad(self, length: int) -> "Batch":
        padding = 0, length - self.length
        return self._with(
            {name: F.pad(getattr(self, name), padding, value=x) for name, x in _PER_TOKEN.items()}
        )

    def split(self, length: int) -> Iterator["Batch"]:
        """Consecutive segments in time."""
        for start in range(0, self.length, length):
            times = slice(start, start + length)
            yield self._with({name: getattr(self, name)[:, times] for name in _PER_TOKEN})

    def copy_(self, source: "Batch") -> None:
        """Fill these static buffers from a batch that is no larger. The rest becomes padding."""
        for name, buffer in self.tensors().items():
            value = getattr(source, name)
            if not isinstance(value, Tensor):
                buffer.fill_(value)
                continue
            if value.shape != buffer.shape:
                buffer.fill_(_PER_TOKEN[name])
            buffer[tuple(map(slice, value.shape))].copy_(value, non_blocking=True)

    def _with(self, tensors: dict[str, Tensor]) -> "Batch":
        return self._replace(**tensors)
