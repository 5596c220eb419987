"""The interface of a backend, and its plainest form: the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkvtrain.ops import reference
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.reference import GradScale


class BackendError(Exception):
    """A backend cannot work here. The message gives the reason and the cure."""


class Residual(NamedTuple):
    """The residual stream `dropout(x + delta)`, left for the next norm's kernel to compute."""

    x: Tensor
    delta: Tensor | None = None
    dropout: float = 0.0
    seed: Tensor | None = None  # None for no dropout


class Backend:
    name = "reference"
    description = "plain torch"
    # Only a GPU's backend has these: its architecture (70 for sm_70), its number of SMs, and the
    # most time steps in one launch of a scan.
    arch = sm_count = t_max = 0

    def run(self, op: Op, *inputs: Tensor, state: Tensor | None = None) -> tuple[Any, Any]:
        """(output, new state). An op without a state gives None for it."""
        if not op.state_rows:
            return op.formula(*inputs), None
        state = op.empty_state(inputs[-1]) if state is None else state
        output, state = op.formula(*inputs, state)
        return output, state

    def mix(
        self, op: Op, params: Tensor, residual: Residual, state: Tensor | None
    ) -> tuple[Any, Any]:
        """`run` after `add_residual`. Compiled backends do both in one kernel."""
        return self.run(op, params, self.add_residual(residual), state=state)

    def add_residual(self, residual: Residual) -> Tensor:
        x = residual.x if residual.delta is None else residual.x + residual.delta
        return x if residual.seed is None else self.dropout(x, residual.dropout, residual.seed)

    def dropout(self, x: Tensor, p: float, seed: int | Tensor) -> Tensor:
        """`seed` is below 2**31. As an int32 on the device, a CUDA graph does not freeze it."""
        return reference.dropout(x, p, seed)

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, vocab_size: int, penalty: float, grad_scale: GradScale
    ) -> Tensor:
        """See `reference.cross_entropy`."""
        return reference.cross_entropy(logits, labels, vocab_size, penalty, grad_scale)


def outputs_of(output: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [output] if isinstance(output, torch.Tensor) else list(output)
