"""The interface of a backend, and its plainest form: the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkvtrain.ops import reference
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.reference import Scale


class BackendError(Exception):
    """A backend cannot work here. The message gives the reason and the cure."""


class Stream(NamedTuple):
    """The residual stream `dropout(base + update)`, left for the next norm to work out."""

    base: Tensor
    update: Tensor | None = None
    dropout: float = 0.0
    seed: Tensor | None = None  # None for no dropout


class Backend:
    name = "reference"
    description = "plain torch"
    # Only a GPU's backend has these: its SMs, and the most time steps in one launch of a scan.
    processors = t_max = 0

    def run(self, op: Op, *inputs: Tensor, state: Tensor | None = None) -> tuple[Any, Any]:
        """(output, new state). An op without a state gives None for it."""
        if not op.state_rows:
            return op.formula(*inputs), None
        state = op.empty_state(inputs[-1]) if state is None else state
        output, state = op.formula(*inputs, state)
        return output, state

    def mix(self, op: Op, table: Tensor, stream: Stream, state: Tensor | None) -> tuple[Any, Any]:
        """As `run` on the settled stream. Compiled backends settle it in the same pass."""
        return self.run(op, table, self.settled(stream), state=state)

    def settled(self, stream: Stream) -> Tensor:
        x = stream.base if stream.update is None else stream.base + stream.update
        return x if stream.seed is None else self.dropout(x, stream.dropout, stream.seed)

    def dropout(self, stream: Tensor, rate: float, seed: int | Tensor) -> Tensor:
        """`seed` is below 2**31. As an int32 on the device, a CUDA graph does not freeze it."""
        return reference.dropout(stream, rate, seed)

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, vocab_size: int, penalty: float, scale: Scale
    ) -> Tensor:
        """See `reference.cross_entropy`."""
        return reference.cross_entropy(logits, targets, vocab_size, penalty, scale)


def outputs_of(output: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [output] if isinstance(output, torch.Tensor) else list(output)
