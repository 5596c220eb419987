"""The interface of a backend, and its plainest form: the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.ops import reference
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.reference import Scale


class BackendError(Exception):
    """A backend cannot work here. The message gives the reason and the cure."""


class Backend:
    name = "reference"
    description = "plain torch"

    def run(self, op: Op, *inputs: Tensor, state: Tensor | None = None) -> tuple[Any, Any]:
        """(output, new state). An op without a state gives None for it."""
        if not op.state_rows:
            return op.formula(*inputs), None
        state = op.empty_state(inputs[-1]) if state is None else state
        output, state = op.formula(*inputs, state)
        return output, state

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
