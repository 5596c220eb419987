"""The interface of a backend, and the autograd glue that the compiled ones share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops import reference


class BackendError(Exception):
    """A backend cannot work here. The message gives the reason and the cure."""


@dataclass(frozen=True)
class Op:
    """A recurrence: per-channel parameters, sequences and a state in; a sequence and a state out.

    Its kernels are `NAME_forward(state, saved, *parameters, *sequences, output)` and
    `NAME_backward(grad_state, saved, *parameters, *sequences, grad_output, *gradients)`.
    Both update their first argument in place. Parameter gradients come per batch row.
    """

    name: str
    parameters: int
    sequences: int
    formula: Callable[..., tuple[Tensor, Tensor]]
    empty_state: Callable[[Tensor], Tensor]


WKV4 = Op("wkv4", 2, 3, reference.wkv4, reference.empty_wkv4_state)
LIF = Op("lif", 0, 1, reference.lif, reference.empty_lif_state)
OPS = (WKV4, LIF)


class Backend:
    """The reference backend, and the base of the others."""

    name = "reference"
    description = "plain torch"

    def run(self, op: Op, *inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if state is None:
            state = op.empty_state(inputs[-1])
        return self._run(op, inputs, state)

    def _run(self, op: Op, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        return op.formula(*inputs, state)


class CompiledBackend(Backend, ABC):
    device: torch.device

    @abstractmethod
    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which the kernels take sequences that arrive as `dtype`."""

    @abstractmethod
    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        """The buffer of states that forward leaves for backward."""

    @abstractmethod
    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Tensor]) -> None:
        """Run a kernel over all of time. `sequence` gives the shape and the element type."""

    def _run(self, op: Op, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        self._check(op, inputs, state)
        return _Kernel.apply(self, op, state, *inputs)

    def _check(self, op: Op, inputs: Sequence[Tensor], state: Tensor) -> None:
        # Kernels take raw pointers, so a wrong shape would read foreign memory.
        like = inputs[-1]
        batch, time, channels = like.shape
        rows = op.empty_state(like.new_empty(0, 0, 0)).shape[1]
        shapes = [(channels,)] * op.parameters + [(batch, time, channels)] * op.sequences
        shapes.append((batch, rows, channels))
        found = [tuple(tensor.shape) for tensor in (*inputs, state)]
        if found != shapes or like.numel() == 0:
            raise ValueError(f"{op.name} needs non-empty tensors shaped {shapes}, got {found}")
        if any(tensor.device != self.device for tensor in (*inputs, state)):
            raise ValueError(f"{op.name} needs all its tensors on {self.device}")


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: CompiledBackend, op: Op, state: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        arguments = _kernel_inputs(backend, op, inputs)
        output = torch.empty_like(arguments[-1])
        state = _float_copy(state)
        saved = state.new_empty(backend.saved_shape(op, state, output.shape[1]))
        backend.launch(op, "forward", output, [state, saved, *arguments, output])
        ctx.backend, ctx.op = backend, op
        ctx.save_for_backward(saved, *inputs)
        return output.to(inputs[-1].dtype), state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        saved, *inputs = ctx.saved_tensors
        arguments = _kernel_inputs(ctx.backend, ctx.op, inputs)
        grad_output = grad_output.to(arguments[-1].dtype).contiguous()
        grad_state = _float_copy(grad_state)
        batch, _, channels = grad_output.shape
        per_row = [grad_state.new_zeros(batch, channels) for _ in range(ctx.op.parameters)]
        per_step = [torch.empty_like(grad_output) for _ in range(ctx.op.sequences)]
        tensors = [grad_state, saved, *arguments, grad_output, *per_row, *per_step]
        ctx.backend.launch(ctx.op, "backward", grad_output, tensors)
        return None, None, grad_state, *(grad.sum(0) for grad in per_row), *per_step


def _kernel_inputs(backend: CompiledBackend, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    element = backend.element_type(inputs[-1].dtype)
    dtypes = [torch.float32] * op.parameters + [element] * op.sequences
    return [tensor.to(dtype).contiguous() for tensor, dtype in zip(inputs, dtypes, strict=True)]


def _float_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
